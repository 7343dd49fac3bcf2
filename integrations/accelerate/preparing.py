"""Converting a model that an `Accelerator` is about to prepare."""

from functools import partial
from pathlib import Path
from typing import TypeVar

from accelerate import Accelerator, DistributedType
from accelerate.utils import MODEL_NAME, SAFE_MODEL_NAME
from torch import Tensor
from torch.nn import Module

from float8_scalar.integrations.training import Conversion, Fuse, Weights, send_float8
from float8_scalar.nn.walk.layers import Filter
from float8_scalar.recipe import Recipe

M = TypeVar("M", bound=Module)


def enable_float8(
    accelerator: Accelerator,
    model: M,
    recipe: Recipe | str = "tensorwise",
    filter: Filter | None = None,
    *,
    weights: Weights = None,
    fuse: Fuse = False,
    all_gather: bool = False,
    reduce_scatter: bool = False,
) -> M:
    """Convert a model, in place, before `accelerator.prepare`.

    Args:
        accelerator: The one that will prepare it.
        model: Any module.
        recipe: As in `convert`.
        filter: As in `convert`. With none, a language model's output layer is left alone.
        weights: As in `convert`. "float8" needs `f8.optim.AdamW`.
        fuse: True also calls `f8.fuse`, and "compact" calls it with `compact=True`.
        all_gather: Under FSDP2, send weights in float8.
        reduce_scatter: Under FSDP2, send gradients in float8.

    Returns:
        The model.

    Raises:
        ValueError: The accelerator has an fp8 setting of its own, or cannot shard as asked.

    Example:
        >>> from accelerate import Accelerator
        >>> from float8_scalar.integrations.accelerate import enable_float8
        >>> accelerator = Accelerator(cpu=True)
        >>> model = enable_float8(accelerator, nn.Sequential(nn.Linear(8, 8)), "rowwise")
        >>> isinstance(accelerator.prepare(model)[0], f8.nn.Linear)
        True
    """
    check_accelerator(accelerator, weights)
    Conversion(recipe, filter, weights, fuse).apply(model)
    if weights:
        accelerator.register_save_state_pre_hook(partial(_save_models, accelerator))
    if accelerator.is_fsdp2:
        send_float8(model, all_gather, reduce_scatter)
    return model


def _save_models(
    accelerator: Accelerator, _: list[Module], states: list[dict[str, Tensor]], folder: str
) -> None:
    """Writes what `safe_serialization=False` would, since safetensors takes only plain tensors."""
    for index, state in enumerate(states):
        ending = f"_{index}" if index else ""
        accelerator.save(state, Path(folder, f"{MODEL_NAME}{ending}.bin"), safe_serialization=False)
        # `load_state` would prefer one that an earlier run left.
        Path(folder, f"{SAFE_MODEL_NAME}{ending}.safetensors").unlink(missing_ok=True)
    states.clear()


def check_accelerator(accelerator: Accelerator, weights: Weights) -> None:
    if accelerator.mixed_precision == "fp8":
        raise ValueError(
            'mixed_precision="fp8" would replace the float8 layers with another library\'s; pass '
            '"bf16"'
        )
    flattens = (DistributedType.FSDP, DistributedType.DEEPSPEED, DistributedType.MEGATRON_LM)
    if weights and accelerator.distributed_type in flattens and not accelerator.is_fsdp2:
        raise ValueError(
            f"{accelerator.distributed_type.value} keeps weights in flat buffers, which cannot be "
            "float8; use FSDP2 or DDP, or drop weights"
        )
