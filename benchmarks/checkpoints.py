"""How the time to save, load and convert a checkpoint grows with the number of its tensors.

python -m benchmarks.checkpoints [TENSORS]
"""

import contextlib
import io
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import save_file

import float8_scalar as f8
from float8_scalar.cli import main


def build(layers: int) -> torch.nn.Module:
    return torch.nn.Sequential(*(torch.nn.Linear(16, 16, bias=False) for _ in range(layers)))


def best(work: Callable[..., object], prepare: Callable[[], tuple[object, ...]] = tuple) -> float:
    times = []
    for _ in range(3):
        args, start = prepare(), time.process_time()
        work(*args)
        times.append(time.process_time() - start)
    return min(times)


def measure(layers: int, folder: Path) -> dict[str, float]:
    model, times = f8.quantize_(build(layers)), {}
    # With two schemes, a compressed-tensors config lists every layer by name.
    mixed = model.state_dict()
    mixed["0.weight"] = f8.quantize(torch.ones(16, 16), block=(128, 128))
    for layout, saved in (("native", model), ("compressed-tensors", mixed)):
        path = folder / layout
        times[f"save, {layout}"] = best(f8.save, lambda a=(saved, path, layout): a)
        times[f"load, {layout}"] = best(f8.load, lambda p=path: (p,))
    times["load into a model"] = best(f8.load, lambda: (folder / "native", build(layers)))
    save_file(build(layers).state_dict(), source := folder / "plain.safetensors")
    command = ["quantize", str(source), str(folder / "out"), "--overwrite"]
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        times["quantize"] = best(lambda: main(command))
        times["inspect"] = best(lambda: main(["inspect", str(folder / "out")]))
    return times


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    count = int(sys.argv[1]) if sys.argv[1:] else 2000
    with tempfile.TemporaryDirectory() as a, tempfile.TemporaryDirectory() as b:
        few, many = measure(count, Path(a)), measure(10 * count, Path(b))
    print(f"| Work | {count:,} tensors | {10 * count:,} tensors | Ratio |\n|---|---|---|---|")
    for name, seconds in few.items():
        print(f"| {name} | {seconds:.3f} s | {many[name]:.2f} s | {many[name] / seconds:.1f} |")
