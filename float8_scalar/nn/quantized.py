"""What a layer gains when its weight is float8, and frozen."""

from collections.abc import Callable
from functools import cache, lru_cache
from typing import Self

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar import compat
from float8_scalar.blocks import WHOLE, Block, Grid, grid_of
from float8_scalar.cast import Cast
from float8_scalar.nn.classes import (
    CONVOLUTIONS,
    Float8Module,
    derived,
    float8_in,
    forward_owner,
    is_conv1d_class,
)
from float8_scalar.nn.fuse.marks import Fusion
from float8_scalar.nn.input_settings import NOTED, rounded_input_of
from float8_scalar.nn.linear import Float8Layer
from float8_scalar.nn.own_forward import run_with
from float8_scalar.nn.quantized_experts import StackProducts
from float8_scalar.products.product import Projection, product
from float8_scalar.ptq.gptq import Moments
from float8_scalar.ptq.weights import quantize_channels, quantize_weight
from float8_scalar.recipe import E4M3, Recipe
from float8_scalar.tensor import Float8Tensor, maybe_dequantize
from float8_scalar.tensor.dtensors import local

WEIGHT_ONLY = Recipe(None, None, None)


def input_format(weights: torch.dtype) -> torch.dtype:
    fnuz = weights in (torch.float8_e4m3fnuz, torch.float8_e5m2fnuz)
    return torch.float8_e4m3fnuz if fnuz else E4M3


def serving_recipe(
    format: torch.dtype, grid: Grid, transposed: bool, rule: str | None, scale: Tensor | None
) -> Recipe:
    """For a weight with this format and grid, whose inputs are rounded too.

    Inputs and gradients are cut along the sum as the weight is, which is what GPU kernels take. A
    scale for each term of the sum allows no cast, unless it spans a row of the weight: then it
    moves to the gradient. Blocks of 32 get powers of two, since MX kernels take exponents.
    """
    (height, offset), columns = (WHOLE, WHOLE) if grid is None else grid[:: -1 if transposed else 1]

    def strips(width: int | None, rule: str | None = None) -> Cast:
        return Cast(input_format(format), (1, width), rule or ("pow2" if width == 32 else "amax"))

    if scale is not None or grid is None:
        inputs = Cast(input_format(format), None, (rule or "amax") if scale is None else scale)
    else:
        inputs = strips(columns[0], rule)
    grad = strips(None) if columns == WHOLE else None if height == 1 or offset else strips(height)
    return Recipe((inputs, None), (grad, None), None, fast_accum=False)


def experts_recipe(format: torch.dtype, block: Block, rule: str | None) -> Recipe:
    """No grouped kernel takes a rounded gradient beside a weight's row scales."""
    inputs = serving_recipe(format, grid_of(block or (1, None), 2), False, rule, None).output
    return Recipe(inputs, None, None, fast_accum=False)


_serving_recipe_once = lru_cache(maxsize=4096)(serving_recipe)
_experts_recipe_once = cache(experts_recipe)


def recipe_beside(
    weight: Tensor,
    last_format: tuple[torch.dtype, Block] | None,
    transposed: bool,
    rule: str | None,
    scale: Tensor | None,
) -> Recipe:
    """`serving_recipe` for the weight as it is now, or as it was if it has become plain."""
    weight = weight if type(weight) is Float8Tensor else local(weight)
    if isinstance(weight, Float8Tensor):
        format, grid = weight.qdata.dtype, weight._grid
    else:
        format, block = last_format or (E4M3, None)
        grid = grid_of(block, 2)
    find = serving_recipe if torch.compiler.is_compiling() else _serving_recipe_once
    return find(format, grid, transposed, rule, scale)


def quantize_for(
    layer: Module,
    weight: Tensor,
    block: Block,
    dtype: torch.dtype,
    scale: str,
    transposed: bool = False,
    importance: Tensor | None = None,
    moments: Callable[[int], Moments | None] | None = None,
) -> Float8Tensor:
    """`quantize_weight`, but a convolution gets a scale for each output channel."""
    if isinstance(layer, CONVOLUTIONS):
        return quantize_channels(weight, int(layer.transposed), dtype, scale)
    return quantize_weight(weight, block, dtype, scale, transposed, importance, moments)


class QuantizedLayer(Float8Module):
    """A convolution gains only this."""

    _weight_rule: str | None = None  # the `scale` that `quantize_` was given
    _settings = (
        "activations",
        "input_rule",
        "input_scale",
        "_weight_format",
        "_weight_rule",
        "_fusion",
    )

    def _is_revertible(self) -> bool:
        whole = all(type(p) in (torch.nn.Parameter, Float8Tensor) for p in self.parameters(False))
        return whole and super()._is_revertible()

    def _revert(self) -> None:
        for name, p in float8_in(self).items():
            setattr(self, name, torch.nn.Parameter(p.detach().dequantize(), p.requires_grad))
        super()._revert()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """A calibrated scale follows the device, and ignores `half()`."""
        scale = self._buffers.get("input_scale")
        super()._apply(fn, recurse)
        after = self._buffers.get("input_scale")
        if scale is not None and after is not None and after.dtype != scale.dtype:
            self._buffers["input_scale"] = scale.to(after.device)
        return self

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if not keep_vars and (setting := rounded_input_of(self)):
            for name in float8_in(self):
                NOTED[state[prefix + name]] = setting
        # PEFT saves a table that has an adapter, with a writer that takes only plain tensors.
        is_table = isinstance(self, torch.nn.Embedding) or "lm_head." in prefix
        if is_table and prefix.endswith("base_layer.") and not keep_vars:
            state[prefix + "weight"] = maybe_dequantize(state[prefix + "weight"])

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, *rest: compat.OpArgument
    ) -> None:
        """Plain values replace a float8 weight, rounded as `quantize_` rounded that."""
        for name, p in () if rest[0].get("assign_to_params_buffers") else float8_in(self).items():
            values = state.get(prefix + name)
            if values is None or type(values) not in compat.PLAIN_TYPES or values.shape != p.shape:
                continue
            values = values.detach().to(p.device, p.dtype)
            if not p.is_meta and not torch.equal(values, p.detach().dequantize()):
                rule = self._weight_rule or ("pow2" if p._base_state.pow2 else "amax")
                block = p.block and p.block[-2:]
                state[prefix + name] = quantize_for(self, values, block, p.qdata.dtype, rule)
        super()._load_from_state_dict(state, prefix, *rest)


class QuantizedEmbedding(QuantizedLayer):
    def forward(self, *args: object, **kwargs: object) -> Tensor:
        """Models add to their embeddings in place, which a float8 result would round."""
        return maybe_dequantize(super().forward(*args, **kwargs))


class QuantizedExperts(QuantizedLayer):
    """Their own forward runs, and its products with the stacks go to `product`."""

    activations = False  # whether the inputs of the products are quantized
    input_rule: str | None = None  # for their scales, if it is not the usual one
    _weight_format: tuple[torch.dtype, Block]  # with the block in (out_features, in_features)

    @property
    def recipe(self) -> Recipe:
        if not self.activations:
            return WEIGHT_ONLY
        find = experts_recipe if torch.compiler.is_compiling() else _experts_recipe_once
        return find(*self._weight_format, self.input_rule)

    def forward(self, *args: object, **kwargs: object) -> object:
        # An offload to disk leaves plain weights, and so does PEFT's adapter on a stack.
        is_plain = not float8_in(self) or "parametrizations" in self._modules
        with StackProducts(self.recipe, is_plain and self.activations):
            return super().forward(*args, **kwargs)

    def _describe(self) -> str:
        return f"activations={'dynamic' if self.activations else False}"


class QuantizedOwnForward(QuantizedExperts):
    """torch's attention, or a linear layer with a forward of its own. It rounds as experts do."""

    def forward(self, *args: object, **kwargs: object) -> object:
        forward = super(QuantizedExperts, self).forward
        if not self.activations and not isinstance(self, torch.nn.MultiheadAttention):
            return forward(*args, **kwargs)
        return run_with(self, self.recipe, forward, args, kwargs)


class QuantizedLinear(QuantizedLayer):
    weight: Tensor
    bias: Tensor | None
    input_scale: Tensor | None  # calibrated; None where scales follow from each input
    input_rule: str | None = None  # for those, if it is not the usual one
    activations = False  # whether the input is quantized, and the output's gradient
    transposed = False  # the weight is (in_features, out_features)
    _weight_format: tuple[torch.dtype, Block] | None = None  # outlasts an offload to disk
    _fusion: Fusion | None = None

    @property
    def recipe(self) -> Recipe:
        settings = self._weight_format, self.transposed, self.input_rule, self.input_scale
        return recipe_beside(self.weight, *settings) if self.activations else WEIGHT_ONLY

    def forward(self, input: Tensor) -> Tensor:
        own = self._parameters
        try:  # `Module.__getattr__` takes as long as a small product
            weight, bias, scale = own["weight"], own["bias"], self._buffers["input_scale"]
        except KeyError:
            weight, bias, scale = self.weight, self.bias, self.input_scale  # type: ignore[assignment]
        assert weight is not None
        multiply = product if self._fusion is None else self._fusion.product
        layer = Projection(weight, bias, None, None, None, self.transposed)
        if not self.activations:
            return multiply(input, layer, WEIGHT_ONLY)
        settings = self._weight_format, self.transposed, self.input_rule, scale
        return multiply(input, layer, recipe_beside(weight, *settings))

    def _describe(self) -> str:
        how = "dynamic" if self.input_scale is None else "static"
        return f"activations={how if self.activations else False}"


@cache
def quantized_class(original: type) -> type[QuantizedLayer]:
    base: type[QuantizedLayer] = QuantizedLayer
    if issubclass(original, torch.nn.Embedding):
        base = QuantizedEmbedding
    elif only_multiplies(original):
        base = QuantizedLinear
    elif issubclass(original, torch.nn.Linear | torch.nn.MultiheadAttention):
        base = QuantizedOwnForward
    elif not issubclass(original, CONVOLUTIONS):
        base = QuantizedExperts
        compat.show_grouped_mm_to_modes()
    return derived("Quantized", base, original, quantized_class)


def only_multiplies(kind: type) -> bool:
    owner = forward_owner(kind)
    is_conv1d = is_conv1d_class(owner) and owner.__name__ == "Conv1D"
    return is_conv1d or owner in (torch.nn.Linear, Float8Layer, QuantizedLinear)
