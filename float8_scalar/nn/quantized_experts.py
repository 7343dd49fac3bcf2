"""Handing `product` the products that the `forward` of stacked experts calls."""

from collections.abc import Callable, Mapping

from torch import Tensor
from torch.overrides import TorchFunctionMode

from float8_scalar.compat import OpArgument
from float8_scalar.products import torch_calls
from float8_scalar.recipe import Recipe
from float8_scalar.tensor import Float8Tensor

_USUAL = ("linear", "matmul", "bmm", "grouped_mm", "_grouped_mm", "grouped_mm_fallback")


class StackProducts(TorchFunctionMode):
    """An input is what a float8 weight multiplies, so a router beside the stacks is left alone.

    `dequantized` says that the weights are plain by now, and then each of transformers' usual
    products counts. PEFT's `baddbmm`, which adds an adapter to a stack, must not.
    """

    def __init__(self, recipe: Recipe, dequantized: bool) -> None:
        super().__init__()
        self.recipe, self.dequantized = recipe, dequantized

    def __torch_function__(
        self,
        func: Callable[..., Tensor],
        types: object,
        args: tuple[OpArgument, ...] = (),
        kwargs: Mapping[str, OpArgument] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        call = torch_calls.parse(func, args, kwargs)
        if call is None or (weight := self._weight_of(call)) is None:
            return func(*args, **kwargs)
        if (result := torch_calls.multiply(call, weight, self.recipe)) is not None:
            return result
        result = func(*args, **kwargs)  # torch names what is wrong with a call, if anything is
        if self.recipe.casts[0] is not None:
            raise NotImplementedError(
                f"this {call.name} is no matrix product, so its input has no features to scale; "
                "quantize these experts with activations=False"
            )
        return result

    def _weight_of(self, call: torch_calls.TorchCall) -> int | None:
        is_float8 = [isinstance(each, Float8Tensor) for each in call.factors]
        if any(is_float8):
            return None if all(is_float8) else is_float8.index(True)
        if not self.dequantized or call.name not in _USUAL:
            return None
        # transformers' `batched_mm` puts each token, as a column, after its own expert.
        return 0 if call.name == "bmm" and call.factors[1].shape[-1] == 1 else 1
