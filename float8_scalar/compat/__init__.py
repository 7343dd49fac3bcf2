"""The private torch names that the tensor needs. `tests/compat/test_canaries.py` has a canary for each."""

from float8_scalar.compat.autograd import *  # noqa: F403
from float8_scalar.compat.distributed import *  # noqa: F403
from float8_scalar.compat.modules import *  # noqa: F403
from float8_scalar.compat.tensors import *  # noqa: F403
from float8_scalar.compat.tracing import *  # noqa: F403
