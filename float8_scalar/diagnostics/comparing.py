"""`compare`: how far a model's outputs are from a reference's, and which layers that comes from."""

import inspect
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor
from torch.nn import Module, MultiheadAttention

from float8_scalar import compat
from float8_scalar.compat import OpArgument
from float8_scalar.diagnostics.comparison import Comparison
from float8_scalar.nn.classes import Float8Module
from float8_scalar.nn.walk.layers import check_model
from float8_scalar.ptq.calibration import evaluating

Arguments = tuple[tuple[OpArgument, ...], dict[str, OpArgument]]
_CHUNK = 2**22  # logits in float32 at a time


def compare(
    reference: Module, model: Module, run: Callable[[Module], object], *, layers: bool = True
) -> Comparison:
    """Measure how far `model` is from `reference`, in evaluation mode.

    Each call that `run` makes of the reference is repeated on the model, and only one call's
    outputs are held at a time. Padding that an `attention_mask` marks is left out.

    Args:
        reference: The original model.
        model: The quantized or converted one. It may have another dtype or device.
        run: A function that calls the model that it is given on typical inputs, like `calibrate`.
        layers: Also estimate each float8 layer's share, which takes a backward pass for each call.

    Returns:
        A report, which prints as a table. `kl` is the mean KL divergence in nats, and `top1` the
        share of tokens with the same likeliest successor. Both are None for outputs that have no
        `logits`. `error` is the outputs' relative error. `layers` maps names to shares, worst
        first. `filter(budget)` gives a filter for `quantize_`, and `plot(path)` draws the shares.

    Raises:
        ValueError: `run` never calls the model, or passes it a cache; or the outputs do not match.

    Example:
        >>> import copy
        >>> reference, x = nn.Sequential(nn.Linear(64, 64)), torch.randn(32, 64)
        >>> report = f8.compare(reference, f8.quantize_(copy.deepcopy(reference)), lambda m: m(x))
        >>> 0.01 < report.error < 0.05, report.layers
        (True, {'0': 1.0})
    """
    check_model(reference), check_model(model)  # type: ignore[func-returns-value]
    if reference is model:
        raise ValueError(
            "reference and model are one object, since quantize_ works in place; quantize a "
            "copy.deepcopy of the reference"
        )
    if not callable(run):
        raise TypeError(f"run is a {type(run).__name__}; accepted is a function of the model")
    tally = _Tally(reference, model, layers)
    with (
        evaluating(reference),
        evaluating(model),
        reference.register_forward_pre_hook(tally.before, with_kwargs=True),
        reference.register_forward_hook(tally.after),
    ):
        if isinstance(result := run(reference), Iterator):
            for _ in result:
                pass
    return tally.report()


def _outputs(output: OpArgument) -> tuple[list[Tensor], bool]:
    """The tensors to compare, and whether they are logits."""
    logits = (
        output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)
    )
    if isinstance(logits, Tensor):
        return [logits], logits.ndim <= 3 and logits.shape[-1] > 1  # not a map, or a regression's
    leaves = compat.tree_leaves(dict(output) if isinstance(output, Mapping) else output)
    return [x for x in leaves if isinstance(x, Tensor) and x.is_floating_point()], False


def _called(module: Module, arguments: Arguments) -> OpArgument:
    """On copies, with the module's device and dtype, so that it may write to them."""
    like = next((p for p in module.parameters() if p.is_floating_point() and not p.is_meta), None)

    def moved(x: Tensor) -> Tensor:
        dtype = like.dtype if like is not None and x.is_floating_point() else x.dtype
        return x.detach().to(x.device if like is None else like.device, dtype, copy=True)

    args, kwargs = compat.tree_map_only(Tensor, moved, arguments)
    return module(*args, **kwargs)


class _Tally:
    def __init__(self, reference: Module, model: Module, layers: bool) -> None:
        self.reference, self.model, self.is_busy = reference, model, False
        own = dict(reference.named_modules())
        found = ((n, m) for n, m in model.named_modules() if isinstance(m, Float8Module))
        self.pairs = {name: (own[name], m) for name, m in found if layers and name in own}
        for name in [
            n for n, (layer, _) in self.pairs.items() if isinstance(layer, MultiheadAttention)
        ]:
            self.pairs.pop(f"{name}.out_proj".lstrip("."), None)  # it counts as part of that
        self.sums: Counter[str] = Counter()
        self.costs = dict.fromkeys(self.pairs, 0.0)
        self.noise = torch.Generator().manual_seed(0)

    def before(self, _: Module, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if self.is_busy:
            return
        if any(hasattr(each, "get_seq_length") for each in kwargs.values()):
            raise ValueError(
                "run passed a cache, as generate does, which two models cannot share; call the "
                "model on whole sequences"
            )
        self.arguments = compat.tree_map_only(Tensor, Tensor.clone, (args, kwargs))

    def after(self, _: Module, args: object, output: object) -> None:
        if self.is_busy:
            return
        self.is_busy = True
        try:
            with torch.inference_mode(False), torch.no_grad():
                self._add(output)
                if self.pairs:
                    self._attribute()
        finally:
            self.is_busy = False

    def _rows(self, x: Tensor) -> Iterator[Tensor]:
        """In pieces, and without padding."""
        names = inspect.signature(self.reference.forward).parameters
        options = dict(zip(names, self.arguments[0], strict=False)) | self.arguments[1]
        is_paired = any(name.startswith("decoder_input") for name in options) or getattr(
            getattr(self.reference, "config", None), "is_encoder_decoder", False
        )
        mask = options.get("decoder_attention_mask" if is_paired else "attention_mask")
        rows = x.reshape(-1, x.shape[-1] if x.ndim else 1)
        step = max(_CHUNK // max(rows.shape[1], 1), 1)
        if not isinstance(mask, Tensor) or mask.shape != x.shape[:-1]:
            return (piece.float() for piece in rows.split(step))
        pairs = zip(rows.split(step), (mask.to(x.device) != 0).reshape(-1).split(step), strict=True)
        return (piece[counts].float() for piece, counts in pairs)

    def _add(self, output: object) -> None:
        expected, are_logits = _outputs(output)
        actual, _ = _outputs(_called(self.model, self.arguments))
        shapes = [[tuple(x.shape) for x in each] for each in (expected, actual)]
        if shapes[0] != shapes[1] or not expected:
            raise ValueError(
                f"the reference gives floating-point tensors of shapes {shapes[0]}, and the model "
                f"{shapes[1]}; compare two forms of one model"
            )
        for x, y in zip(expected, actual, strict=True):
            for a, b in zip(self._rows(x), self._rows(y.to(x.device)), strict=True):
                sums = {
                    "error": (a - b).where(a != b, 0).square(),
                    "size": a.nan_to_num(neginf=0).square(),
                }
                if are_logits:
                    p, q = a.log_softmax(1), b.log_softmax(1)
                    sums["kl"] = (p.exp() * (p - q)).where(p != -torch.inf, 0)
                    sums["top1"] = a.argmax(1) == b.argmax(1)
                    self.sums["tokens"] += len(a)
                self.sums.update(
                    {name: each.sum(dtype=torch.float64).item() for name, each in sums.items()}
                )  # type: ignore[arg-type]

    @torch.enable_grad()
    def _attribute(self) -> None:
        """To second order, a layer costs the square of what its own error does to the likelihood
        of a drawn token, or to a random projection of the output. A zero factor on that error has
        the effect as its gradient."""
        factors: list[tuple[str, Tensor]] = []

        def disturb(
            name: str, _: Module, args: OpArgument, kwargs: OpArgument, y: object
        ) -> object:
            first = y[0] if isinstance(y, tuple) else y
            if not isinstance(first, Tensor):
                return y
            with torch.no_grad():
                error = (
                    _outputs(_called(self.pairs[name][1], (args, kwargs)))[0][0].to(first) - first
                )
            factors.append((name, factor := torch.zeros_like(error[..., :1]).requires_grad_()))
            return (
                (first + factor * error, *y[1:]) if isinstance(y, tuple) else first + factor * error
            )

        with ExitStack() as hooks:
            for name, (layer, _) in self.pairs.items():
                hook = layer.register_forward_hook(partial(disturb, name), with_kwargs=True)
                hooks.enter_context(hook)
            outputs, are_logits = _outputs(_called(self.reference, self.arguments))
        total = sum(self._drawn(rows, are_logits) for x in outputs for rows in self._rows(x))
        if isinstance(total, Tensor) and total.requires_grad and factors:
            effects = torch.autograd.grad(total, [x for _, x in factors], materialize_grads=True)
            for (name, _), effect in zip(factors, effects, strict=True):
                self.costs[name] += effect.float().square().sum().item()

    def _drawn(self, rows: Tensor, are_logits: bool) -> Tensor:
        """The gradient of a drawn token's likelihood has the covariance of this one's, which takes
        all tokens into account, and so varies less."""
        noise = torch.randn(rows.shape, generator=self.noise).to(rows.device)
        if are_logits:
            p = rows.detach().softmax(1)
            noise = p.sqrt() * noise
            noise = noise - p * noise.sum(1, keepdim=True)
        return (rows * noise).sum()

    def report(self) -> Comparison:
        sums, total = self.sums, sum(self.costs.values())
        if "size" not in sums:
            raise ValueError(
                "run never called the model; accepted is a function such as lambda model: "
                "model(batch)"
            )
        ranked = sorted(self.costs.items(), key=lambda item: -item[1])
        kl, top1 = (
            max(sums[name], 0) / sums["tokens"] if sums["tokens"] else None
            for name in ("kl", "top1")
        )
        error = (sums["error"] / sums["size"]) ** 0.5 if sums["size"] else float(sums["error"] > 0)
        return Comparison(kl, top1, error, {name: cost / (total or 1) for name, cost in ranked})
