"""Has Inductor write its CUDA code for a layer's casts and products, and builds that for a GPU."""

import re
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import pytest
import torch
from torch._dynamo.device_interface import CudaInterface
from torch._guards import detect_fake_mode
from torch._inductor import compile_fx, scheduler
from torch._inductor.codecache import PyCodeCache
from torch._inductor.fx_passes.post_grad import view_to_reshape
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.hints import DeviceProperties
from torch._inductor.virtualized import V
from torch._subclasses.fake_tensor import FakeTensorMode
from triton.runtime import driver

import float8_scalar as f8
from float8_scalar.kernels.cuda import gpus
from tests.kernels import cuda_rules
from tests.kernels.contract import RECIPES
from tests.kernels.cuda_build.check_compile import Compiler
from tests.kernels.test_tracing import products_of


def pretend(monkeypatch, sm):
    properties = SimpleNamespace(
        name=f"SM {sm}",
        major=sm // 10,
        minor=sm % 10,
        multi_processor_count=132,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        max_threads_per_block=1024,
        warp_size=32,
    )
    for owner in (torch.cuda, CudaInterface, CudaInterface.Worker):
        monkeypatch.setattr(owner, "get_device_properties", lambda device=None: properties)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: divmod(sm, 10))
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(scheduler, "has_triton", lambda: True)
    monkeypatch.setattr(triton_helpers, "set_driver_to_gpu", lambda: None)
    monkeypatch.setattr(driver, "_active", Compiler(sm))
    DeviceProperties.create.cache_clear()


class Written(BaseException):
    """Carries the code out of torch.compile, which would go on to run it."""


def write_code(module, inputs, **options):
    mode = detect_fake_mode(inputs)
    with V.set_fake_mode(mode), V.set_debug_handler(MagicMock()), V.set_extern_kernel_nodes([]):
        view_to_reshape(module)
        compile_fx.record_original_output_strides(module)
        compile_fx._recursive_post_grad_passes(module, is_inference=True)
        graph = GraphLowering(module, inputs, mode.shape_env, is_inference=True)
        with V.set_graph_handler(graph):
            # Only with a GPU does Inductor ask which formats Triton has there.
            with patch("torch.cuda.is_available", return_value=True):
                graph.run(*inputs)
            raise Written(graph.codegen()[0].value)


def cuda_code(monkeypatch, sm, function, dynamic=False):
    """For `function(x, weight, grad)`. `dynamic` makes the number of tokens symbolic."""

    def backend(module, inputs):
        pretend(monkeypatch, sm)
        unfolded = {"joint_graph_constant_folding": False}  # folding computes on the GPU
        return compile_fx.compile_fx(module, inputs, write_code, unfolded)

    monkeypatch.setattr(gpus, "gpu_at", lambda device: gpus.nvidia(sm))
    cuda_rules.assume_sound(monkeypatch)
    with FakeTensorMode():
        shapes = ((250, 520), (264, 520), (250, 264))
        inputs = [torch.empty(shape, dtype=torch.bfloat16, device="cuda:0") for shape in shapes]
    for tensor in inputs[::2] if dynamic else ():
        torch._dynamo.mark_dynamic(tensor, 0)
    with pytest.raises(Written) as caught, torch.no_grad():
        torch.compile(function, backend=backend, fullgraph=True)(*inputs)
    return caught.value.args[0]


def build_kernels(code):
    kernels = re.findall(r"async_compile\.triton\('(\w+)', '''(.*?)'''", code, re.DOTALL)
    for name, source in kernels:
        kernel = getattr(PyCodeCache.load(source), name)
        if kernel.configs:  # else it is built already
            kernel.configs = kernel.configs[:1]
            kernel.precompile(warm_cache_only=True)
        assert kernel.compile_results
    assert len(kernels) == code.count("async_compile.triton(")


def count(code, call):
    return len(re.findall(rf"^ +[^#\n]*{re.escape(call)}\(", code, re.MULTILINE))


@pytest.mark.parametrize(("sm", "dynamic"), [(80, False), (90, True), (100, False)], ids=str)
@pytest.mark.parametrize("recipe", RECIPES)
def test_the_three_products_build(monkeypatch, recipe, sm, dynamic):
    products = torch.compiler.allow_in_graph(products_of(recipe))
    code = cuda_code(monkeypatch, sm, lambda x, w, g: products(x, w, g), dynamic)
    in_torch = sm >= 89 and recipe in ("tensorwise", "rowwise")
    product = "extern_kernels._scaled_mm" if in_torch else "float8_kernels.matmul.default"
    assert count(code, product) == 3
    build_kernels(code)


def test_float8_tensors_build(monkeypatch):
    def serve(x, weight, grad):
        rows, weight = (f8.quantize(t, block=(1, None)) for t in (x, weight))
        return torch.nn.functional.linear(torch.cat([rows, -rows * 2]), weight, grad[0])

    code = cuda_code(monkeypatch, 90, serve)
    assert count(code, "extern_kernels._scaled_mm") == 1
    build_kernels(code)
