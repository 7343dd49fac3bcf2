"""`product`, and the one op that stands for it in graphs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from float8_scalar import compat, kernels
from float8_scalar.formats import scale_dtype
from float8_scalar.kernels import Scaled
from float8_scalar.kernels.computed import activate
from float8_scalar.kernels.scaled import Operand, as_rows
from float8_scalar.kernels.works.product import with_shape
from float8_scalar.products import checks, gated, sharded
from float8_scalar.products.casting import cast_matrix, settled
from float8_scalar.products.differentiable import Transformable
from float8_scalar.products.formula import Product, SharedCasts
from float8_scalar.products.in_flight import past_of
from float8_scalar.products.plans import Call, Plan, plan_of
from float8_scalar.products.recipe_args import recipe_args, recipe_from
from float8_scalar.recipe import Recipe
from float8_scalar.tensor import LIBRARY, Float8Tensor, kernel_weight, quantize, scaled
from float8_scalar.tensor.dtensors import is_dtensor

_apply = compat.bare_apply(Product)

_left_alone = ContextVar("float8_scalar.left_alone", default=False)
is_left_alone = _left_alone.get


@contextmanager
def left_alone() -> Iterator[None]:
    """No function mode of this library takes a product in here."""
    token = _left_alone.set(True)
    try:
        yield
    finally:
        _left_alone.reset(token)


class Projection(NamedTuple):
    """What a layer brings to a product."""

    weight: Tensor  # (out_features, in_features), or a stack of those
    bias: Tensor | None = None
    history: Tensor | None = None  # these two are explained in `delayed.py`
    probe: Tensor | None = None
    guesses: Tensor | None = None  # the last speculative scales. No result depends on them
    transposed: bool = False  # the weight is (in_features, out_features)


def product(
    x: Tensor,
    layer: Projection,
    recipe: Recipe,
    offsets: Tensor | None = None,
    shared: SharedCasts | None = None,
) -> Tensor:
    """`x @ weight.mT + bias`, rounded as `recipe` says, forward and backward.

    With `offsets`, each run of the rows of `x` meets its own matrix of a stack.
    """
    if not (torch.compiler.is_dynamo_compiling() or torch.compiler.is_exporting()):
        return _product(x, layer, plan_of(recipe, x.device), offsets, shared)
    if recipe.serves and offsets is None and (compat.is_exporting() or x.is_nested):
        return _by_torch_ops(x, layer, recipe)
    if compat.in_func_transform():
        return _transformed(x, layer, recipe, offsets)
    # Dynamo and export record one op, and AOTAutograd then traces through it.
    layers = [[each] for each in layer]
    rest = offsets, *recipe_args(recipe, x.device), kernels.compile_key()
    return PRODUCT_OP(x, None, "", False, *layers, *rest)[0]


@compat.outside_graphs
def _transformed(x: Tensor, layer: Projection, recipe: Recipe, offsets: Tensor | None) -> Tensor:
    """A float8 layer under torch.func runs eagerly; compile without fullgraph=True."""
    return _product(x, layer, plan_of(recipe, x.device), offsets, None)


@compat.never_traced
def _product(
    x: Tensor, layer: Projection, plan: Plan, offsets: Tensor | None, shared: SharedCasts | None
) -> Tensor:
    weight, bias, history, probe, guesses, transposed = layer
    if compat.has_function_modes() and not is_left_alone():
        with left_alone():
            return _product(x, layer, plan, offsets, shared)
    trains = torch.is_grad_enabled()
    if plan.serves and offsets is None:
        if _is_frozen(x, layer) and compat.is_unobserved():
            return _serve(x, layer, plan, shared)
        if not _kernels_take(x, layer):
            return _by_torch_ops(x, layer, plan.recipe)
    if type(x) is not Tensor or type(weight) is not torch.nn.Parameter:
        x, weight = _as_plain(x), _as_plain(weight)
    weight = weight.mT if transposed else weight
    if offsets is None:
        checks.check_linear(x, weight, bias)
    else:
        checks.check_grouped(x, weight, offsets, plan.recipe)
    dtype = checks.output_dtype(x, weight, bias)
    if not (type(x) is Tensor and type(weight) in compat.PLAIN_TYPES) and (
        is_dtensor(x) or is_dtensor(weight)
    ):
        return sharded.linear(x.to(dtype), weight, bias, plan, partial(_on_shards, layer))
    if offsets is None and (compat.in_func_transform() or compat.in_forward_ad()):
        call = Call(plan, dtype, None if history is None else history.amax(1))
        with compat.no_autocast(x.device):
            rows = Transformable.apply(as_rows(x.to(dtype)), weight, lambda: call)
        output = rows.view(*x.shape[:-1], weight.shape[0])
        return output if bias is None else output + bias.to(dtype)
    checks.refuse_transform()
    keeps_input = trains and weight.requires_grad
    if not (keeps_input or (trains and x.requires_grad)):
        probe = None
    if guesses is not None and guesses.device != x.device:
        guesses = None  # they only save time
    call = Call(plan, dtype, None if history is None else past_of(history), guesses, offsets)
    _held = compat.accumulators_of(x, weight, bias)
    with compat.no_autocast(x.device) if compat.any_autocast() else compat.NO_CONTEXT:
        return _apply(x, weight, bias, probe, call, keeps_input, shared)[0]


def _on_shards(
    layer: Projection, x: Tensor, weight: Tensor, bias: Tensor | None, plan: Plan
) -> Tensor:
    return _product(x, layer._replace(weight=weight, bias=bias, transposed=False), plan, None, None)


def _as_plain(x: Tensor) -> Tensor:
    """Some subclasses only mark a tensor, for an all-gather or for fusion."""
    as_plain = getattr(type(x), "as_plain", None)
    return x if as_plain is None else as_plain(x)


def _is_frozen(x: Tensor, layer: Projection) -> bool:
    """Whether the product has a float8 weight, one dtype, and nothing to differentiate."""
    weight, bias = layer[:2]
    if type(weight) is not Float8Tensor or type(x) not in compat.PLAIN_TYPES or x.is_nested:
        return False
    needs_grad = x.requires_grad or weight.requires_grad
    if bias is not None:
        is_row = type(bias) in compat.PLAIN_TYPES and bias.shape == (
            weight.shape[layer.transposed],
        )
        if not is_row or bias.dtype is not x.dtype:
            return False
        needs_grad = needs_grad or bias.requires_grad
    is_usual = x.dtype is weight.dtype and x.layout is torch.strided and x.ndim > 0
    return is_usual and not (needs_grad and torch.is_grad_enabled())


def _serve(x: Tensor, layer: Projection, plan: Plan, shared: SharedCasts | None) -> Tensor:
    """The formula's forward, with no autograd and no view: for one token, those take as long."""
    weight, cast = kernel_weight(layer.weight, layer.transposed), plan.input.along_rows  # type: ignore[arg-type]
    if cast is not None and plan.input.is_given:
        cast = settled(Call(plan, x.dtype), plan.input, cast, x)
    elif cast is not None and shared is not None:
        if cast.key not in shared:
            shared[cast.key] = kernels.prepare(x, cast, None).rows
        return kernels.linear(x, weight, layer.bias, cast, shared[cast.key])  # type: ignore[arg-type]
    return kernels.linear(x, weight, layer.bias, cast)


def _kernels_take(x: Tensor, layer: Projection) -> bool:
    """Of a recipe that serves. Torch's own ops take whatever else a linear layer may be given, work
    under the transforms that a backward of our own would defeat, and say what is wrong."""
    weight, bias = layer.weight, layer.bias
    if compat.in_func_transform() or compat.in_forward_ad():
        return False
    if compat.bare_make_fx_mode() or is_dtensor(weight):
        return False
    if not all(type(t) in compat.PLAIN_TYPES for t in (_as_plain(x), x if bias is None else bias)):
        return False
    try:
        checks.check_linear(x, weight.mT if layer.transposed else weight, bias)
        checks.output_dtype(x, weight, bias)
    except (ValueError, TypeError, RuntimeError):
        return False
    return True


def rounded_input(x: Tensor, recipe: Recipe) -> Tensor:
    """The rows of `x` as the forward product of `recipe` reads them, for torch's own ops."""
    if (cast := recipe.casts[0]) is None:
        return as_rows(x)
    scale = cast.scale.to(scale_dtype(x.dtype)) if isinstance(cast.scale, Tensor) else cast.scale
    return quantize(as_rows(x), cast.dtype, cast.block, scale)


def _by_torch_ops(x: Tensor, layer: Projection, recipe: Recipe) -> Tensor:
    """What the tensor's own rules make of a served layer. The gradient is not rounded."""
    weight = layer.weight.t() if layer.transposed else layer.weight
    if recipe.casts[0] is None:
        return F.linear(x, weight, layer.bias)
    rows = F.linear(rounded_input(x, recipe), weight, layer.bias)
    return rows.view(*x.shape[:-1], weight.shape[0])


def _siblings(
    x: Tensor, layers: Sequence[Projection], plan: Plan, offsets: Tensor | None
) -> list[Tensor]:
    """They share the input's cast. Two that are frozen may share a launch too."""
    is_pair = len(layers) == 2 and plan.serves and offsets is None
    is_pair = (
        is_pair
        and layers[0].weight.shape == layers[1].weight.shape
        and layers[0].transposed == layers[1].transposed
    )
    if (
        not is_pair
        or compat.is_autocasting(x.device)
        or not all(_is_frozen(x, each) for each in layers)
    ):
        shared: SharedCasts = {}
        return [_product(x, layer, plan, offsets, shared) for layer in layers]
    checks.check_linear(x, layers[0].weight.mT if layers[0].transposed else layers[0].weight, None)
    weights: list[Operand] = [scaled(w) if t else scaled(w).t() for w, *_, t in layers]  # type: ignore[arg-type]
    rows, biases = as_rows(x), [layer.bias for layer in layers]
    rounded = cast_matrix(Call(plan, x.dtype), plan.input, rows, True, False).rows
    assert rounded is not None and isinstance(weights[0], Scaled)
    shape = rows.shape[0], weights[0].qdata.shape[1]
    return [
        with_shape(y, (*x.shape[:-1], shape[1]))
        for y in kernels.paired_matmul(rounded, weights, x.dtype, biases, shape)
    ]


@compat.never_traced
def _op(
    x: Tensor, up: Tensor | None, activation: str, compact: bool, *rest: compat.OpArgument
) -> list[Tensor]:
    """With `up`, the input is `activation(x) * up`. The last argument ties the compile caches to
    the code that was traced."""
    *fields, offsets, recipe, scales, _ = rest
    plan = plan_of(recipe_from(recipe, scales), x.device)
    # A served layer keeps nothing for backward, and Inductor fuses the rest. A back end that
    # traces no further may be asked for second derivatives, which the fused form lacks.
    if up is not None and (plan.serves or not (compact or compat.is_traced(x))):
        x = activate(x, activation) * up
    elif up is not None:
        x = gated.multiplied(*gated.activated(x, activation, compact), up)
    layers = [Projection(*each) for each in zip(*fields, strict=True)]
    return _siblings(x, layers, plan, offsets)


LIBRARY.define(
    "product(Tensor x, Tensor? up, str activation, bool compact, Tensor[] weights, "
    "Tensor?[] biases, Tensor?[] histories, Tensor?[] probes, Tensor?[] guesses, "
    "bool[] transposed, Tensor? offsets, str recipe, Tensor[] scales, str code) -> Tensor[]"
)
LIBRARY.impl("product", _op, "CompositeImplicitAutograd")
PRODUCT_OP = torch.ops.float8_scalar.product
