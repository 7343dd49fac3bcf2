"""The private torch names that the tensor needs. Each has a canary in `tests/compat/`."""

from float8_scalar.compat.autograd import *  # noqa: F403
from float8_scalar.compat.distributed import *  # noqa: F403
from float8_scalar.compat.modules import *  # noqa: F403
from float8_scalar.compat.tensors import *  # noqa: F403
from float8_scalar.compat.tracing import *  # noqa: F403
