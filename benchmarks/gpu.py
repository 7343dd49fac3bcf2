"""GPU speed against bfloat16 and torchao. With no GPU it runs at toy sizes, to show that it works.

    python -m benchmarks.gpu [--only PART ...]

Each part runs in a process of its own, so that a fault costs only that part's figures. The parts
compile side by side, and take turns to time. Whatever is unfinished after --minutes is stopped.
"""

import argparse
import fcntl
import importlib
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import nn

import float8_scalar as f8
from benchmarks import llama
from benchmarks.timing import race, ratio, row, table
from float8_scalar import kernels
from float8_scalar.blocks import grid_of
from float8_scalar.cast import cast_on
from float8_scalar.kernels import CastState, Computed
from float8_scalar.kernels.checks import self_check
from float8_scalar.kernels.works.attention import attend
from float8_scalar.tensor import scaled

ON_GPU = torch.cuda.is_available()
SHRINK = 1 if ON_GPU else 128
LIKE = {"device": "cuda" if ON_GPU else "cpu", "dtype": torch.bfloat16}
E4M3 = torch.float8_e4m3fn
LOCK = Path(tempfile.gettempdir(), f"float8-scalar-{os.getuid()}.lock")
# Without `fullgraph`, a graph break or too many recompiles would time eager code unnoticed.
compiled = partial(
    torch.compile, backend="inductor" if ON_GPU else "aot_eager", dynamic=False, fullgraph=True
)
failures = []


@contextmanager
def surviving(what):
    """Time on a GPU is scarce, so one failure must not cost the other figures."""
    try:
        yield
    except Exception:
        traceback.print_exc()
        failures.append(what)


@contextmanager
def using_the_gpu(alone):
    """First calls share it. A timing has it alone."""
    with LOCK.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX if alone else fcntl.LOCK_SH)
        yield
        if ON_GPU:
            torch.cuda.synchronize()
            torch.cuda.empty_cache()


def timed(works):
    """Each work's time in ms, for those that run."""
    sound = {}
    for name, work in works.items():
        with surviving(name), using_the_gpu(alone=False):
            work()
            sound[name] = work
    with using_the_gpu(alone=True):
        return race(sound, rounds=3 if ON_GPU else 1, on_gpu=ON_GPU)


def graphed(work):
    """`work` as a CUDA graph, so that the host's time drops out. It is captured on first use."""
    graph = []

    def replay():
        if not graph:
            stream, captured = torch.cuda.Stream(), torch.cuda.CUDAGraph()
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                work()
            with torch.cuda.graph(captured, stream=stream):
                work()
            graph.append(captured)
        graph[0].replay()

    return replay if ON_GPU else work


def profile(name, work, top=16):
    activity = (
        torch.profiler.ProfilerActivity.CUDA if ON_GPU else torch.profiler.ProfilerActivity.CPU
    )
    with surviving(f"the profile of {name}"), using_the_gpu(alone=True):
        with torch.profiler.profile(activities=[activity]) as record:
            work()
            if ON_GPU:
                torch.cuda.synchronize()
        took, calls = Counter(), Counter()
        for event in record.key_averages():
            took[event.key] = event.self_device_time_total if ON_GPU else event.self_cpu_time_total
            calls[event.key] = event.count
        table(f"By kernel: {name}, {took.total() / 1e3:.2f} ms", "kernel", "calls", "ms")
        for kernel, microseconds in took.most_common(top):
            row(kernel[:90].replace("|", "/"), calls[kernel], microseconds / 1e3)


def training_step(model, x, *rest):
    inputs, grad = [x.requires_grad_(), *model.parameters()], torch.randn_like(x)
    return lambda: torch.autograd.grad(model(x, *rest), inputs, grad)


def contest(title, model, inputs, names, wrap=lambda model: model, profiled=()):
    works, emulate = {}, not ON_GPU or torch.cuda.get_device_capability() < (8, 9)
    for name in ("bfloat16", *names):
        with surviving(name):
            works[name] = training_step(
                wrap(llama.variant(model.to(**LIKE), name, emulate)), *inputs
            )
    times = timed(works)
    table(title, "model", "ms", "speed-up over bfloat16", "over torchao")
    for name, took in times.items():
        peer = next((each for each in names if each.startswith("torchao")), "")
        row(name, took, ratio(times, "bfloat16", name), ratio(times, peer, name))
    for name in filter(times.__contains__, profiled):
        profile(name, works[name])


def _block(mode, *names):
    sizes = (4096, 14336, 128) if ON_GPU else (32, 128, 8)
    x = torch.randn(4, 4096 // SHRINK, sizes[0], **LIKE)
    inputs = x, llama.angles_for(x.shape[1], sizes[2]).to(**LIKE)
    title = f"Llama 3 8B block on {tuple(x.shape)}, forward and backward, {mode}"
    with torch.device(LIKE["device"]):
        model = llama.Block(*sizes)
    contest(
        title, model, inputs, names, compiled if mode == "compiled" else lambda m: m, names[-1:]
    )


def block():
    _block("compiled", "torchao tensorwise", "tensorwise", "speculative fused")


def block_recipes():
    _block("compiled", "torchao rowwise", "delayed", "blockwise fused", "rowwise fused")


def block_eager():
    _block("eager", "torchao tensorwise", "tensorwise", "speculative compact", "speculative fused")


def linear():
    m, k = 16384 // SHRINK, 8192 // SHRINK
    model, inputs = nn.Sequential(nn.Linear(k, k, bias=False)), [torch.randn(m, k, **LIKE)]
    names, title = ("torchao tensorwise", "tensorwise", "speculative"), f"Linear, {m} x {k} x {k}"
    contest(f"{title}, compiled", model, inputs, names, compiled, names[-1:])
    contest(f"{title}, eager", model, inputs, (*names, "delayed", "rowwise", "blockwise", "mxfp8"))


def sizes():
    for m, k in ((4096, 1024), (16384, 1024), (4096, 2048), (2048, 4096), (16384, 4096)):
        m, k = m // SHRINK, k // SHRINK
        model, inputs = nn.Sequential(nn.Linear(k, k, bias=False)), [torch.randn(m, k, **LIKE)]
        contest(f"Linear, {m} x {k} x {k}, eager", model, inputs, ["speculative"])


def casts():
    """Each work's bytes per element count every pass that it makes."""
    x = torch.randn(16384 // SHRINK, 8192 // SHRINK, **LIKE)
    works = {"copy": (x.clone, 4)}
    for block, rule, reads, reads_for_both in (
        (None, "amax", 2, 2),
        ((1, None), "pow2", 1, 2),
        ((1, 128), "amax", 1, 1),
        ((128, 128), "amax", 1, 1),
        ((1, 32), "mx", 1, 1),
    ):
        pair = [cast_on(E4M3, grid_of(b, 2), rule) for b in (block, block and block[::-1])]
        works[f"{block}: cast"] = partial(kernels.quantize, x, pair[0]), 2 * reads + 1
        works[f"{block}: both layouts"] = partial(kernels.prepare, x, *pair), 2 * reads_for_both + 2
        works[f"{block}: dequantize"] = (
            partial(kernels.dequantize, kernels.quantize(x, pair[0]), x.dtype),
            3,
        )
    up, grad = torch.randn_like(x), torch.randn_like(x)
    for name, source, rule, size in (
        ("speculative", x, "speculative", 4),
        ("delayed", x, "delayed", 4),
        ("speculative SwiGLU", Computed(x, up, "silu"), "speculative", 6),
        ("speculative SwiGLU backward", Computed(x, up, "silu", grad), "speculative", 10),
    ):
        guesses = kernels.new_guesses(2 if "backward" in name else 1, x.device)
        states = [CastState(guess, x.new_full((), 9, dtype=torch.float32)) for guess in guesses]
        cast = cast_on(E4M3, None, rule)
        prepare = partial(kernels.prepare_each, source, cast, cast, *states)
        works[f"{name}: both layouts"] = prepare, size
    times = timed({name: graphed(work) for name, (work, _) in works.items()})
    table(f"Casts of {tuple(x.shape)} bfloat16", "work", "ms", "share of a copy's bandwidth")
    for name, took in times.items():
        row(name, took, f"{works[name][1] / took / (4 / times['copy']):.0%}")


def optimizer():
    table("AdamW on a Llama 3 8B block", "parameters", "optimizer", "ms", "over torch's fused one")
    for dtype in (torch.float32, torch.bfloat16):
        with torch.device(LIKE["device"]):
            params = list(llama.Block(4096 // SHRINK, 14336 // SHRINK).to(dtype).parameters())
        for param in params:
            param.grad = torch.randn_like(param)
        backend = compiled.keywords["backend"]
        times = timed(
            {
                "torch": torch.optim.AdamW(params, fused=True).step,
                "ours": f8.optim.AdamW(params).step,
                "ours compiled": f8.compile(f8.optim.AdamW(params).step, backend=backend),
            }
        )
        for name, took in times.items():
            row(str(dtype), name, took, ratio(times, "torch", name))


def products():
    """The ceilings: torch's own kernels, with no cast."""
    m, k, n = 16384 // SHRINK, 4096 // min(SHRINK, 8), 14336 // min(SHRINK, 112)
    a, b = torch.randn(m, k, **LIKE), torch.randn(n, k, **LIKE)
    works = {"bfloat16": partial(torch.mm, a, b.t())}
    for name, blocks in {
        "tensorwise": (None, None),
        "rowwise": ((1, None), (1, None)),
        "1x128 by 128x128": ((1, 128), (128, 128)),
    }.items():
        casts = [cast_on(E4M3, grid_of(block, 2)) for block in blocks]
        left, right = map(kernels.quantize, (a, b), casts)
        for fast in (False, True):
            work = partial(kernels.matmul, left, right.t(), a.dtype, fast_accum=fast)
            works[name + ", fast accumulation" * fast] = work
    table(f"Products of {m} x {k} x {n}", "scales", "ms", "TFLOP/s")
    for name, took in timed(works).items():
        row(name, took, 2 * m * n * k / took / 1e9)


def experts():
    count, n, k, tokens = 8, 14336 // SHRINK, 4096 // SHRINK, 16384 // SHRINK
    x, grad = torch.randn(tokens, k, **LIKE, requires_grad=True), torch.randn(tokens, n, **LIKE)
    weights = torch.randn(count, n, k, **LIKE, requires_grad=True)
    ends = torch.arange(1, count + 1, device=x.device, dtype=torch.int32) * (tokens // count)
    ways = {
        "bfloat16": lambda x, weights, ends: F.grouped_mm(x, weights.mT, offs=ends),
        "eager": f8.nn.grouped_mm,
        "compiled": compiled(f8.nn.grouped_mm),
    }

    def step(way):
        return lambda: torch.autograd.grad(way(x, weights, ends), (x, weights), grad)

    times = timed({name: step(way) for name, way in ways.items()})
    title = f"{count} experts of {n} x {k} on {tokens} tokens, forward and backward. Target: 1.4x"
    table(title, "way", "ms", "speed-up over bfloat16")
    for name, took in times.items():
        row(name, took, ratio(times, "bfloat16", name))
    profile("compiled experts", step(ways["compiled"]), 8)


def served(model, name):
    model = llama.variant(model, "bfloat16")
    if name == "torchao":
        ao = importlib.import_module("torchao.quantization")
        ao.quantize_(model, ao.Float8WeightOnlyConfig())
    elif name != "bfloat16":
        activations = name.startswith("activations")
        f8.quantize_(model, activations=activations, filter=lambda m, _: isinstance(m, nn.Linear))
    return f8.fuse(model) if name.endswith("fused") else model


@torch.no_grad()
def decoding():
    """Llama 3 8B's layers; enough of each shape to outgrow the cache."""
    title = (
        "Float8 weights, without the host. Targets: up to 16 tokens, 1.7x and 0.8x of a copy's "
        "bandwidth; with activations, never below 1x"
    )
    table(title, "layer", "tokens", "how", "speed-up over bfloat16", "of a copy")
    for n, k in ((1024, 4096), (4096, 4096), (14336, 4096), (4096, 14336)):
        count = max(8, 2**27 // (n * k)) if ON_GPU else 2
        layers = nn.ModuleList(
            nn.Linear(k // SHRINK, n // SHRINK, False, **LIKE) for _ in range(count)
        )
        models = {name: served(layers, name) for name in ("bfloat16", "weights", "activations")}
        as_many_bytes = torch.empty(count * layers[0].weight.numel() // 4, **LIKE)
        for tokens in (1, 2, 16, 64, 128, 129, 512, 4096) if ON_GPU else (1, 16):
            x = torch.randn(tokens, k // SHRINK, **LIKE)
            works = {name: lambda m=m, x=x: [layer(x) for layer in m] for name, m in models.items()}
            times = timed(
                {name: graphed(w) for name, w in (works | {"copy": as_many_bytes.clone}).items()}
            )
            for how in ("weights", "activations"):
                row(
                    f"{n} x {k}",
                    tokens,
                    how,
                    ratio(times, "bfloat16", how),
                    ratio(times, "copy", how),
                )


@torch.no_grad()
def gate_and_up():
    with torch.device(LIKE["device"]):
        mlp = llama.MLP(4096 // SHRINK, 14336 // SHRINK).to(**LIKE)
    names = "bfloat16", "weights", "weights fused", "activations", "activations fused"
    models = {name: served(nn.Sequential(mlp), name) for name in names}
    table("Llama 3 8B's MLP, without the host", "tokens", "how", "speed-up over bfloat16")
    for tokens in (1, 16):
        x = torch.randn(tokens, 4096 // SHRINK, **LIKE)
        times = timed({name: graphed(partial(model, x)) for name, model in models.items()})
        for name in names[1:]:
            row(tokens, name, ratio(times, "bfloat16", name))


@torch.no_grad()
def attention():
    from float8_scalar.integrations.transformers.packed_rows import pack, unpack

    length, width = 32000 // SHRINK, 128
    title = f"Llama 3 8B's attention over {length} cached tokens, without the host. Target: 1.7x"
    table(title, "sequences", "ms", "speed-up over bfloat16")
    for batch in (1, 16):
        query = torch.randn(batch, 32, 1, width, **LIKE)
        plain = torch.randn(2, batch, 8, length, width, **LIKE).unbind()
        cached = [scaled(unpack(pack(x), x)) for x in plain]  # as a Float8Cache has them
        works = {
            "bfloat16": partial(F.scaled_dot_product_attention, query, *plain, enable_gqa=True),
            "float8": partial(attend, query, *cached, None, width**-0.5, 0.0),
        }
        times = timed({name: graphed(work) for name, work in works.items()})
        row(batch, times.get("float8"), ratio(times, "bfloat16", "float8"))


@torch.no_grad()
def generate():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 4096 // min(SHRINK, 64), "intermediate_size": 14336 // SHRINK}
    sizes |= {"vocab_size": 32000 // SHRINK, "num_hidden_layers": 4 if ON_GPU else 1}
    with torch.device(LIKE["device"]):
        config = LlamaConfig(**sizes, num_attention_heads=32, num_key_value_heads=8)
        model, ids = LlamaForCausalLM(config).bfloat16().eval(), torch.randint(100, (1, 32))
    tokens = 32 if ON_GPU else 2
    options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "pad_token_id": 0}
    works = {}
    for name in ("bfloat16", "torchao", "weights", "weights fused"):
        with surviving(name):
            works[name] = partial(
                served(model, name).generate, ids, cache_implementation="static", **options
            )
    times = timed(works)
    title = "generate, with a compiled static cache. Target: 1.5x, and ahead of torchao"
    table(title, "model", "ms", "speed-up over bfloat16", "over torchao")
    for name, took in times.items():
        row(name, took, ratio(times, "bfloat16", name), ratio(times, "torchao", name))


def floats():
    def function(x, s):
        return (x * s).sin() + s

    x, held = torch.randn(1024, device=LIKE["device"]), torch.zeros((), device=LIKE["device"])
    mode = {"mode": "reduce-overhead"} if ON_GPU else {"backend": "aot_eager"}
    ours, stock = f8.compile(function, **mode), torch.compile(function, **mode)
    values = (i * 1e-6 for i in range(10**9))
    works = {"ours": lambda: ours(x, next(values))}
    works["stock, with a tensor filled by hand"] = lambda: stock(x, held.fill_(next(values)))
    table("A compiled call with a changing float", "how", "µs")
    for name, took in timed(works).items():
        row(name, 1e3 * took)


# The most telling first.
PARTS = [block, block_eager, linear, casts, optimizer, decoding, attention, generate, experts]
PARTS += [block_recipes]
PARTS = {part.__name__: part for part in (*PARTS, gate_and_up, products, sizes, floats)}


def run_here(names):
    torch._dynamo.config.recompile_limit = 64
    for name in names:
        torch.compiler.reset()
        with surviving(name), f8.use_kernels() as ran:
            PARTS[name]()
            print(f"\nKernels: {', '.join(sorted(set().union(*ran.values())))}")
    failures.extend(f"{v.kernel} {why}" for v, why in self_check.faults.items() if why is not None)


def run_side_by_side(names, jobs, deadline):
    waiting, running = list(names), {}
    while (waiting or running) and time.monotonic() < deadline:
        while waiting and len(running) < jobs:
            name, output = waiting.pop(0), tempfile.TemporaryFile("w+")  # noqa: SIM115
            command = [sys.executable, "-m", "benchmarks.gpu", "--jobs=0", "--only", name]
            running[name] = subprocess.Popen(command, stdout=output, stderr=output), output
        time.sleep(0.1)
        is_late = time.monotonic() >= deadline
        for name, (process, output) in list(running.items()):
            if is_late or process.poll() is not None:
                process.kill()
                failures.extend([name] * bool(process.wait()))
                with running.pop(name)[1]:
                    output.seek(0)
                    print(output.read(), flush=True)
    failures.extend(f"{name}: no time was left" for name in waiting)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--jobs", type=int, default=4, help="parts at once; 0 for this process")
    parser.add_argument("--minutes", type=float, default=7.5)
    arguments = parser.parse_args()
    name = torch.cuda.get_device_name() if ON_GPU else "no GPU: these figures mean nothing"
    print(f"torch {torch.__version__}, {name}", flush=True)
    if arguments.jobs:
        run_side_by_side(arguments.only, arguments.jobs, time.monotonic() + 60 * arguments.minutes)
    else:
        run_here(arguments.only)
    if failures:
        sys.exit("Missing above, or timed with a slower stand-in:\n" + "\n".join(failures))


if __name__ == "__main__":
    main()
