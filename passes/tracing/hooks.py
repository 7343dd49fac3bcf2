"""Stop Dynamo from specialising a float before the back end has seen it.

Five Dynamo functions, and its branch instructions, are wrapped when the pass is first used. Each
wrapper acts only while Dynamo traces for this back end. They only keep scalars symbolic: the back
end still guards every float that it cannot turn into a tensor.
"""

import dis
import functools
import inspect
import logging
import math
import re
import threading
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch.fx import GraphModule, Node, map_arg

from ..compat import dispatcher, dynamo, private, symbolic
from ..compat.kinds import Args, Frame, Function, Kwargs, OutputGraph
from ..fake_calls import example_scalar
from ..nodes import value_of
from ..tape import entry_of, is_bare_symbol, tape_of
from .example_values import example_value
from .int_tensors import known_value, traced_lookup

log = logging.getLogger(__name__)
_lock = threading.Lock()
# torch makes no symbol of these, so it is shown a stand-in.
_FINITE_STAND_INS = {"inf": 1.1e300, "-inf": -1.1e300, "nan": 1.2e300}


class HookedBackend:
    """Base class of the back ends that the hooks act for."""

    all_floats_dynamic = False

    def enabled(self) -> bool:
        raise NotImplementedError

    def rewrite_and_compile(
        self, module: GraphModule, example_inputs: Any, inner: Function
    ) -> object:
        raise NotImplementedError

    def specialised_all(self, code: CodeType, error: str) -> None:
        """Note that all floats of `code` were specialised, because of `error`."""
        log.info("specialised the floats of %s: %s", code.co_qualname, error)


def install() -> None:
    with _lock:
        _install()


@functools.cache
def _install() -> None:
    run_node, check_op = private.utils.run_node, private.output_graph.check_pt2_compliant_op
    trace, wrap_symfloat = private.InstructionTranslator.run, private.VariableBuilder.wrap_symfloat
    split_for_ddp = private.DDPOptimizer.compile_fn

    @functools.wraps(run_node)
    def run_node_hook(
        tracer: Any, node: Node, args: Args, kwargs: Kwargs, nnmodule: object
    ) -> object:
        if _backend(tracer) is None:
            return run_node(tracer, node, args, kwargs, nnmodule)
        int_inputs = "constants" not in _attempts(tracer.root_tx)
        if int_inputs and node.graph is tracer.root_tracer.graph:
            found = traced_lookup(node, lambda *plain: run_node(tracer, node, plain, {}, nnmodule))
            if found is not None:
                return found
        return example_value(
            node, args, kwargs, lambda a, k: run_node(tracer, node, a, k, nnmodule), int_inputs
        )

    @functools.wraps(check_op)
    def check_op_hook(
        output_graph: OutputGraph, kind: str, target: object, args: Any, kwargs: Any
    ) -> object:
        # To pick the overload of `torch.ops.x.y`, Dynamo reads each float, but needs only its type.
        if dispatcher.op_name(target) is not None and _backend(output_graph) is not None:
            args, kwargs = map_arg((args, kwargs), _example)
        return check_op(output_graph, kind, target, args, kwargs)

    @functools.wraps(trace)
    def trace_hook(self: Any) -> Any:
        backend = _backend(self.output)
        try:
            result = trace(self)
        except Exception as error:
            if backend is None or not _may_retry(self, error):
                raise
            _attempts(self)["constants"] = dynamo.first_line(error)
        else:
            # Only now is it known that the floats were to blame.
            if backend is not None and "constants" in _attempts(self):
                backend.specialised_all(self.f_code, _attempts(self)["constants"])
            if backend is not None:
                guard = tape_of(self.output.shape_env).guard_source()
                dynamo.replace_float_guards(self.output, is_bare_symbol, guard)
            return result
        # Dynamo can format, sort or test a constant float, but not a symbolic one. Whatever
        # stock compiles must compile here, so trace again with constants. A real error recurs.
        self.speculation_log.clear()
        raise private.RestartAnalysis(restart_reason="a symbolic float could not be traced")

    @functools.wraps(wrap_symfloat)
    def wrap_symfloat_hook(self: Any, value: float) -> object:
        backend = _backend(self.tx.output)
        if backend is None:
            return wrap_symfloat(self, value)
        frame = self.tx.output.root_tx
        is_default = "defaults__" in self.name  # of a function's parameter, so it never changes
        at_once = _is_argument(self.name, frame) or (backend.all_floats_dynamic and not is_default)
        # `dynamic=False` turns automatic_dynamic_shapes off, and asks for constants.
        at_once = at_once and private.config.automatic_dynamic_shapes
        static = private.config.assume_static_by_default and not at_once
        constant = private.config.specialize_float or "constants" in _attempts(frame)
        shown = _FINITE_STAND_INS.get(repr(value), value)
        # A float first read inside a subgraph would be out of reach for the rest of the program.
        with (
            dynamo.tracing_root_graph(self.tx.output),
            private.config.patch(assume_static_by_default=static, specialize_float=constant),
        ):
            variable = wrap_symfloat(self, shown)
        if (entry := entry_of(getattr(variable, "sym_num", None))) is not None:
            symbolic.set_hint(entry.scalar, value)
            entry.value = value
            entry.changed = backend.all_floats_dynamic or dynamo.was_seen_to_change(self, shown)
        elif variable.is_python_constant() and not math.isfinite(value):
            variable = private.ConstantVariable.create(value, source=self.source)
        elif variable.is_python_constant() and value == 0:
            dynamo.guard_sign(self.source)
        return variable

    @functools.wraps(split_for_ddp)
    def split_hook(self: object, module: GraphModule, inputs: object, **options: object) -> object:
        # DDP cuts the graph at each bucket before any back end sees it. A float cannot cross a
        # cut, but a tensor can.
        split = functools.partial(split_for_ddp, self, **options)
        if backend := _backend(self):
            return backend.rewrite_and_compile(module, inputs, split)
        return split(module, inputs)

    for translator in (private.InstructionTranslator, private.InliningInstructionTranslator):
        for name, code in dis.opmap.items():
            if re.fullmatch(r"POP_JUMP_\w*IF_(TRUE|FALSE)", name) and code < 256:
                translator.dispatch_table[code] = _branch_hook(translator.dispatch_table[code])
    private.DDPOptimizer.compile_fn = split_hook
    private.output_graph.check_pt2_compliant_op = check_op_hook
    private.utils.run_node = run_node_hook
    private.InstructionTranslator.run = trace_hook
    private.VariableBuilder.wrap_symfloat = wrap_symfloat_hook


def _branch_hook(branch: Callable[[object, object], None]) -> Callable[[Any, object], None]:
    def hook(frame: Frame, instruction: object) -> None:
        if _backend(frame.output) is not None and "constants" not in _attempts(frame):
            tested = frame.stack[-1]
            if isinstance(tested, private.TensorVariable):
                node = tested.as_proxy().node
                is_root = node.graph is frame.output.root_tracer.graph
                if is_root and (value := known_value(node)) is not None:
                    frame.stack[-1] = private.ConstantVariable.create(bool(value))
        return branch(frame, instruction)

    return hook


def _example(node: Node) -> Any:
    return example_scalar(value_of(node)) if entry_of(value_of(node)) else node


def _backend(owner: object) -> HookedBackend | None:
    backend = dynamo.backend_of(owner)
    return backend if isinstance(backend, HookedBackend) and backend.enabled() else None


def _is_argument(source: str, frame: Frame) -> bool:
    """Whether Dynamo's `source` names an argument of the frame, and not something inside one."""
    named, varargs, varkw = inspect.getargs(frame.f_code)
    found = re.fullmatch(r"L\['(\w+)'\](\[[^\]]+\])?", source)
    return found is not None and found[1] in ((varargs, varkw) if found[2] else named)


def _attempts(frame: Frame) -> dict[str, str]:
    """Notes that last for one compilation: its speculation log outlives each restart."""
    return vars(frame.speculation_log).setdefault("float8_scalar", {})


def _may_retry(frame: Frame, error: Exception) -> bool:
    if isinstance(error, private.RestartAnalysis | private.SkipFrame):
        return False
    env = frame.output.shape_env
    return "constants" not in _attempts(frame) and any(
        symbolic.is_float_symbol(each) or symbolic.is_int_input(each, env)
        for each in env.backed_var_to_val
    )
