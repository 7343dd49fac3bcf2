"""Handing `product` the products with parameters that other people's code calls."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn import Parameter
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from float8_scalar import compat
from float8_scalar.compat import OpArgument
from float8_scalar.formats import HIGH_PRECISION
from float8_scalar.products import torch_calls
from float8_scalar.products.attention import multi_head_attention
from float8_scalar.products.product import is_left_alone, left_alone
from float8_scalar.recipe import Recipe

# These give a parameter's values in another shape, place or dtype.
_DERIVING = frozenset(
    """to type type_as float half bfloat16 double contiguous clone detach data to_local T mT t
    transpose permute movedim swapaxes view view_as reshape flatten unflatten squeeze unsqueeze
    expand __getitem__ narrow select index_select chunk split unbind""".split()  # noqa: SIM905
)
_OTHER_PRODUCTS = (
    "tensordot",
    "inner",
    "linalg_multi_dot",
    "bilinear",
    "addmv",
    "addbmm",
    "addmm_",
    "baddbmm_",
)
_sources = WeakIdKeyDictionary()
_SOURCE = "_float8_parameter"  # Dynamo can trace no such table, but it can an attribute


@compat.run_while_tracing
def _show_grouped_mm() -> None:
    compat.show_grouped_mm_to_modes()


def parameter_of(x: object) -> Tensor | None:
    """The one of which `x` is a view, a slice or a cast, or which it is."""
    if not isinstance(x, Tensor):
        return None
    for each in (x, x._base):
        if each is None or isinstance(each, Parameter):
            return each
        found = getattr(each, _SOURCE, None)
        if found is None and not torch.compiler.is_compiling():
            found = _sources.get(each)
        if found is not None:
            return found
    return None


def with_source(result: OpArgument, parameter: Tensor) -> OpArgument:
    if type(result) is tuple:  # Dynamo sets no attribute on one of several results
        parts = (x.view_as(x) if torch.compiler.is_compiling() else x for x in result)
        return tuple(with_source(each, parameter) for each in parts)
    if isinstance(result, Tensor) and not isinstance(result, Parameter):
        if torch.compiler.is_compiling():
            setattr(result, _SOURCE, parameter)
        else:
            _sources[result] = parameter
    return result


class WeightProducts(TorchFunctionMode):
    """A subclass says which recipe each parameter has."""

    decides_for_all = False  # an enclosing mode may not take a product that this one leaves

    def __init__(self) -> None:
        super().__init__()
        _show_grouped_mm()

    def recipe_for(self, parameter: Tensor) -> Recipe | None:
        raise NotImplementedError

    def note(self, function: str, parameter: Tensor | None, why: str | None) -> None:
        """`why` is the reason that it stays in high precision, if it does."""

    def project_out(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        return self._project(x, weight, slice(None), bias)

    def __torch_function__(
        self,
        func: Callable[..., OpArgument],
        types: object,
        args: tuple[OpArgument, ...] = (),
        kwargs: Mapping[str, OpArgument] | None = None,
    ) -> OpArgument:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and is_left_alone():
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            return multi_head_attention(self._project, self.project_out, *args, **kwargs)
        if (call := torch_calls.parse(func, args, kwargs)) is not None:
            return self._multiply(call)
        name = getattr(func, "__name__", "")
        if name == "tag_activation_checkpoint":  # Dynamo's, whose body this mode would not see
            return func(partial(compat.traced_under, self, args[0]), *args[1:], **kwargs)
        if name in _OTHER_PRODUCTS and not torch.compiler.is_compiling():
            sources = (parameter_of(each) for each in compat.tree_leaves(args))
            parameter = next((each for each in sources if each is not None), None)
            self.note(name, parameter, "it has no float8 form; write it with einsum")
        result = func(*args, **kwargs)
        if name == "__get__" and not torch.compiler.is_compiling():  # inference mode has no `_base`
            name = func.__self__.__name__  # type: ignore[attr-defined]
        if name in _DERIVING and args:
            parameter = parameter_of(args[0])
            if parameter is not None:
                return with_source(result, parameter)
        return result

    def _project(self, x: Tensor, weight: Tensor, rows: slice, bias: Tensor | None) -> Tensor:
        part = weight if rows.start is None else weight[rows]
        if (parameter := parameter_of(weight)) is not None:
            part = part if part is weight else with_source(part, parameter)
        return self._multiply(
            torch_calls.TorchCall("linear", F.linear, (x, part, bias), {}, (x, part))
        )

    def _multiply(self, call: torch_calls.TorchCall) -> Tensor:
        sources = [parameter_of(each) for each in call.factors]
        weights = [i for i, each in enumerate(sources) if each is not None]
        weights = weights[-1:] if call.name == "linear" else weights
        parameter = sources[weights[-1]] if weights else None
        why = _obstacle(call, weights)
        if why is None and parameter is not None:
            recipe = self.recipe_for(parameter)
            result = None if recipe is None else torch_calls.multiply(call, weights[0], recipe)
            if result is not None:
                self.note(call.name, parameter, None)
                return result
            why = "it was not chosen" if recipe is None else "it is no product of matrices"
        self.note(call.name, parameter, why)
        if not self.decides_for_all:
            return call.function(*call.args, **call.kwargs)
        with compat.without_overrides() if torch.compiler.is_compiling() else left_alone():
            return call.function(*call.args, **call.kwargs)


def _obstacle(call: torch_calls.TorchCall, weights: list[int]) -> str | None:
    if not weights:
        return "no factor is a parameter"
    if len(call.factors) != 2:
        return "it has not two factors; split it into pairs"
    if len(weights) == 2:
        return "both factors are parameters"
    if call.factors[weights[0]].ndim < 2:
        return "the parameter is a vector"
    if any(x.dtype not in HIGH_PRECISION or x.is_nested or x.is_sparse for x in call.factors):
        return "a factor is not a dense tensor of real numbers"
    return None
