"""What each ATen op does to a `Float8Tensor`. Importing a module here registers its rules."""

from float8_scalar.ops import (  # noqa: F401
    arithmetic,
    copies,
    fallback,
    indexing,
    joins,
    products,
    reshapes,
    slices,
    strided,
    transposes,
    writes,
)
