"""Calls of torch's own products, such as `matmul` and `einsum`, as calls of `product`."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from float8_scalar import compat
from float8_scalar.compat import OpArgument
from float8_scalar.products.product import Projection, product, rounded_input
from float8_scalar.recipe import Recipe

_GROUPED = ("grouped_mm", "_grouped_mm", "grouped_mm_fallback")
_ADDING = ("addmm", "baddbmm")
_PLAIN = ("linear", "matmul", "__matmul__", "linalg_matmul", "mm", "bmm", "mv")
_KEYWORDS = (
    "input",
    "mat1",
    "batch1",
    "mat_a",
    "weight",
    "other",
    "mat2",
    "batch2",
    "mat_b",
    "vec",
)

Label = str | int  # a dimension's letter in an einsum, or its place in an ellipsis from the right


class TorchCall(NamedTuple):
    """A call with two factors. `args` holds them, and `kwargs` does not."""

    name: str
    function: Callable[..., Tensor]
    args: tuple[OpArgument, ...]
    kwargs: Mapping[str, OpArgument]
    factors: tuple[Tensor, ...]


def parse(
    function: Callable[..., Tensor], args: Sequence[OpArgument], kwargs: Mapping[str, OpArgument]
) -> TorchCall | None:
    """None if `function` is no product. Only an `einsum` can have more than two factors."""
    name = getattr(function, "__name__", "")
    if name == "einsum" and isinstance(args[0], str):
        factors = tuple(args[1] if isinstance(args[1], list | tuple) else args[1:])
        return TorchCall(name, function, (args[0], *factors), kwargs, factors)
    if name not in _PLAIN + _ADDING + _GROUPED:
        return None
    args = *args, *(kwargs[key] for key in _KEYWORDS if key in kwargs)
    rest = {key: value for key, value in kwargs.items() if key not in _KEYWORDS}
    factors = args[1:3] if name in _ADDING else args[:2]
    if len(factors) != 2 or not all(isinstance(each, Tensor) for each in factors):
        return None
    return TorchCall(name, function, args, rest, factors)


def multiply(call: TorchCall, weight: int, recipe: Recipe) -> Tensor | None:
    """The call's result, where `factors[weight]` is the weight and the other is the input. None if
    it is no product of matrices."""
    if len(call.factors) != 2:
        return None
    if call.kwargs.get("out") is not None:
        result = multiply(call._replace(kwargs={**call.kwargs, "out": None}), weight, recipe)
        return None if result is None else call.kwargs["out"].resize_as_(result).copy_(result)
    (a, b), added = call.factors, None
    if call.name in _GROUPED:
        return _grouped(call, recipe) if weight == 1 else None
    if call.name == "linear":
        added = call.args[2] if len(call.args) > 2 else call.kwargs.get("bias")
        if weight == 1 and b.ndim == 2 and (added is None or added.shape == b.shape[:1]):
            return product(a, Projection(b, added), recipe)
        b = b.t()
    labels = _einsum_labels(call.args[0], a, b) if call.name == "einsum" else _matmul_labels(a, b)
    if labels is None:
        return None
    pairs = (a, labels[0]), (b, labels[1])
    result = _contract(*pairs[1 - weight], *pairs[weight], labels[2], recipe)
    if result is not None and call.name in _ADDING:
        alpha, beta = call.kwargs.get("alpha", 1), call.kwargs.get("beta", 1)
        result = result if alpha == 1 else alpha * result
        added = None if beta == 0 else call.args[0] if beta == 1 else beta * call.args[0]
    return result if result is None or added is None else result + added.to(result.dtype)


def _takes_torch_ops(recipe: Recipe) -> bool:
    """For a stack, as `product` decides for one matrix."""
    if not recipe.serves or torch.compiler.is_dynamo_compiling():
        return recipe.serves and compat.is_exporting()
    return compat.is_exporting() or compat.in_func_transform() or compat.in_forward_ad()


def _grouped(call: TorchCall, recipe: Recipe) -> Tensor | None:
    (x, stack), options = call.factors, dict(call.kwargs)
    offsets = call.args[2] if len(call.args) > 2 else options.pop("offs", None)
    has_more = any(each is not None for each in (*call.args[3:], *options.values()))
    if has_more or stack.ndim != 3 or x.ndim != (3 if offsets is None else 2):
        return None
    if offsets is None:
        return _batched(x, stack.mT, recipe)
    if _takes_torch_ops(recipe):
        return call.function(rounded_input(x, recipe), *call.args[1:], **call.kwargs)
    return product(x, Projection(stack.mT), recipe, offsets)


def _batched(x: Tensor, stack: Tensor, recipe: Recipe) -> Tensor:
    """(batch, tokens, in_features) by (batch, out_features, in_features)."""
    if _takes_torch_ops(recipe) or stack.shape[0] == 0:
        return torch.bmm(rounded_input(x, recipe).reshape(x.shape), stack.mT)
    offsets = torch.arange(1, x.shape[0] + 1, device=x.device) * x.shape[1]
    return product(x.flatten(0, 1), Projection(stack), recipe, offsets).unflatten(0, x.shape[:2])


_Labels = tuple[list[Label], list[Label], list[Label]]  # of the two factors, and of the result


def _ellipsis(rank: int) -> list[Label]:
    return list(range(-rank, 0))


def _matmul_labels(a: Tensor, b: Tensor) -> _Labels | None:
    if a.ndim == 0 or b.ndim == 0 or a.shape[-1] != b.shape[-min(b.ndim, 2)]:
        return None
    m: list[Label] = ["m"] if a.ndim > 1 else []
    n: list[Label] = ["n"] if b.ndim > 1 else []
    left, right = [*_ellipsis(a.ndim - 2), *m, "k"], [*_ellipsis(b.ndim - 2), "k", *n]
    return left, right, [*_ellipsis(max(a.ndim, b.ndim) - 2), *m, *n]


def _einsum_labels(equation: str, a: Tensor, b: Tensor) -> _Labels | None:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != 2:
        return None
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    ranks = [x.ndim - len(term.replace("...", "")) for term, x in zip(terms, (a, b), strict=True)]

    def labels(term: str, rank: int) -> list[Label]:
        before, dots, after = term.partition("...")
        return [*before, *(_ellipsis(rank) if dots else []), *after]

    found = labels(terms[0], ranks[0]), labels(terms[1], ranks[1]), labels(output, max(ranks))
    is_whole = (len(found[0]), len(found[1])) == (a.ndim, b.ndim)
    return found if is_whole and all(len(set(each)) == len(each) for each in found) else None


def _contract(
    x: Tensor,
    of_x: list[Label],
    weight: Tensor,
    of_weight: list[Label],
    of_result: list[Label],
    recipe: Recipe,
) -> Tensor | None:
    """Dimensions that both have are a batch, or are summed. The rest are tokens and features."""
    x_sizes = dict(zip(of_x, x.shape, strict=True))
    weight_sizes = dict(zip(of_weight, weight.shape, strict=True))
    summed = [each for each in of_weight if each not in of_result]
    if not summed or any(x_sizes.get(each) != weight_sizes[each] for each in summed):
        return None
    if any(each not in of_result + summed for each in of_x):
        return None
    kept = [each for each in of_result if each in x_sizes or each in weight_sizes]
    tokens = [each for each in kept if each in x_sizes and weight_sizes.get(each, 1) == 1]
    features = [each for each in kept if each not in tokens and x_sizes.get(each, 1) == 1]
    batch = [each for each in kept if each not in tokens + features]
    if kept != of_result or any(x_sizes[each] != weight_sizes[each] for each in batch):
        return None

    def folded(t: Tensor, labels: list[Label], middle: list[Label]) -> Tensor:
        groups = [batch, middle, summed] if batch else [middle, summed]
        order = [labels.index(each) for group in groups for each in group]
        shape = [math.prod([t.shape[labels.index(each)] for each in group]) for group in groups]
        return t.permute([*order, *(i for i in range(t.ndim) if i not in order)]).reshape(shape)

    rows, matrix = folded(x, of_x, tokens), folded(weight, of_weight, features)
    result = _batched(rows, matrix, recipe) if batch else product(rows, Projection(matrix), recipe)
    order = batch + tokens + features
    result = result.view(
        [x_sizes[each] if each in tokens else weight_sizes[each] for each in order]
    )
    return result.permute([order.index(each) for each in of_result]).contiguous()
