"""`compile`, and the Dynamo back end behind it."""

import os
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch.fx import GraphModule

from .compat import dynamo, private
from .compat.kinds import Function
from .fake_calls import mark_hidden_draws
from .lowering.dynamo_graph import DynamoRewriter
from .lowering.graph_io import ScalarInputs, ScalarOutputs
from .lowering.routes import differs_from_eager
from .lowering.scalars import ScalarLowering, float64_device
from .lowering.subclass_inputs import join_inner_tensors
from .nodes import CPU, fake_mode_of, is_float_item, tensors_in, value_of
from .tape import entry_of, tape_of
from .tracing import hooks
from .tracing.int_tensors import lower_lookups

SWITCH = "FLOAT8_SCALAR_PASS"


class Backend(hooks.HookedBackend):
    """Turns the floats of a Dynamo graph into tensors, then calls an inner back end."""

    __name__ = "float8_scalar"

    def __init__(self, inner: str | Function = "inductor") -> None:
        self.inner = inner
        self._used: list[Any] = []

    def __eq__(self, other: object) -> bool:
        # Dynamo reuses a graph only for an equal back end.
        return type(other) is type(self) and self.inner == other.inner

    def __hash__(self) -> int:
        return hash(type(self))

    def enabled(self) -> bool:
        return os.environ.get(SWITCH) != "0" and private.usable()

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
        example_inputs: Sequence[object],
        mode: str | None = None,
        options: dict[str, object] | None = None,
    ) -> Function:
        inner = dynamo.inner_backend(self.inner, mode, options)
        if hasattr(inner, "reset") and inner not in self._used:
            self._used.append(inner)
        if not self.enabled():
            return inner(module, example_inputs)
        return self.rewrite_and_compile(module, example_inputs, inner)

    def rewrite_and_compile(
        self, module: GraphModule, example_inputs: Sequence[object], inner: Callable[..., Any]
    ) -> Function:
        join_inner_tensors(module)
        lower_lookups(module)
        mark_hidden_draws(module)
        nodes = [n for m in module.modules() if isinstance(m, GraphModule) for n in m.graph.nodes]
        env = dynamo.shape_env()
        wanted = (is_float_item(n) or entry_of(value_of(n)) or differs_from_eager(n) for n in nodes)
        if env is None or not any(wanted):
            with dynamo.without_stock_specialisation():
                return inner(module, example_inputs)
        devices = (t.device for node in nodes for t in tensors_in(value_of(node)))
        device = float64_device(next((d for d in devices if d != CPU), CPU))
        fake_mode, tape = fake_mode_of(module), tape_of(env)
        dynamo.copy_graph(module)
        finish = ScalarOutputs(module, tape).split()
        inputs = ScalarInputs(module, fake_mode, tape)
        lowering = ScalarLowering(fake_mode, aten=False, host=inputs)
        DynamoRewriter(module, lowering, device, tape).run()
        tape.take_over_guards()
        # An unused CPU input turns CUDA graphs off. On the CPU, a wrapper costs more than it.
        inputs.finish(drop_unused=device != CPU)
        module.recompile()
        with dynamo.without_stock_specialisation():
            run = inputs.wrap(inner(module, inputs.examples(example_inputs)))
        return run if finish is None else lambda *args: finish(args, run(*args))


def __getattr__(name: str) -> Backend:
    # `torch.compile(backend="float8_scalar")` asks for `backend` before it traces anything.
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return Backend().prepare()


def compile(
    fn_or_module: object = None, backend: str | Function = "inductor", **kwargs: Any
) -> Any:
    """`torch.compile`, with no recompile when a Python float changes.

    A float argument is a tensor from the first call, and any other float from its first change.
    One that decides a shape or a branch still recompiles: `f8.passes.explain` finds those.
    With FLOAT8_SCALAR_PASS=0 in the environment, this is `torch.compile`.

    Args:
        fn_or_module: What to compile. Leave it out to get a decorator.
        backend: The back end that compiles the rewritten graph: a name or a callable.
        **kwargs: Any keyword of `torch.compile`, such as `fullgraph` or `mode`.

    Returns:
        The compiled function or module, or a decorator that makes one.

    Raises:
        RuntimeError: `torch.compile` does not know the back end, the mode or an option.

    Example:
        >>> capped = f8.compile(lambda x, top: x.clamp(max=top), backend="aot_eager")
        >>> [capped(torch.ones(()), top).item() for top in (0.5, 0.25)]  # one graph
        [0.5, 0.25]
    """
    model = kwargs.pop("model", fn_or_module)  # torch.compile's name for it
    if isinstance(backend, str) and backend == Backend.__name__:
        backend = "inductor"
    ours = Backend(backend)
    if not ours.enabled():
        return torch.compile(model, backend=backend, **kwargs)
    # An unknown back end, mode or option raises here, as in stock, and not on the first call.
    copies: Any = {k: dict(v) if isinstance(v, dict) else v for k, v in kwargs.items()}
    torch.compile(lambda: None, backend=backend, **copies)  # it removes entries from `options`
    return torch.compile(model, backend=ours.prepare(), **kwargs)
