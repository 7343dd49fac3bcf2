"""AdamW with both moments in block-scaled float8."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.blocks import scale_shape
from float8_scalar.formats import check_high_precision, scale_dtype
from float8_scalar.kernels.generic.adamw_reference import FORMAT, encode_moment, moment_grid
from float8_scalar.optim.update import update
from float8_scalar.tensor import Float8Tensor, new
from float8_scalar.tensor.dtensors import local, map_local

STATE_VERSION = 1
_STATE = ("exp_avg", "exp_avg_rms", "step")


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` with float8 moments, which take about a quarter of the memory.

    Per parameter it keeps `step`, `exp_avg`, and `exp_avg_rms`, the root of `exp_avg_sq`.
    Parameters in bfloat16 or float16 are rounded stochastically, so that small steps add up.

    Args:
        params: Parameters, or dicts that define groups of them.
        lr: The learning rate: a float or a one-element tensor.
        betas: The decay rates of the two moments.
        eps: Added to the denominator.
        weight_decay: The decoupled weight decay.
        amsgrad: Only False is accepted.
        maximize: Whether to climb the gradient.
        foreach: Ignored, since there is one implementation.
        capturable: Ignored likewise.
        fused: Ignored likewise.

    Raises:
        ValueError: A setting is out of range, or `amsgrad` is true.

    Example:
        >>> weight = nn.Parameter(torch.ones(256))
        >>> optimizer = f8.optim.AdamW([weight], lr=0.1, weight_decay=0)
        >>> weight.sum().backward()
        >>> optimizer.step()
        >>> round(weight.mean().item(), 3)
        0.9
    """

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        fused: bool | None = None,
    ) -> None:
        _refuse_amsgrad(amsgrad)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"maximize": maximize, "state_version": STATE_VERSION})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_settings(self.defaults | param_group)
        super().add_param_group(param_group)

    def _init_group(self, group: dict[str, Any], params: list[Tensor], grads: list[Tensor]) -> None:
        """Dynamo runs a method of this name eagerly, so the state exists before the first graph."""
        for param in group["params"]:
            if param.grad is None:
                continue
            if param.grad.is_sparse:
                raise TypeError("a gradient is sparse; use torch.optim.SparseAdam for it")
            if not self.state[param]:
                _check_parameter(param)
                self.state[param].update(
                    step=torch.zeros((), dtype=torch.int64, device=param.device),
                    exp_avg=map_local(param, _zero_moment),
                    exp_avg_rms=map_local(param, _zero_moment),
                )
            params.append(param)
            grads.append(param.grad)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        with torch.no_grad():
            work: list[Any] = [(group, [], []) for group in self.param_groups]
            for group, params, grads in work:
                self._init_group(group, params, grads)
            apply = torch.ops.float8_scalar.adamw_ if torch.compiler.is_compiling() else update
            for group, params, _ in work:
                for device in dict.fromkeys(param.device for param in params):
                    here = [param for param in params if param.device == device]
                    states = [[self.state[param][name] for param in here] for name in _STATE]
                    grads = [param.grad for param in here]
                    apply(here, grads, *states, _settings(group, device), kernels.compile_key())
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load its own state, or that of `torch.optim.AdamW`. A failure changes nothing."""
        groups = [self.defaults | group for group in state_dict["param_groups"]]
        for group in groups:
            _check_settings(group)
        before = self.state, self.param_groups
        super().load_state_dict(state_dict | {"param_groups": groups})
        try:
            for param, state in self.state.items():
                if state:
                    self.state[param] = _loaded(param, state)
        except Exception:
            self.state, self.param_groups = before
            raise


def _settings(group: dict[str, Any], device: torch.device) -> Tensor:
    values = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
    return torch.stack(
        [
            value.to(device, torch.float64).reshape(())
            if isinstance(value, Tensor)
            else torch.full((), value, dtype=torch.float64, device=device)
            for value in (*values, -1.0 if group["maximize"] else 1.0)
        ]
    )


def _refuse_amsgrad(amsgrad: bool) -> None:
    if amsgrad:
        raise ValueError("amsgrad is not supported; use torch.optim.AdamW for it")


def _check_settings(group: dict[str, Any]) -> None:
    if group["state_version"] != STATE_VERSION:
        raise ValueError(
            f"the optimizer state has version {group['state_version']!r}, and this release reads "
            f"version {STATE_VERSION}; upgrade float8-scalar"
        )
    _refuse_amsgrad(group.get("amsgrad", False))
    for name in ("lr", "eps", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"{name} is {group[name]!r}; accepted is a number from 0 up")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas is {group['betas']!r}; accepted are two numbers in [0, 1)")


def _check_parameter(param: Tensor) -> None:
    check_high_precision(param.dtype, "the dtype of a parameter")
    if isinstance(local(param), Float8Tensor):
        raise TypeError(
            "a parameter is a Float8Tensor, on which small steps would round to nothing; train "
            "high-precision weights, as f8.convert keeps them, or freeze it"
        )


def _loaded(param: Tensor, state: dict[str, Any]) -> dict[str, Tensor]:
    if "exp_avg_sq" in state:
        state = state | {"exp_avg_rms": state["exp_avg_sq"].to(scale_dtype(param.dtype)).sqrt()}
    for name in ("exp_avg", "exp_avg_rms"):
        if name not in state or "step" not in state or state[name].shape != param.shape:
            found = {key: tuple(getattr(value, "shape", ())) for key, value in state.items()}
            raise ValueError(
                f"the state of a parameter of shape {tuple(param.shape)} is {found}; accepted is "
                "the state of f8.optim.AdamW or torch.optim.AdamW for the same model"
            )
    return {
        "step": torch.as_tensor(state["step"]).to(param.device, torch.int64, copy=True),
        "exp_avg": map_local(state["exp_avg"], lambda x: _as_moment(x, positive=False)),
        "exp_avg_rms": map_local(state["exp_avg_rms"], lambda x: _as_moment(x, positive=True)),
    }


def _zero_moment(param: Tensor) -> Float8Tensor:
    grid, dtype = moment_grid(param.shape), scale_dtype(param.dtype)
    scale = param.new_ones(scale_shape(param.shape, grid), dtype=dtype)
    return new(kernels.Scaled(param.new_zeros(param.shape, dtype=FORMAT), scale, grid), dtype)


def _as_moment(x: Tensor, positive: bool) -> Tensor:
    grid, wide = moment_grid(x.shape), scale_dtype(x.dtype)
    x = x.to(wide, copy=True)
    if isinstance(x, Float8Tensor):
        if x._grid == grid and x.qdata.dtype == FORMAT and x.is_contiguous():
            return x
        x = x.dequantize()
    return new(encode_moment(x.contiguous(), grid, 0.5, positive), wide)
