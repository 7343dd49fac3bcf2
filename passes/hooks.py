"""Stop Dynamo from specialising a float before the back end has seen it.

Four Dynamo functions are wrapped when the pass is first used. Each wrapper acts only while
Dynamo traces for this back end. They only keep floats symbolic: the back end still guards
every float that it cannot turn into a tensor.
"""

import functools
import inspect
import logging
import re
import threading
from types import CodeType
from typing import Any

from torch.fx import GraphModule, Node

from . import compat
from .symbolic import evaluate
from .zeros import guard_sign

log = logging.getLogger(__name__)
_lock = threading.Lock()


class Traced:
    """Base class of the back ends that the hooks act for."""

    every_float_changes = False

    def enabled(self) -> bool:
        raise NotImplementedError

    def rewrite_and_compile(
        self, module: GraphModule, example_inputs: Any, inner: Any, frozen: Any
    ) -> Any:
        raise NotImplementedError

    def gave_up(self, code: CodeType, error: str) -> None:
        """Note that all floats of `code` were specialised, because of `error`."""
        log.info("specialised the floats of %s: %s", code.co_qualname, error)


def install() -> None:
    with _lock:
        _install()


@functools.cache
def _install() -> None:
    run_node, trace, wrap_symfloat = compat.run_node, compat.trace, compat.wrap_symfloat
    split_for_ddp = compat.split_for_ddp

    @functools.wraps(run_node)
    def run_node_hook(tracer: Any, node: Node, args: Any, kwargs: Any, nnmodule: Any) -> Any:
        if _backend(tracer) is None:
            return run_node(tracer, node, args, kwargs, nnmodule)
        counters = "constants" not in _attempts(tracer.root_tx)
        return evaluate(
            node, args, kwargs, lambda a, k: run_node(tracer, node, a, k, nnmodule), counters
        )

    @functools.wraps(trace)
    def trace_hook(self: Any) -> Any:
        backend = _backend(self.output)
        try:
            result = trace(self)
        except Exception as error:
            if backend is None or not _may_retry(self, error):
                raise
            _attempts(self)["constants"] = _first_line(error)
        else:
            # Only now is it known that the floats were to blame.
            if backend is not None and "constants" in _attempts(self):
                backend.gave_up(self.f_code, _attempts(self)["constants"])
            return result
        # Dynamo can format, sort or test a constant float, but not a symbolic one. Whatever
        # stock compiles must compile here, so trace again with constants. A real error recurs.
        self.speculation_log.clear()
        raise compat.RestartAnalysis(restart_reason="a symbolic float could not be traced")

    @functools.wraps(wrap_symfloat)
    def wrap_symfloat_hook(self: Any, value: float) -> Any:
        backend = _backend(self.tx.output)
        if backend is None:
            return wrap_symfloat(self, value)
        frame = self.tx.output.root_tx
        is_default = "defaults__" in self.name  # of a function's parameter, so it never changes
        at_once = _is_argument(self.name, frame) or (backend.every_float_changes and not is_default)
        settings = compat.dynamo_config
        # `dynamic=False` turns automatic_dynamic_shapes off, and asks for constants.
        static = settings.assume_static_by_default and not (
            at_once and settings.automatic_dynamic_shapes
        )
        # A symbol would lose the sign of -0.0 wherever Dynamo itself asks for its value.
        constant = (
            settings.specialize_float or "constants" in _attempts(frame) or repr(value) == "-0.0"
        )
        # A float first read inside a subgraph would be out of reach for the rest of the program.
        with (
            compat.tracing_root_graph(self.tx.output),
            compat.patch_dynamo_config(assume_static_by_default=static, specialize_float=constant),
        ):
            variable = wrap_symfloat(self, value)
        if value == 0 and variable.is_python_constant():
            guard_sign(self.source)
        return variable

    @functools.wraps(split_for_ddp)
    def split_hook(self: Any, module: GraphModule, inputs: Any, **options: Any) -> Any:
        # DDP cuts the graph at each bucket before any back end sees it. A float cannot cross a
        # cut, but a tensor can.
        split = functools.partial(split_for_ddp, self, **options)
        backend = _backend(self)
        return (
            backend.rewrite_and_compile(module, inputs, split, [])
            if backend
            else split(module, inputs)
        )

    compat.DDPOptimizer.compile_fn = split_hook
    compat.dynamo_utils.run_node = run_node_hook
    compat.InstructionTranslator.run = trace_hook
    compat.VariableBuilder.wrap_symfloat = wrap_symfloat_hook


def _backend(owner: Any) -> Traced | None:
    backend = compat.backend_of(owner)
    return backend if isinstance(backend, Traced) and backend.enabled() else None


def _is_argument(source: str, frame: Any) -> bool:
    """Whether Dynamo's `source` names an argument of the frame, and not something inside one."""
    named, varargs, varkw = inspect.getargs(frame.f_code)
    found = re.fullmatch(r"L\['(\w+)'\](\[[^\]]+\])?", source)
    return found is not None and found[1] in ((varargs, varkw) if found[2] else named)


def _attempts(frame: Any) -> dict[str, str]:
    """Notes that last for one compilation: its speculation log outlives each restart."""
    return vars(frame.speculation_log).setdefault("float8_scalar", {})


def _first_line(error: Exception) -> str:
    return str(getattr(error, "inner_exception", error)).partition("\n")[0]


def _may_retry(frame: Any, error: Exception) -> bool:
    if isinstance(error, compat.RestartAnalysis | compat.SkipFrame):
        return False
    env = frame.output.shape_env
    return "constants" not in _attempts(frame) and any(
        compat.is_float_symbol(each) or compat.is_counter(each, env)
        for each in env.backed_var_to_val
    )
