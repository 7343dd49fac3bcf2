"""Turning a generated program into a function."""

import itertools
import sys
import types

_numbers = itertools.count()


def function_of(source, seed, names):
    """It gets a module of its own, which torch 2.11's Dynamo imports to read its globals."""
    module = types.ModuleType(f"program_{next(_numbers)}")
    sys.modules[module.__name__] = module
    vars(module).update(names)
    exec(compile(source, f"<program {seed}>", "exec"), vars(module))
    return module.program
