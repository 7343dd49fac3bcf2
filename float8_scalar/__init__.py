"""A scaled float8 tensor, and a compiler pass that keeps Python floats as tensors."""

from pathlib import Path

# In a checkout, ops/, passes/ and integrations/ sit beside this package instead of inside it.
if not (Path(__file__).parent / "ops").is_dir():
    __path__.append(str(Path(__file__).parent.parent))
