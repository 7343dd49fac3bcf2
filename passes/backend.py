"""`compile`, and the Dynamo back end behind it."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.fx import GraphModule

from . import compat, hooks
from .aliases import join_inner_tensors
from .boundary import Inputs, Outputs
from .ledger import ledger_of, line_of
from .nodes import CPU, is_float_item, tensors_in, value_of
from .rewrite import fake_mode_of
from .routes import Router, compilers_differ
from .scalars import Scalars, home_of

SWITCH = "FLOAT8_SCALAR_PASS"


class Backend(hooks.Traced):
    """Turns the floats of a Dynamo graph into tensors, then calls an inner back end."""

    __name__ = "float8_scalar"

    def __init__(self, inner: str | Callable[..., Any] = "inductor") -> None:
        self.inner = inner
        self._used: list[Any] = []

    def __eq__(self, other: object) -> bool:
        # Dynamo reuses a graph only for an equal back end.
        return type(other) is type(self) and self.inner == other.inner

    def __hash__(self) -> int:
        return hash(type(self))

    def enabled(self) -> bool:
        return os.environ.get(SWITCH) != "0" and compat.usable()

    def prepare(self) -> Self:
        if self.enabled():
            hooks.install()
        return self

    def reset(self) -> None:
        """Called by `torch.compiler.reset()`. Inductor frees its CUDA graphs here."""
        while self._used:
            self._used.pop().reset()

    def __call__(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        mode: str | None = None,
        options: dict[str, Any] | None = None,
    ) -> Callable[..., Any]:
        inner = compat.inner_backend(self.inner, mode, options)
        if hasattr(inner, "reset") and inner not in self._used:
            self._used.append(inner)
        if not self.enabled():
            return inner(module, example_inputs)
        return self.rewrite_and_compile(module, example_inputs, inner)

    def rewrite_and_compile(
        self,
        module: GraphModule,
        example_inputs: Sequence[Any],
        inner: Callable[..., Any],
    ) -> Callable[..., Any]:
        join_inner_tensors(module)
        nodes = [n for m in module.modules() if isinstance(m, GraphModule) for n in m.graph.nodes]
        env = compat.shape_env()
        wanted = (is_float_item(n) or line_of(value_of(n)) or compilers_differ(n) for n in nodes)
        if env is None or not any(wanted):
            with compat.stock_pass_satisfied():
                return inner(module, example_inputs)
        devices = (t.device for node in nodes for t in tensors_in(value_of(node)))
        device = home_of(next((d for d in devices if d != CPU), CPU))
        fake_mode, ledger = fake_mode_of(module), ledger_of(env)
        compat.detach_graph(module)
        finish = Outputs(module, ledger).split()
        inputs = Inputs(module, fake_mode, ledger)
        Router(module, Scalars(fake_mode, aten=False, host=inputs), device, ledger).run()
        ledger.take_over_guards()
        # An unused CPU input turns CUDA graphs off. On the CPU, a wrapper costs more than it.
        inputs.finish(drop_unused=device != CPU)
        module.recompile()
        with compat.stock_pass_satisfied():
            run = inputs.wrap(inner(module, inputs.examples(example_inputs)))
        return run if finish is None else lambda *args: finish(args, run(*args))


def __getattr__(name: str) -> Backend:
    # `torch.compile(backend="float8_scalar")` asks for `backend` before it traces anything.
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return Backend().prepare()


def compile(
    fn_or_module: Any = None, backend: str | Callable[..., Any] = "inductor", **kwargs: Any
) -> Any:
    """`torch.compile`, with no recompile when a Python float changes.

    Args:
        fn_or_module: What to compile. Leave it out to get a decorator.
        backend: The back end that compiles the rewritten graph: a name or a callable.
        kwargs: Any keyword of `torch.compile`.
    """
    model = kwargs.pop("model", fn_or_module)  # torch.compile's name for it
    if isinstance(backend, str) and backend == Backend.__name__:
        backend = "inductor"
    ours = Backend(backend)
    if not ours.enabled():
        return torch.compile(model, backend=backend, **kwargs)
    # An unknown back end, mode or option raises here, as in stock, and not on the first call.
    torch.compile(lambda: None, backend=backend, **{k: _copy(v) for k, v in kwargs.items()})
    return torch.compile(model, backend=ours.prepare(), **kwargs)


def _copy(value: Any) -> Any:
    # torch.compile removes entries from `options`.
    return dict(value) if isinstance(value, dict) else value
