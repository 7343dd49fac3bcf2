"""The private torch names that the pass uses, as attributes of this module.

Each is looked up on use, so the pass imports on any torch. `usable` checks them all first.
"""

import functools
import inspect
import pkgutil
import warnings
from typing import Any

import torch

# By module. `A.b` checks for `b` too.
NAMES = {
    "torch": "Tag.cudagraph_unsafe _TorchCompileInductorWrapper _TorchCompileWrapper _assert_async",
    "torch._C": "DisableTorchFunction DispatchKey _SetExcludeDispatchKeyGuard",
    "torch._C._functorch": "is_functorch_wrapped_tensor",
    "torch._decomp": "decomposition_table",
    "torch._dispatch.python": "enable_python_dispatcher",
    "torch._dynamo": "config.patch output_graph.check_pt2_compliant_op reset_code utils.run_node",
    "torch._dynamo.backends.distributed": "DDPOptimizer.compile_fn",
    "torch._dynamo.exc": "RestartAnalysis SkipFrame UserError UserErrorType.ANTI_PATTERN",
    "torch._dynamo.guards": "GuardBuilder.CONSTANT_MATCH install_guard",
    "torch._dynamo.output_graph": "TrackedFake",
    "torch._dynamo.pgo": "FrameStateSizeEntry.make_scalar auto_dynamic process_automatic_dynamic",
    "torch._dynamo.source": "AttrSource CallFunctionNoArgsSource ConstantSource "
    "TensorPropertySource is_constant_source",
    "torch._dynamo.symbolic_convert": "InstructionTranslator.current_tx "
    "InstructionTranslator.dispatch_table InliningInstructionTranslator.dispatch_table "
    "InstructionTranslator.run SpeculationLog.clear TensorifyState.force_specializations",
    "torch._dynamo.variables": "ConstantVariable TensorVariable",
    "torch._dynamo.variables.builder": "VariableBuilder.wrap_symfloat",
    "torch._guards": "TracingContext.extract_stack TracingContext.try_get",
    "torch._library.simple_registry": "singleton",
    "torch._ops": "HigherOrderOperator OpOverload OpOverloadPacket",
    "torch._prims.context": "torch_to_refs_map",
    "torch._subclasses.fake_tensor": "FakeTensorMode maybe_get_fake_mode",
    "torch.fx.experimental.proxy_tensor": "get_proxy_mode",
    "torch.fx.experimental.sym_node": "SymNode wrap_node",
    "torch.fx.experimental.symbolic_shapes": "DimDynamic GuardOnDataDependentSymNode "
    "guard_scalar has_free_unbacked_symbols",
    "torch.utils._python_dispatch": "TorchDispatchMode _disable_current_modes "
    "is_traceable_wrapper_subclass",
    "torch.utils._sympy.printers": "PythonPrinter",
}

# Parameters of the Dynamo functions that `hooks` wraps.
SIGNATURES = {
    "torch._dynamo:utils.run_node": "tracer node args kwargs nnmodule",
    "torch._dynamo:output_graph.check_pt2_compliant_op": "output_graph kind target args kwargs",
    "torch._dynamo.symbolic_convert:InstructionTranslator.run": "self",
    "torch._dynamo.variables.builder:VariableBuilder.wrap_symfloat": "self value",
}

# Attributes that the pass reads from instances of these classes.
ATTRIBUTES = {
    "torch._dynamo.output_graph:OutputGraph": "compiler_fn root_tracer root_tx shape_env "
    "should_exit tracers tracked_fakes",
    "torch._dynamo.symbolic_convert:InstructionTranslator": "f_code output speculation_log stack",
    "torch._dynamo.variables.builder:VariableBuilder": "name source tx",
    "torch._dynamo.variables.builder:GraphArg": "pass_arg_as_tensor",
    "torch._dynamo.variables.base:VariableTracker": "is_python_constant",
    "torch._dynamo.backends.distributed:DDPOptimizer": "backend_compile_fn",
    "torch._subclasses.fake_tensor:FakeTensor": "constant fake_mode item_memo",
    "torch._subclasses.fake_tensor:FakeTensorMode": "fake_tensor_converter shape_env",
    "torch._subclasses.fake_tensor:FakeTensorConverter": "invalidate_constant_aliases",
    "torch.fx.experimental.sym_node:SymNode": "_expr _hint evaluate expr hint pytype shape_env",
    "torch.fx.experimental.symbolic_shapes:ShapeEnv": "backed_var_to_val guards "
    "create_unspecified_symbol ignore_fresh_unbacked_symbols var_to_sources",
    "torch._library.fake_impl:FakeImplHolder": "kernel",
    "torch:UntypedStorage": "_cdata",
    "torch._ops:OpOverload": "_schema",
    "torch._ops:OpOverloadPacket": "_qualified_op_name",
    "torch._dynamo:config": "assume_static_by_default automatic_dynamic_shapes specialize_float",
}


def __getattr__(name: str) -> Any:
    for module, names in NAMES.items():
        if name in (each.partition(".")[0] for each in names.split()):
            return globals().setdefault(name, pkgutil.resolve_name(f"{module}:{name}"))
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def missing() -> list[str]:
    """Return the private names that this torch lacks, or defines differently."""
    paths = (f"{module}:{name}" for module, names in NAMES.items() for name in names.split())
    gone = [path for path in paths if _find(path) is None]
    for path, parameters in SIGNATURES.items():
        if (found := _find(path)) and " ".join(inspect.signature(found).parameters) != parameters:
            gone.append(path)
    for path, names in ATTRIBUTES.items():
        gone += [f"{path}.{name}" for name in names.split() if not _defines(_find(path), name)]
    return gone


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _defines(owner: object, name: str) -> bool:
    """Whether a class has an attribute, declares it, or uses it as it sets up an instance."""
    for base in getattr(owner, "__mro__", ()):
        methods = (vars(base).get(method) for method in ("__init__", "_init"))
        codes = (getattr(method, "__code__", None) for method in methods)
        declared = name in vars(base) or name in inspect.get_annotations(base)
        if declared or any(c and name in c.co_names for c in codes):
            return True
    return hasattr(owner, name)


@functools.cache
def usable() -> bool:
    """Whether the pass can run on this torch. Warns, once, if it cannot."""
    gone = missing()
    if gone:
        warnings.warn(
            f"float8_scalar: torch {torch.__version__} has moved {', '.join(gone)}. The scalar "
            "pass is off and stock torch.compile takes over, so a changing float may recompile. "
            "Upgrade float8-scalar, or use torch 2.11 to 2.16.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not gone
