"""Draws the bar charts in images/ from figures.toml: python docs/plot_figures.py"""

import tomllib
from pathlib import Path

from matplotlib.figure import Figure

HERE = Path(__file__).parent


def colour(label):
    if label.startswith("torchao"):
        return "#e08a3c"
    return "#999999" if label in ("bfloat16", "float32") else "#2f6fb0"


def draw(axes, title, unit, bars, baseline=None, decimals=2):
    labels, values = zip(*bars, strict=True)
    drawn = axes.barh(labels, values, color=[colour(label) for label in labels])
    backing = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(drawn, fmt=f"%.{decimals}f", padding=4, bbox=backing)
    if baseline is not None:
        axes.axvline(baseline, color="#555555", linestyle=":", zorder=0)
    axes.set(title=f"{title} (lower is better)", xlabel=unit)
    axes.set_xlim(0, 1.15 * max(*values, baseline or 0))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)


if __name__ == "__main__":
    for name, panels in tomllib.loads((HERE / "figures.toml").read_text()).items():
        heights = [0.95 + 0.26 * len(panel["bars"]) for panel in panels]
        figure = Figure((7.5, sum(heights)), layout="constrained")
        grid = figure.subplots(len(panels), squeeze=False, gridspec_kw={"hspace": 0.1})
        for axes, panel in zip(grid.flat, panels, strict=True):
            draw(axes, **panel)
        figure.savefig(HERE / "images" / f"{name}.png", dpi=110)
