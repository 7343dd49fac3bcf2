"""What each ATen op does to a `Float8Tensor`. Importing a module here registers its rules."""

from float8_scalar.ops import (
    arithmetic,  # noqa: F401
    copies,  # noqa: F401
    fallback,  # noqa: F401
    indexing,  # noqa: F401
    joins,  # noqa: F401
    matmul,  # noqa: F401
    reshapes,  # noqa: F401
    slices,  # noqa: F401
    strided,  # noqa: F401
    transposes,  # noqa: F401
    writes,  # noqa: F401
)
