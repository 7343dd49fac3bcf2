"""Sphinx's settings. The source folder is the repository's root, so that links between the README,
CONTRIBUTING.md and docs/ work both in the site and where the repository is hosted."""

import re
from pathlib import Path

project = html_title = "float8-scalar"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

root_doc = "README"
include_patterns = ["README.md", "CONTRIBUTING.md", "CHANGELOG.md", "docs/*.md"]
exclude_patterns = [".*", "build", "dist", "out"]

myst_heading_anchors = 3
default_role = "literal"  # docstrings put code in single backticks
autodoc_typehints = "none"
autodoc_preserve_defaults = True
autodoc_inherit_docstrings = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_static_path = ["static"]
html_css_files = ["manual.css"]
html_show_copyright = html_copy_source = False


def add_sidebar(app, name, source):
    """The table of pages in the README is also the site's table of contents."""
    if name != root_doc:
        return
    for topic, links in re.findall(r"^\| (.+?) \| (\[.+) \|$", source[0], re.M):
        pages = "\n".join(re.findall(r"\((\S+)\.md\)", links))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {topic}\n\n{pages}\n```\n"


def add_index(app, error):
    if error is None:
        out = Path(app.outdir)
        (out / "index.html").write_bytes((out / f"{root_doc}.html").read_bytes())


def setup(app):
    app.connect("source-read", add_sidebar)
    app.connect("build-finished", add_index)
