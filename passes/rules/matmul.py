"""Matrix products and attention. The product keeps its fast kernel; the float goes around it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .op import Op, Operand, is_constant
from .table import rule


def _scaled_sum(name: str, product: Callable[[Tensor, Tensor], Tensor]) -> None:
    @rule(name, floats="beta alpha")
    def scaled_sum(
        op: Op, input: Tensor, a: Tensor, b: Tensor, *, beta: Operand = 1, alpha: Operand = 1
    ) -> Tensor:
        if not op.dtype.is_floating_point:
            raise NotImplementedError("the operands are not real floating tensors")
        if op.dtype == torch.float16 and not is_constant(alpha, 1):
            raise NotImplementedError("a float16 product could overflow before alpha scales it")
        beta = op.tensor(beta, op.compute)
        # With beta == 0, eager ignores the input, NaN and all.
        kept = torch.where(beta == 0, 0.0, op.wide(input))
        return kept * beta + op.wide(product(a, b)) * op.wide(alpha)


_scaled_sum("addmm", torch.mm)
_scaled_sum("addmv", torch.mv)
_scaled_sum("addr", torch.outer)
_scaled_sum("baddbmm", torch.bmm)
_scaled_sum("addbmm", lambda a, b: torch.bmm(a, b).sum(0))


@rule("scaled_dot_product_attention", floats="scale")
def attention(op: Op, query: Tensor, *args: Any, scale: Operand = None, **kwargs: Any) -> Tensor:
    op.cover(lambda scale: scale > 0, scale)  # eager may scale the -inf of a causal mask too
    scaled = (op.wide(query) * op.wide(scale)).to(query.dtype)
    return F.scaled_dot_product_attention(scaled, *args, **{**kwargs, "scale": 1.0})
