"""What the pass needs of torch's internals. `usable` checks it all before a graph is touched."""

import functools
import inspect
import pkgutil
import warnings
from typing import Any

import torch

NAMES = {
    "InductorWrapper": "torch:_TorchCompileInductorWrapper",
    "BackendWrapper": "torch:_TorchCompileWrapper",
    "OpOverload": "torch._ops:OpOverload",
    "OpOverloadPacket": "torch._ops:OpOverloadPacket",
    "FakeTensorMode": "torch._subclasses.fake_tensor:FakeTensorMode",
    "fake_mode_of": "torch._subclasses.fake_tensor:maybe_get_fake_mode",
    "TorchDispatchMode": "torch.utils._python_dispatch:TorchDispatchMode",
    "is_wrapper_subclass": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "without_modes": "torch.utils._python_dispatch:_disable_current_modes",
    "without_functions": "torch._C:DisableTorchFunction",
    "tracing_context": "torch._guards:TracingContext.try_get",
    "SymNode": "torch.fx.experimental.sym_node:SymNode",
    "guard_scalar": "torch.fx.experimental.symbolic_shapes:guard_scalar",
    "is_unbacked": "torch.fx.experimental.symbolic_shapes:has_free_unbacked_symbols",
    "DimDynamic": "torch.fx.experimental.symbolic_shapes:DimDynamic",
    "TrackedFake": "torch._dynamo.output_graph:TrackedFake",
    "number_of": "torch.fx.experimental.sym_node:wrap_node",
    "proxy_mode": "torch.fx.experimental.proxy_tensor:get_proxy_mode",
    "python_dispatcher": "torch._dispatch.python:enable_python_dispatcher",
    "HigherOrderOperator": "torch._ops:HigherOrderOperator",
    "references": "torch._prims.context:torch_to_refs_map",
    "decompositions": "torch._decomp:decomposition_table",
    "python_kernels": "torch._library.simple_registry:singleton",
    "is_functorch_tensor": "torch._C._functorch:is_functorch_wrapped_tensor",
    "DispatchKey": "torch._C:DispatchKey",
    "exclude_key": "torch._C:_SetExcludeDispatchKeyGuard",
    "cudagraph_unsafe": "torch:Tag.cudagraph_unsafe",
    "user_stack": "torch._guards:TracingContext.extract_stack",
    "ConstantSource": "torch._dynamo.source:ConstantSource",
    "ConstantVariable": "torch._dynamo.variables:ConstantVariable",
    "record_value": "torch._dynamo.pgo:process_automatic_dynamic",
    "scalar_entry": "torch._dynamo.pgo:FrameStateSizeEntry.make_scalar",
    "seen_to_change": "torch._dynamo.pgo:auto_dynamic",
    "PythonPrinter": "torch.utils._sympy.printers:PythonPrinter",
    "dynamo_config": "torch._dynamo:config",
    "patch_dynamo_config": "torch._dynamo:config.patch",
    "reset_code": "torch._dynamo:reset_code",
    "dynamo_utils": "torch._dynamo:utils",
    "AttrSource": "torch._dynamo.source:AttrSource",
    "CallSource": "torch._dynamo.source:CallFunctionNoArgsSource",
    "SizeSource": "torch._dynamo.source:TensorPropertySource",
    "is_constant_source": "torch._dynamo.source:is_constant_source",
    "install_guard": "torch._dynamo.guards:install_guard",
    "match_constant": "torch._dynamo.guards:GuardBuilder.CONSTANT_MATCH",
    "output_graph": "torch._dynamo:output_graph",
    "check_op": "torch._dynamo.output_graph:check_pt2_compliant_op",
    "run_node": "torch._dynamo.utils:run_node",
    "VariableBuilder": "torch._dynamo.variables.builder:VariableBuilder",
    "wrap_symfloat": "torch._dynamo.variables.builder:VariableBuilder.wrap_symfloat",
    "InstructionTranslator": "torch._dynamo.symbolic_convert:InstructionTranslator",
    "trace": "torch._dynamo.symbolic_convert:InstructionTranslator.run",
    "clear_speculation_log": "torch._dynamo.symbolic_convert:SpeculationLog.clear",
    "RestartAnalysis": "torch._dynamo.exc:RestartAnalysis",
    "DataDependent": "torch.fx.experimental.symbolic_shapes:GuardOnDataDependentSymNode",
    "UserError": "torch._dynamo.exc:UserError",
    "anti_pattern": "torch._dynamo.exc:UserErrorType.ANTI_PATTERN",
    "SkipFrame": "torch._dynamo.exc:SkipFrame",
    "DDPOptimizer": "torch._dynamo.backends.distributed:DDPOptimizer",
    "split_for_ddp": "torch._dynamo.backends.distributed:DDPOptimizer.compile_fn",
    "current_tx": "torch._dynamo.symbolic_convert:InstructionTranslator.current_tx",
    "settled_floats": "torch._dynamo.symbolic_convert:TensorifyState.force_specializations",
}

# Parameters of the Dynamo functions that `hooks` wraps.
SIGNATURES = {
    "run_node": ("tracer", "node", "args", "kwargs", "nnmodule"),
    "check_op": ("output_graph", "kind", "target", "args", "kwargs"),
    "trace": ("self",),
    "wrap_symfloat": ("self", "value"),
}


# Attributes that the pass reads from instances of these classes.
ATTRIBUTES = {
    "torch._dynamo.output_graph:OutputGraph": "compiler_fn root_tracer root_tx shape_env "
    "tracers tracked_fakes",
    "torch._dynamo.symbolic_convert:InstructionTranslator": "f_code output speculation_log",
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


def missing() -> list[str]:
    """Return the private names that this torch lacks, or defines differently."""
    gone = [path for path in NAMES.values() if _find(path) is None]
    for name, parameters in SIGNATURES.items():
        found = _find(NAMES[name])
        if found is not None and tuple(inspect.signature(found).parameters) != parameters:
            gone.append(NAMES[name])
    for path, names in ATTRIBUTES.items():
        gone += [f"{path}.{name}" for name in names.split() if not _defines(_find(path), name)]
    return gone


def _find(path: str) -> Any:
    try:
        return pkgutil.resolve_name(path)
    except (ImportError, AttributeError):
        return None


def _defines(owner: Any, name: str) -> bool:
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
            "Upgrade float8-scalar, or use torch 2.11 to 2.14.",
            RuntimeWarning,
            stacklevel=2,
        )
    return not gone
