"""A gated MLP as one autograd function: `down(activation(gate(x)) * up(x))`.

Gate and up are one product. The activation and its backward are computed inside the casts that
read them, so neither is ever stored in high precision.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.cast import cast_on
from float8_scalar.kernels import Computed, Scaled
from float8_scalar.kernels.bound import like_input
from float8_scalar.kernels.computed import COMPACT_GRID, Matrix
from float8_scalar.kernels.cuda import gpus
from float8_scalar.nn import checks
from float8_scalar.nn.casting import LayerState
from float8_scalar.nn.functional import as_plain, is_recording, usable
from float8_scalar.nn.in_flight import past_of
from float8_scalar.nn.linear_function import as_rows, cast_input, forward_product
from float8_scalar.nn.plans import Plan, plan_of
from float8_scalar.nn.recipe_args import recipe_args, recipe_from
from float8_scalar.tensor import LIBRARY, Float8Tensor, dequantize_no_grad, new, scaled


def gated_mlp(x: Tensor, layers: Sequence[Any], activation: str, compact: bool) -> Any:
    """`layers` are gate, up and down, or one that holds gate above up, and down."""
    first, down = layers[0], layers[-1]
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers]
    histories, probes = zip(*[layer._history_and_probe() for layer in layers], strict=True)
    state = [*histories], [*probes], [first._guesses, down._guesses]
    arguments = x, weights, biases, *state, activation, compact
    if is_recording():
        recipes = *recipe_args(first.recipe, x.device), *recipe_args(down.recipe, x.device)
        return torch.ops.float8_scalar.gated_mlp(*arguments, *recipes, kernels.compile_key())
    return _gated_mlp(*arguments, first.recipe, down.recipe)


class _Call(NamedTuple):
    plans: Sequence[Plan]
    states: tuple[LayerState, LayerState]
    dtype: torch.dtype
    activation: str
    compact: bool
    records: bool  # whether grad mode is on


def _gated_mlp(x: Tensor, weights: Any, biases: Any, *arguments: Any) -> Tensor:
    """Each layer has a history and a probe. Each of the two products has guesses and a recipe."""
    histories, probes, guesses, activation, compact, *recipes = arguments
    for weight, bias in zip(weights[:-1], biases, strict=False):
        dtype = checks.check_linear(x, weight, bias)
    tensors = [x, weights[-1]] + [biases[-1]] * (biases[-1] is not None)
    checks.check_devices(tensors, "input, weight and bias")
    checks.output_dtype(tensors, "input, weight and bias")
    pasts: Any = [None if history is None else past_of(history) for history in histories]
    first = pasts[0] if pasts[0] is None or len(pasts) == 2 else torch.maximum(*pasts[:2])
    states = LayerState(first, usable(guesses[0], x)), LayerState(pasts[-1], usable(guesses[1], x))
    records = torch.is_grad_enabled()
    trains = records and any(t.requires_grad for t in (x, *weights))
    probes = [probe if trains else None for probe in probes]
    plans = [plan_of(recipe, x.device) for recipe in recipes]
    call = _Call(plans, states, dtype, activation, compact, records)
    with compat.no_autocast(x.device):
        return _GatedMLP.apply(call, x, *map(as_plain, weights), *biases, *probes)


def _joined(weights: Sequence[Tensor]) -> Matrix:
    """Float8 weights come from FSDP's all-gather, which gives gate and up one scale between them,
    unless they have a scale for each row or block."""
    if len(weights) == 1:
        return weights[0]
    if not isinstance(weights[0], Float8Tensor):
        return Computed("join", *weights)  # type: ignore[arg-type]
    gate, up = map(scaled, weights)  # type: ignore[arg-type]
    if gate.grid is not None:
        return torch.cat(list(weights))
    qdata = torch.cat([each.qdata.view(torch.uint8) for each in (gate, up)]).view(gate.qdata.dtype)
    return new(Scaled(qdata, gate.scale, None), weights[0].dtype)


class _GatedMLP(torch.autograd.Function):
    """After `call` and `x` come the layers' weights, then their biases, then their probes."""

    jvp = staticmethod(checks.refuse_forward_mode)

    @staticmethod
    def forward(ctx: Any, call: _Call, x: Tensor, *tensors: Any) -> Tensor:
        (plan, down_plan), (state, down_state), dtype = call[:3]
        count = len(tensors) // 3
        *inner, down = tensors[:count]
        *biases, down_bias = tensors[count : 2 * count]
        bias = biases[0] if biases[0] is None or count == 2 else torch.cat(biases)
        keep = call.records and any(weight.requires_grad for weight in inner)
        rounded = cast_input(plan, state, as_rows(x, dtype), keep)
        hidden, first, saved = forward_product(plan, state, rounded, _joined(inner), bias, dtype)
        halves: Any = hidden.chunk(2, 1)
        gated = Computed("gated", halves[0], halves[1], call.activation)
        rounded = cast_input(down_plan, down_state, gated, call.records and down.requires_grad)
        output, second, more = forward_product(
            down_plan, down_state, rounded, down, down_bias, dtype
        )

        ctx.is_deep = any(t is not None and t.requires_grad for t in (x, *inner, *biases))
        if not (call.records and ctx.is_deep):
            halves = ()
        elif call.compact:
            format = gpus.native_format(torch.float8_e4m3fn, gpus.gpu_at(x.device))
            cast = cast_on(format, COMPACT_GRID)
            halves = [t for half in halves for t in kernels.quantize(half, cast)[:2]]
        ctx.save_for_backward(*saved, *more, *tensors[:count], *halves)
        ctx.call, ctx.products, ctx.shape, ctx.count = call, (first, second), x.shape, count
        return like_input(output, x.shape)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        checks.refuse_double_backward()
        saved, count, call, (first, second) = ctx.saved_tensors, ctx.count, ctx.call, ctx.products
        (*inner, down), halves = saved[8 : 8 + count], saved[8 + count :]
        needs_x, *flags = ctx.needs_input_grad[1:]
        needs = [flags[i : i + count] for i in range(0, 3 * count, count)]
        found: Any = [None] * 4
        with compat.no_autocast(grad.device):
            grad = as_rows(dequantize_no_grad(grad), grad.dtype)
            wanted = ctx.is_deep, *(each[-1] for each in needs)
            through, *of_down = second.backward(saved[4:8], down, grad, wanted)
            if ctx.is_deep:
                if call.compact:
                    halves = [Scaled(halves[i], halves[i + 1], COMPACT_GRID) for i in (0, 2)]
                both = Computed("gated_backward", halves[0], halves[1], call.activation, through)
                wanted = needs_x, *(any(each[:-1]) for each in needs)
                found = first.backward(saved[:4], _joined(inner), both, wanted)
        grad_x, weight, bias, report = found
        split = [[None] * (count - 1) if g is None else g.chunk(count - 1) for g in (weight, bias)]
        split.append([report] * (count - 1))
        grads = [g for each, last in zip(split, of_down, strict=True) for g in (*each, last)]
        grads = [g if needed else None for g, needed in zip(grads, flags, strict=True)]
        return None, None if grad_x is None else grad_x.view(*ctx.shape), *grads


def _gated_mlp_op(*arguments: Any) -> Tensor:
    *others, recipe, scales, down_recipe, down_scales, _ = arguments
    return _gated_mlp(*others, recipe_from(recipe, scales), recipe_from(down_recipe, down_scales))  # type: ignore[call-arg]


LIBRARY.define(
    "gated_mlp(Tensor x, Tensor[] weights, Tensor?[] biases, Tensor?[] histories, "
    "Tensor?[] probes, Tensor?[] guesses, str activation, bool compact, str recipe, "
    "Tensor[] scales, str down_recipe, Tensor[] down_scales, str code) -> Tensor"
)
LIBRARY.impl("gated_mlp", _gated_mlp_op, "CompositeImplicitAutograd")
