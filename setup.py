"""Builds the CPU kernels. They are optional: with no C compiler, plain torch ops stand in."""

from pathlib import Path

from setuptools import Extension, setup

SOURCES = Path("float8_scalar/kernels/csrc")

setup(
    ext_modules=[
        Extension(
            "float8_scalar.kernels.cpu._native",
            sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
            depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
            # Contraction would fuse roundings that the reference makes one by one.
            # The two "no" flags change no result; they let sqrtf and floorf vectorise.
            extra_compile_args=[
                *("-O3", "-g0", "-ffp-contract=off", "-fvisibility=hidden"),
                *("-fno-math-errno", "-fno-trapping-math"),
            ],
            libraries=["m"],
            py_limited_api=True,
            optional=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
