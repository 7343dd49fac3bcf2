"""Bytes that a compiled Llama 3 8B block moves outside its products, forward and backward.

    python -m benchmarks.traffic [--profile] [VARIANT ...]

The figures come from Inductor's own schedule for an H100. That needs a CUDA build of torch, and no
GPU: the step is traced on fake CPU tensors with the library told that it has an SM 9.0, then
lowered on fake CUDA ones. A kernel of this library counts each pass that it makes over its input,
with every speculative guess right and every delayed history known.
"""

import argparse
import ast
import collections
import copy
from contextlib import ExitStack
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import compile_fx, scheduler
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode, unset_fake_temporarily
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from benchmarks import llama
from benchmarks.host import stubbed_h100
from benchmarks.timing import row, table
from float8_scalar.kernels.cuda import launching, tensor_casts

VARIANTS = [
    "bfloat16",
    *("torchao tensorwise", "tensorwise", "delayed", "speculative fused", "delayed fused"),
    *("torchao rowwise", "rowwise", "rowwise fused", "blockwise", "blockwise fused"),
]
CUDA = torch.device("cuda:0")
H100 = SimpleNamespace(
    name="H100",
    major=9,
    minor=0,
    multi_processor_count=132,
    regs_per_multiprocessor=65536,
    max_threads_per_multi_processor=2048,
    max_threads_per_block=1024,
    warp_size=32,
)


@torch.library.custom_op("traffic::attention", mutates_args=())
def attention(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Stands for fused attention, which is not counted."""


@torch.library.custom_op("traffic::attention_backward", mutates_args=())
def attention_backward(grad: torch.Tensor, saved: list[torch.Tensor]) -> list[torch.Tensor]:
    """The gradients of q, k and v."""


def heads_like(x):
    return x.new_empty(x.transpose(1, 2).shape).transpose(1, 2)


attention.register_fake(lambda q, k, v: heads_like(q))
attention_backward.register_fake(lambda grad, saved: [heads_like(x) for x in saved[:3]])
attention.register_autograd(
    lambda ctx, grad: tuple(attention_backward(grad, list(ctx.saved_tensors))),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output),
)


def own_bytes(node):
    """Runs the op's host code on memory that is never touched, and counts what it launches."""

    def stand_in(each):
        x = each.meta["val"]
        return torch.empty_strided(x.shape, x.stride(), dtype=x.dtype)

    stages = []
    with _disable_current_modes(), patch.object(launching, "launch") as launch:
        inputs, *rest = tree_map_only(
            torch.fx.Node, stand_in, tree_map_only(tuple, list, node.args)
        )
        outputs = node.target(inputs, *rest)
        stages = [call.kwargs.get("STAGE") for call in launch.call_args_list]
    passes = len(stages) - stages.count(tensor_casts.RECAST)
    assert passes, f"{node.target} launched no kernel"
    return passes * sum(x.nbytes for x in inputs) + sum(x.nbytes for x in tree_leaves(outputs))


def kernels_of(module, inputs):
    """The name and bytes of each kernel of one graph, but for products and attention."""
    for node in module.graph.nodes:
        if "device" in node.kwargs:
            node.update_kwarg("device", CUDA)
    module.recompile()
    mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
    with unset_fake_temporarily(), torch._guards.tracing(None), mode, torch.no_grad():
        inputs = [
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=CUDA) for x in inputs
        ]
        module = make_fx(module)(*inputs)
        with V.set_fake_mode(mode), V.set_debug_handler(MagicMock()), V.set_extern_kernel_nodes([]):
            view_to_reshape(module)
            compile_fx.record_original_output_strides(module)
            compile_fx._recursive_post_grad_passes(module, is_inference=False)
            graph = GraphLowering(module, inputs, mode.shape_env)
            with V.set_graph_handler(graph):
                graph.run(*inputs)
                graph.init_wrapper_code()
                graph._update_scheduler()
                for node in graph.scheduler.nodes:
                    op = str(getattr(node.node, "op_overload", None) or "Inductor")
                    if op == "float8_kernels.prepare.default":
                        call = node.node.fx_node
                        yield f"cast of {ast.literal_eval(call.args[2])[3]}", own_bytes(call)
                    elif not any(word in op for word in ("mm", "matmul", "attention")):
                        yield op, node.get_read_write_buffers_sizes()


def traffic(name, tokens):
    found = []

    def count(module, inputs, **_):
        found.extend(kernels_of(torch.fx.GraphModule(module, copy.deepcopy(module.graph)), inputs))
        return torch._functorch.aot_autograd.make_boxed_func(module.forward)

    def backend(module, inputs):
        options = {"joint_graph_constant_folding": False, "shape_padding": False}
        return compile_fx.compile_fx(module, inputs, count, options)

    with torch.device("meta"):
        model = llama.variant(llama.Block(attend=lambda *qkv: attention(*qkv)).bfloat16(), name)
    with FakeTensorMode(allow_non_fake_inputs=True):
        model.to_empty(device="cpu")
        x = torch.empty(tokens // 4096, 4096, 4096, dtype=torch.bfloat16, requires_grad=True)
        angles = torch.empty(2, 4096, 128, dtype=torch.bfloat16)
    torch.compiler.reset()
    output = torch.compile(model, backend=backend, fullgraph=True, dynamic=False)(x, angles)
    torch.autograd.grad(output, [x, *model.parameters()], torch.empty_like(output))
    return [(kernel, size) for kernel, size in found if size]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("variants", nargs="*", default=VARIANTS)
    parser.add_argument("--profile", action="store_true", help="list the largest kernels too")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        stack.enter_context(stubbed_h100(products=False))
        for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
            stack.enter_context(patch.object(owner, "get_device_properties", lambda *_: H100))
        stack.enter_context(patch.object(torch.cuda, "get_device_capability", lambda *_: (9, 0)))
        stack.enter_context(patch.object(torch.cuda, "current_device", lambda: 0))
        stack.enter_context(patch.object(scheduler, "has_triton", lambda: True))
        stack.enter_context(torch._inductor.config.patch(force_disable_caches=True))
        table(
            "GB moved on 16,384 tokens", "Variant", "All", "By Inductor", "By our casts", "Kernels"
        )
        for name in arguments.variants:
            kernels, totals = traffic(name, 16384), collections.Counter()
            for kernel, size in kernels:
                totals[kernel.startswith("cast")] += size / 1e9
            row(
                name,
                *(f"{gb:.2f}" for gb in (totals.total(), totals[False], totals[True])),
                len(kernels),
            )
            if arguments.profile:
                print(
                    ", ".join(
                        f"{kernel} {size / 1e9:.2f}" for kernel, size in kernels if size > 5e7
                    )
                )


if __name__ == "__main__":
    main()
