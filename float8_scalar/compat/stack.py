"""Reading the Python stack, for the few cases where nothing else says who sent an op."""

import sys
import traceback
from collections.abc import Iterator
from itertools import islice
from types import FrameType

NEARBY = 12  # frames: enough to reach from an op's rule to the torch function that sent the op


def frames(limit: int | None = None) -> Iterator[FrameType]:
    """The caller's frame, then those outside it."""
    return islice((frame for frame, _ in traceback.walk_stack(sys._getframe(1))), limit)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))
