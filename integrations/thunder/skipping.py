"""Refusals where thunderfx would run a linear without the executor, in high precision."""

from collections.abc import Callable, Iterable, Iterator, Mapping

import torch
from thunder.dynamo import compiler
from thunder.dynamo.utils import CompilerType
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.exc import FailOnRecompileLimitHit
from torch.fx import GraphModule, Node
from torch.overrides import TorchFunctionMode

from float8_scalar.compat import PLAIN_TYPES, OpArgument
from float8_scalar.diagnostics.watching import is_watching
from float8_scalar.formats import HIGH_PRECISION
from float8_scalar.integrations.thunder.claiming import Float8Executor

_CONVERT = "call f8.convert(model, recipe), and pass no float8 executor"


def install() -> None:
    _refuse_linears_in_inductor()
    _refuse_eager_calls()


def _has_executor(options: Mapping[str, Iterable[object]]) -> bool:
    return any(isinstance(each, Float8Executor) for each in options.get("executors") or ())


def _linears(part: GraphModule) -> Iterator[Node]:
    for module in part.modules():
        for node in module.graph.nodes if isinstance(module, GraphModule) else ():
            if node.target is torch.nn.functional.linear:
                dtype = getattr(node.meta.get("example_value"), "dtype", None)
                if dtype is None or dtype in HIGH_PRECISION:
                    yield node


def _refuse_linears_in_inductor() -> None:
    stock = compiler.ThunderCompiler.__call__

    def split(backend: compiler.ThunderCompiler, *args: object, **kwargs: object) -> object:
        result = stock(backend, *args, **kwargs)
        if _has_executor(backend.thunder_options):
            for part, made in backend.subgraph_infos[-1].submodule_to_compiled_functions.items():
                if made.compiler != CompilerType.THUNDER and any(_linears(part)):
                    raise NotImplementedError(
                        "thunderfx leaves a linear to Inductor, where the float8 executor has no "
                        "effect, as it does in a checkpointed function with an op that thunder "
                        f"lacks; {_CONVERT}"
                    )
        return result

    compiler.ThunderCompiler.__call__ = split


class _NoEagerLinear(TorchFunctionMode):
    """Dynamo runs a function eagerly where it gives up on it, as at a graph break in a loop."""

    def __torch_function__(
        self,
        func: Callable[..., object],
        types: object,
        args: tuple[object, ...] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func is torch.nn.functional.linear and not torch.compiler.is_compiling():
            _refuse_plain_operands(*args, *kwargs.values())
        return func(*args, **kwargs)


def _refuse_plain_operands(*operands: OpArgument) -> None:
    tensors = (each for each in operands if each is not None)
    if all(type(x) in PLAIN_TYPES and x.dtype in HIGH_PRECISION for x in tensors):
        raise RuntimeError(
            "Dynamo skipped a function with a linear, as it does after a graph break in a loop, so "
            f"the float8 executor has no effect on it; remove the break, or {_CONVERT}"
        )


def _refuse_eager_calls() -> None:
    skip_code(_NoEagerLinear.__torch_function__.__code__)
    skip_code(_refuse_plain_operands.__code__)
    stock = compiler.ThunderFXCompiledObject.__call__

    def call(
        compiled: compiler.ThunderFXCompiledObject, /, *args: object, **kwargs: object
    ) -> object:
        if not _has_executor(compiled._backend.thunder_options):
            return stock(compiled, *args, **kwargs)
        if is_watching():
            raise RuntimeError(
                "inside f8.watch thunderfx runs eagerly, where the float8 executor has no effect; "
                f"{_CONVERT}"
            )
        try:
            strict = {"fail_on_recompile_limit_hit": True, "suppress_errors": False}
            with torch._dynamo.config.patch(strict), _NoEagerLinear():
                return stock(compiled, *args, **kwargs)
        except FailOnRecompileLimitHit as error:
            raise RuntimeError(
                "past Dynamo's recompile limit thunderfx runs eagerly, where the float8 executor "
                "has no effect; pass a changing float as a 0-dim tensor, raise "
                f"torch._dynamo.config.recompile_limit, or {_CONVERT}"
            ) from error

    compiler.ThunderFXCompiledObject.__call__ = call
