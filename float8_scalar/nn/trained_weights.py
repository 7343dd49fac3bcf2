"""What a converted layer does for weights that are stored, and trained, in float8."""

import dataclasses
import weakref

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from float8_scalar import compat
from float8_scalar.blocks import grid_of
from float8_scalar.cast import Cast
from float8_scalar.nn.classes import Float8Module, float8_in
from float8_scalar.nn.input_settings import NOTED, RoundedInput
from float8_scalar.optim import residual
from float8_scalar.recipe import E4M3, NAMED, Recipe, as_recipe, name_of
from float8_scalar.tensor import Float8Tensor
from float8_scalar.tensor.dtensors import from_local, is_dtensor, local


class Converted(Float8Module):
    """A layer or a stack of experts that follows a training recipe."""

    _recipe: Recipe
    _gatherer: compat.OpArgument = None  # set by `enable_float8_all_gather`
    _settings: tuple[str, ...] = ("_recipe",)

    @property
    def recipe(self) -> Recipe:
        return self._recipe

    @recipe.setter
    def recipe(self, recipe: Recipe | str) -> None:
        self._take_recipe(as_recipe(recipe))

    def _take_recipe(self, recipe: Recipe) -> None:
        """Each kind first refuses a recipe that it cannot follow."""
        self._recipe = recipe

    def _describe(self) -> str:
        if not any(map(residual.is_float8, self.parameters(False))):
            return f"recipe={name_of(self._recipe)}"
        served = ((name, as_served(each, x)) for name, each in NAMED.items() for x in (False, True))
        names = (name for name, each in served if self._recipe == each)
        is_fixed = name_of(self._recipe) == "fixed"
        return (
            f"recipe={'fixed' if is_fixed else next(names, name_of(self._recipe))}, weights=float8"
        )

    def _input_scale(self, cast: Cast) -> Tensor | None:
        """The one that a served layer needs, where `cast` does not find it on the fly."""
        return (
            torch.as_tensor(cast.scale, dtype=torch.float32).detach().clone()
            if cast.scaling == "fixed"
            else None
        )

    def _save_to_state_dict(self, state: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        """A file of these weights is served with the rounding that forward gives the input."""
        super()._save_to_state_dict(state, prefix, keep_vars)
        if keep_vars or (cast := self._recipe.casts[0]) is None:
            return
        usual = "pow2" if cast.block == (1, 32) else "amax"
        rule = None if cast.scaling in (usual, "fixed", "delayed") else cast.scaling
        for name in float8_in(self):
            NOTED[state[prefix + name]] = RoundedInput(rule, None, self._input_scale(cast))

    def __setattr__(self, name: str, value: Tensor | Module) -> None:
        """Without this method, FSDP would bypass the next."""
        super().__setattr__(name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Sharding replaces a parameter. The optimizer will cut its part from the residual."""
        left = residual.left_on(self._parameters.get(name))
        if left is not None and is_dtensor(param) and compat.FSDP_MARK not in vars(self):
            residual.leave(param, left if is_dtensor(left) else left.cpu())
        super().register_parameter(name, param)

    def _is_revertible(self) -> bool:
        shards = (p for p in self.parameters(False) if is_dtensor(p))
        return super()._is_revertible() and not any(map(residual.is_float8, shards))

    def _load_from_state_dict(
        self, state: dict[str, Tensor], prefix: str, *rest: compat.OpArgument
    ) -> None:
        """Precise values are split into codes and a residual, as `convert` split the first."""
        lost: dict[str, Tensor | None] = {}
        for name, param in self.named_parameters(recurse=False):
            values = state.get(prefix + name)
            if residual.is_float8(param) and values is not None and values.shape == param.shape:
                state[prefix + name], lost[name] = split_like(param, values)
        super()._load_from_state_dict(state, prefix, *rest)
        for name, each in lost.items():
            residual.leave(getattr(self, name), each)


def split_like(param: Tensor, values: Tensor) -> tuple[Tensor, Tensor | None]:
    """Values that float8 holds come from a run, whose optimizer has their residual."""
    shard, like = local(values), local(param)
    if isinstance(shard, Float8Tensor) and (shard._grid, shard.qdata.dtype) == (like._grid, E4M3):
        return values, None
    shard = shard.dequantize() if isinstance(shard, Float8Tensor) else shard
    codes = residual.rounded(shard, grid_of(like.block, like.ndim))
    lost = residual.lost(shard, codes)
    lost = lost if lost is not None and lost.any() else None
    if not is_dtensor(values):
        return codes, lost
    return from_local(codes, values), None if lost is None else from_local(lost, values)


def weight_cast(recipe: Recipe) -> Cast:
    cast = recipe.casts[1]
    if cast is None or cast.dtype != E4M3 or cast.scaling == "fixed":
        raise ValueError(
            'weights="float8" needs a recipe whose forward product rounds the weight to e4m3, with '
            "no fixed scale; use a named recipe, or drop weights"
        )
    return cast


def is_servable(recipe: Recipe, is_stack: bool) -> bool:
    """Whether a served layer can round the input as the recipe does: in strips as wide as the
    weight's blocks."""
    x, weight = recipe.casts[:2]
    block = (weight and weight.block) or ((None, None) if is_stack else None)
    return x is None or (x.dtype, x.block) == (
        E4M3,
        None if x.scaling in ("fixed", "delayed") and not is_stack else block and (1, block[1]),
    )


def as_served(recipe: Recipe, is_stack: bool) -> Recipe:
    """A named recipe, with the input of its forward product rounded as servers round it."""
    x, weight = recipe.casts[:2]
    if x is None or name_of(recipe) not in NAMED:
        return recipe
    if x.block == (1, None) or (is_stack and x.block is None):
        return dataclasses.replace(recipe, output=(Cast(block=(1, None)), weight))
    return recipe


_joined: weakref.WeakSet[Module] = weakref.WeakSet()


@compat.run_while_tracing
def share_residuals() -> None:
    """DDP gives each rank the first one's weights. Their residuals must follow."""
    ddp = compat.active_ddp()
    if ddp is None or ddp in _joined:
        return
    _joined.add(ddp)
    for param in ddp.parameters():
        if isinstance(param, Float8Tensor) and param.requires_grad:
            lost = residual.current(param, {})
            torch.distributed.broadcast(lost, group=ddp.process_group, group_src=0)
            residual.forget(param)
            residual.leave(param, lost if lost.any() else None)
