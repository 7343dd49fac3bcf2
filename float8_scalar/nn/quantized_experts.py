"""Rounding the inputs of stacked experts, in the products that their own `forward` calls."""

from collections.abc import Callable, Mapping, Sequence

from torch import Tensor
from torch.overrides import TorchFunctionMode

from float8_scalar.cast import Cast
from float8_scalar.compat import OpArgument
from float8_scalar.tensor import Float8Tensor, quantize

_USUAL = ("linear", "matmul", "bmm", "grouped_mm", "_grouped_mm", "grouped_mm_fallback")
# For each product, where its two factors start among its arguments.
_PRODUCTS = dict.fromkeys(_USUAL, 0) | {"mm": 0, "addmm": 1, "baddbmm": 1}
_FACTORS = ("input", "mat1", "batch1", "mat_a", "weight", "other", "mat2", "batch2", "mat_b")


class RoundedInputs(TorchFunctionMode):
    """Each token is rounded as `cast` says.

    An input is what a float8 weight multiplies, so a router beside the stacks is left alone.
    `dequantized` says that the weights are plain by now, and then each of transformers' usual
    products counts. PEFT's `baddbmm`, which adds an adapter to a stack, must not.
    """

    def __init__(self, cast: Cast, dequantized: bool) -> None:
        super().__init__()
        self.dtype, self.scale, self.dequantized = cast.dtype, cast.scaling, dequantized
        self.width = cast.block[1] if cast.block else None

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[OpArgument, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        name, kwargs = getattr(func, "__name__", ""), dict(kwargs or {})
        if name in _PRODUCTS:
            args = *args, *(kwargs.pop(key) for key in _FACTORS if key in kwargs)
            if len(args) > (i := _PRODUCTS[name]) + 1:
                args = *args[:i], *self._factors(name, args[i], args[i + 1]), *args[i + 2 :]
        elif name == "einsum":
            operands = args[1] if isinstance(args[1], list | tuple) else args[1:]
            args = args[0], *self._operands(args[0], operands)
        return func(*args, **kwargs)

    def _operands(self, equation: str, operands: Sequence[Tensor]) -> Sequence[Tensor]:
        """Of an `einsum`."""
        plain = [i for i, x in enumerate(operands) if not isinstance(x, Float8Tensor)]
        if len(plain) in (0, len(operands)):
            return operands
        inputs, _, output = equation.replace(" ", "").partition("->")
        terms, x = inputs.split(","), operands[plain[0]]
        summed = set(terms[0]) & set(terms[-1]) - set(output) - {"."}
        if len(terms) != 2 or len(summed) != 1:
            raise NotImplementedError(
                f"the einsum {equation!r} is no matrix product, so its input has no features to "
                "scale; quantize these experts with activations=False"
            )
        before, _, after = terms[plain[0]].partition(summed.pop())
        dim = x.ndim - 1 - len(after) if "..." in before else len(before)
        block = tuple(self.width if i == dim else 1 for i in range(x.ndim))
        return [quantize(t, self.dtype, block, self.scale) if t is x else t for t in operands]

    def _factors(self, name: str, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
        weight_is_first = isinstance(a, Float8Tensor)
        if weight_is_first == isinstance(b, Float8Tensor):
            if weight_is_first or not (self.dequantized and name in _USUAL):
                return a, b
            # transformers' `batched_mm` puts each token, as a column, after its own expert.
            weight_is_first = name == "bmm" and b.shape[-1] == 1
        if not weight_is_first:
            return quantize(a, self.dtype, (self.width,), self.scale), b
        block = (self.width,) if name == "linear" or b.ndim == 1 else (self.width, 1)
        return a, quantize(b, self.dtype, block, self.scale)
