"""AdamW with both moments in block-scaled float8."""

from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.optim.optimizer import ParamsT

from float8_scalar import compat, kernels
from float8_scalar.formats import check_high_precision
from float8_scalar.optim import edits, residual
from float8_scalar.optim import state as states
from float8_scalar.optim.in_backward import InBackward
from float8_scalar.optim.update import update
from float8_scalar.tensor import Float8Tensor
from float8_scalar.tensor.dtensors import is_dtensor, local

STATE_VERSION = 3  # version 2 has no residuals, and 1 no folded blocks either
Loss = TypeVar("Loss")


class AdamW(torch.optim.Optimizer):
    """`torch.optim.AdamW` with float8 moments, a quarter the size of float32 ones.

    Per parameter it keeps `step`, `exp_avg`, and `exp_avg_rms`, the root of `exp_avg_sq`.
    Between steps these may be edited, or replaced by any tensors, `exp_avg_sq` among them.
    Parameters in bfloat16 or float16 are rounded stochastically, so that small steps add up.
    For a float8 parameter it also keeps `residual`, a byte with what each weight's rounding lost.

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
        in_backward: Step each parameter as soon as backward has its gradient, and free that. Call
            `step` after each backward pass, as usual. Clipping, accumulation and scalers raise.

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

    _in_backward: InBackward | None = None  # a copy of the optimizer has no hooks

    def __init__(
        self,
        params: ParamsT,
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
        in_backward: bool = False,
    ) -> None:
        self._in_backward = InBackward(self._step_one) if in_backward else None
        self._used: dict[int, list[object]] = {}  # by group, the settings of this backward pass
        _refuse_amsgrad(amsgrad)
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, defaults | {"maximize": maximize, "state_version": STATE_VERSION})

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        _check_settings(self.defaults | param_group)
        super().add_param_group(param_group)
        self._watch()

    def _watch(self) -> None:
        """Parameters may have been unfrozen or replaced. Till now, `step` took their gradients."""
        if self._in_backward is not None:
            self._groups = {
                p: i for i, each in enumerate(self.param_groups) for p in each["params"]
            }
            self._in_backward.watch(self._groups)

    def _init_group(self, group: dict[str, Any], params: list[Tensor], grads: list[Tensor]) -> None:
        """Dynamo runs a method of this name eagerly, so the state exists before the first graph."""
        for param in group["params"]:
            if param.grad is None:
                continue
            if param.grad.is_sparse:
                raise TypeError("a gradient is sparse; use torch.optim.SparseAdam for it")
            if not self.state[param] or residual.is_float8(param):
                _check_parameter(param)
            states.prepare(param, self.state[param], group["eps"])
            if residual.is_float8(param):
                residual.prepare(param, self.state[param])
            else:
                self.state[param].pop(residual.KEY, None)
            params.append(param)
            grads.append(param.grad)

    def step(self, closure: Callable[[], Loss] | None = None) -> Loss | None:  # type: ignore[override]
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        if self._in_backward is not None:
            self._end_step()
        with torch.no_grad():
            self._step_groups(self.param_groups)
        return loss

    @compat.outside_graphs
    def _end_step(self) -> None:
        """in_backward=True steps in hooks, which leave nothing to compile."""
        assert self._in_backward is not None
        used, self._used = self._used, {}
        self._in_backward.end_step(is_discarded=False)
        if any(_numbers(self.param_groups[i]) != numbers for i, numbers in used.items()):
            raise RuntimeError(
                "a setting changed between backward and step(), but in_backward=True has stepped "
                "with the old one; set the learning rate before the backward pass"
            )
        if any(p.grad is not None for group in self.param_groups for p in group["params"]):
            self._watch()

    def _step_one(self, param: Tensor) -> None:
        group = self.param_groups[index := self._groups[param]]
        self._used.setdefault(index, _numbers(group))
        self._step_groups([group | {"params": [param]}])

    def _step_groups(self, groups: list[dict[str, Any]]) -> None:
        work: list[tuple[dict[str, Any], list[Tensor], list[Tensor]]]
        work = [(group, [], []) for group in groups]
        for group, params, grads in work:
            self._init_group(group, params, grads)
        apply = torch.ops.float8_scalar.adamw_ if torch.compiler.is_compiling() else update
        for group, params, _ in work:
            for device in dict.fromkeys(param.device for param in params):
                here = [param for param in params if param.device == device]
                means, rms, steps = ([self.state[p][key] for p in here] for key in states.KEYS)
                lost = [self.state[p][residual.KEY] for p in here if residual.KEY in self.state[p]]
                grads = [param.grad for param in here if param.grad is not None]
                settings = _settings(group, device)
                apply(here, grads, means, rms, steps, lost, settings, kernels.compile_key())

    def zero_grad(self, set_to_none: bool = True) -> None:
        """With `in_backward`, a gradient cannot be taken back, so `step` must come first."""
        if self._in_backward is not None:
            self._used = {}
            self._in_backward.end_step(is_discarded=True)
        super().zero_grad(set_to_none or self._in_backward is not None)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load its own state, or that of `torch.optim.AdamW`. A failure changes nothing."""
        groups = [self.defaults | group for group in state_dict["param_groups"]]
        for group in groups:
            _check_settings(group)
            group["state_version"] = STATE_VERSION
        before = self.state, self.param_groups
        super().load_state_dict(state_dict | {"param_groups": groups})
        try:
            for group in self.param_groups:
                for param in group["params"]:
                    if state := self.state.get(param):
                        self.state[param] = states.adopted(param, state, group["eps"])
                        if residual.KEY in state and residual.is_float8(param):
                            self.state[param][residual.KEY] = state[residual.KEY].to(
                                torch.int8, copy=True
                            )
        except Exception:
            self.state, self.param_groups = before
            raise
        for param, state in self.state.items():
            edits.last_scales.pop(param, None)  # the loaded moments owe nothing to those
            if residual.KEY in state:
                residual.forget(param)


def _numbers(group: Mapping[str, compat.OpArgument]) -> list[object]:
    """Reading a tensor among them would wait for its device."""
    values = group["lr"], *group["betas"], group["eps"], group["weight_decay"]
    return [None if isinstance(value, Tensor) else value for value in values]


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
    if group["state_version"] not in range(1, STATE_VERSION + 1):
        raise ValueError(
            f"the optimizer state has version {group['state_version']!r}, and this release reads "
            f"versions 1 to {STATE_VERSION}; upgrade float8-scalar"
        )
    _refuse_amsgrad(group.get("amsgrad", False))
    for name in ("lr", "eps", "weight_decay"):
        if not group[name] >= 0:
            raise ValueError(f"{name} is {group[name]!r}; accepted is a number from 0 up")
    if len(group["betas"]) != 2 or not all(0 <= beta < 1 for beta in group["betas"]):
        raise ValueError(f"betas is {group['betas']!r}; accepted are two numbers in [0, 1)")


def _check_parameter(param: Tensor) -> None:
    check_high_precision(param.dtype, "the dtype of a parameter")
    if not isinstance(x := local(param), Float8Tensor):
        return
    is_part = x._scale_is_copy or (x._is_subview and not is_dtensor(param))
    if x.qdata.dtype != torch.float8_e4m3fn or x.dtype == torch.float64 or is_part or not x.ndim:
        raise TypeError(
            "a float8 parameter must be e4m3, with at least one dimension, no view of another, and "
            'not float64; make it with f8.convert(weights="float8"), or freeze it'
        )
