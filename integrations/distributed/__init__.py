"""Float8 on `torch.distributed`. FSDP2, tensor parallelism and DDP work without this module; it
adds the ways to send fewer bytes."""

import warnings
from collections import defaultdict
from typing import Any

import torch
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor.parallel import ColwiseParallel
from torch.nn import Module

from float8_scalar import compat
from float8_scalar.integrations.distributed.gather import Gatherer, is_transposed, weight_cast
from float8_scalar.integrations.distributed.scatter import Float8ReduceScatter
from float8_scalar.integrations.distributed.weight import MasterWeight, unwrapped
from float8_scalar.nn.linear import Float8Layer
from float8_scalar.nn.trained_weights import Converted
from float8_scalar.nn.walk.layers import Filter
from float8_scalar.nn.walk.stacks import stacks_of
from float8_scalar.optim.residual import is_float8
from float8_scalar.tensor.dtensors import local, map_local

__all__ = ["Float8ColwiseParallel", "enable_float8_all_gather", "enable_float8_reduce_scatter"]


def enable_float8_all_gather(model: Module, filter: Filter | None = None) -> Module:
    """Make FSDP2 send the weights of float8 layers and experts as bytes and scales.

    Call it after `convert` and any tensor parallelism, and before `fully_shard`. A weight that is
    tied to a module which needs it unrounded is sent in high precision, with a warning. One
    that is stored in float8 is sent as it is, with this call or without.

    Args:
        model: A converted model.
        filter: A function `(module, name) -> bool` that chooses among its float8 layers.

    Returns:
        The model.

    Raises:
        ValueError: The model is already sharded or has no float8 layer, or a layer's recipe needs
            the unrounded weight.

    Example:
        >>> import torch.distributed as dist
        >>> from torch.distributed.fsdp import fully_shard
        >>> from float8_scalar.integrations.distributed import enable_float8_all_gather
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> model = enable_float8_all_gather(f8.convert(nn.Sequential(nn.Linear(16, 16))))
        >>> fully_shard(model)(torch.randn(4, 16)).sum().backward()
        >>> dist.destroy_process_group()
    """
    if any(isinstance(module, FSDPModule) for module in model.modules()):
        raise ValueError("the model is already sharded; enable this before calling fully_shard")
    layers = {name: m for name, m in model.named_modules() if isinstance(m, Converted)}
    if not layers:
        raise ValueError("the model has no float8 layer; call f8.convert first")
    chosen = {name: m for name, m in layers.items() if filter is None or filter(m, name)}
    chosen = {name: m for name, m in chosen.items() if _weights(m)}
    for name, layer in chosen.items():
        weight_cast(layer, name)
    chosen = _without_mixed_ties(model, chosen)

    gatherer = Gatherer({name: m for name, m in chosen.items() if isinstance(m, Float8Layer)})
    model.register_forward_hook(gatherer.end_pass, always_call=True)
    for layer in chosen.values():
        if layer._gatherer is None:
            layer.register_state_dict_post_hook(_plain_state)
            layer.register_load_state_dict_pre_hook(_wrapped_state)
        layer._gatherer = gatherer
        for weight in (getattr(layer, name) for name in _weights(layer)):
            if not isinstance(local(weight), MasterWeight):
                # Swapping keeps the parameter's identity, and with it ties and optimizers.
                wrapped = map_local(weight, MasterWeight)
                compat.swap(weight, torch.nn.Parameter(wrapped, weight.requires_grad))
    return model


def enable_float8_reduce_scatter(model: Module) -> Module:
    """Make FSDP2 send gradients in float8, with a scale for every 128, and sum them in float32.

    Call it after `fully_shard`. It applies to all parameters, in float8 layers or not.

    Args:
        model: A sharded model.

    Returns:
        The model.

    Raises:
        ValueError: No module of the model is sharded.

    Example:
        >>> import torch.distributed as dist
        >>> from torch.distributed.fsdp import fully_shard
        >>> from float8_scalar.integrations.distributed import enable_float8_reduce_scatter
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> model = enable_float8_reduce_scatter(fully_shard(nn.Sequential(nn.Linear(16, 16))))
        >>> model(torch.randn(4, 16)).sum().backward()
        >>> dist.destroy_process_group()
    """
    sharded = [module for module in model.modules() if isinstance(module, FSDPModule)]
    if not sharded:
        raise ValueError("the model is not sharded; enable this after calling fully_shard")
    for module in sharded:
        module.set_custom_reduce_scatter(Float8ReduceScatter())  # type: ignore[arg-type]
        module.set_force_sum_reduction_for_comms(True)
    return model


def _weights(layer: Module) -> list[str]:
    """Those to cast. DBRX's stacks are flat, so their shards may cut an expert."""
    if isinstance(layer, Float8Layer):
        return [] if is_float8(layer.weight) else ["weight"]
    stacks = ((each.weight, getattr(layer, each.weight)) for each in stacks_of(layer, "experts"))
    return [name for name, stack in stacks if stack.ndim == 3 and not is_float8(stack)]


def _without_mixed_ties(model: Module, chosen: dict[str, Any]) -> dict[str, Any]:
    """A weight that another module needs unrounded, such as an embedding, is sent unrounded."""
    casts = {layer: weight_cast(layer, name) for name, layer in chosen.items()}
    ways = {id(m): (c.dtype, c.block, c.scaling, is_transposed(m)) for m, c in casts.items()}
    needs = defaultdict(set)
    for module in model.modules():
        for param in module.parameters(recurse=False):
            needs[id(param)].add(ways.get(id(module)))
    weights = ((name, getattr(m, each)) for name, m in chosen.items() for each in _weights(m))
    mixed = [name for name, weight in weights if len(needs[id(weight)]) > 1]
    if mixed:
        warnings.warn(
            f"gathered in high precision, as a tied module needs that: {', '.join(mixed)}",
            stacklevel=3,
        )
    return {name: layer for name, layer in chosen.items() if name not in mixed}


def _plain_state(layer: Module, state: dict[str, Any], prefix: str, metadata: Any) -> None:
    for key in (prefix + name for name in _weights(layer)):
        if not isinstance(state[key], torch.nn.Parameter):  # else keep_vars asked for the parameter
            state[key] = map_local(state[key], unwrapped)


def _wrapped_state(
    layer: Module, state: dict[str, Any], prefix: str, metadata: Any, *_: Any
) -> None:
    """With `assign=True` the loaded tensor becomes the weight, so it needs the wrapper too."""
    for key in (prefix + name for name in _weights(layer)):
        if metadata.get("assign_to_params_buffers") and key in state:
            state[key] = map_local(state[key], lambda x: MasterWeight(unwrapped(x)))


class Float8ColwiseParallel(ColwiseParallel):
    """`ColwiseParallel` for sequence parallelism, in which the layer gathers its own input.

    It gathers float8 wherever that changes no result.

    Args:
        input_layouts: How the input is sharded: `Shard(1)` for (batch, sequence, features).
        output_layouts: As in `ColwiseParallel`.
        use_local_output: As in `ColwiseParallel`.

    Raises:
        TypeError: From `parallelize_module`, if the layer is not a converted `nn.Linear`.

    Example:
        >>> import torch.distributed as dist
        >>> from torch.distributed.tensor import Shard, init_device_mesh
        >>> from torch.distributed.tensor.parallel import parallelize_module
        >>> from float8_scalar.integrations.distributed import Float8ColwiseParallel
        >>> dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        >>> style = Float8ColwiseParallel(input_layouts=Shard(1))
        >>> layer = parallelize_module(f8.nn.Linear(16, 32), init_device_mesh("cpu", (1,)), style)
        >>> layer(torch.randn(2, 4, 16)).shape
        torch.Size([2, 4, 32])
        >>> dist.destroy_process_group()
    """

    def _apply(self, module: Module, device_mesh: Any) -> Module:
        if not isinstance(module, Float8Layer) or module.transposed:
            raise TypeError(
                f"Float8ColwiseParallel got a {type(module).__name__}; accepted is an nn.Linear "
                "after f8.convert. Use ColwiseParallel for other layers"
            )
        self.desired_input_layouts = self.input_layouts  # type: ignore[assignment]
        return super()._apply(module, device_mesh)
