"""Convert a checkpoint to float8, one tensor at a time."""

import argparse
import filecmp
import math
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.checkpoint import destination, layouts, readers
from float8_scalar.checkpoint.entries import Entries, Entry
from float8_scalar.checkpoint.exporting import by_reason
from float8_scalar.checkpoint.files import CONFIG
from float8_scalar.checkpoint.saving import write
from float8_scalar.checkpoint.source import Source
from float8_scalar.cli import models
from float8_scalar.cli.text import block_name, parse_block, parse_size, size_name
from float8_scalar.diagnostics.table import printable, table
from float8_scalar.formats import HIGH_PRECISION
from float8_scalar.nn.walk.choosing import names_part
from float8_scalar.nn.walk.layers import listed
from float8_scalar.ptq.weights import WEIGHT_SCALES, quantize_weight, stored_block
from float8_scalar.tensor import Float8Tensor, scaled

_E4M3 = torch.float8_e4m3fn
_WORST = 5


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a model folder, a safetensors file or a Hugging Face model name")
    add("dest", help="the folder to write; for --format native, a .safetensors file will do")
    add("--format", choices=list(layouts.writable()), default="compressed-tensors",
        help="the layout to write (default: %(default)s)")  # fmt: skip
    add("--block", type=parse_block, default=argparse.SUPPRESS,
        help="what shares a scale: tensor, row, column or a size such as 128x128 "
        "(default: row; 128x128 for --format fp8)")  # fmt: skip
    add("--scale", choices=WEIGHT_SCALES, default="amax",
        help="how scales are chosen; mse searches for the least error (default: amax)")  # fmt: skip
    add("--activations", action="store_true", help="have layers quantise their inputs as they run")
    add("--embeddings", action="store_true",
        help="quantise embeddings and the output layer too (needs --format native)")  # fmt: skip
    add("--skip", action="append", default=[], metavar="PATTERN",
        help="leave layers such as '*.down_proj' as they are; may be repeated")  # fmt: skip
    add("--shard-size", type=parse_size, metavar="SIZE",
        help="the size of a file, which is built in memory (default: about 1GB)")  # fmt: skip
    add("--overwrite", action="store_true", help="replace the checkpoint at DEST")


def _check_dest(args: argparse.Namespace, dest: Path) -> None:
    if dest.exists() and not args.overwrite and (not dest.is_dir() or any(dest.iterdir())):
        raise FileExistsError(f"{dest}: it exists already; pass --overwrite to replace it")
    if args.embeddings and args.format != "native":
        raise ValueError(f"{args.format} cannot hold float8 embeddings; pass --format native")


def _companions(source: Source, dest: Path) -> list[Path]:
    """The files to copy. One that `dest` has is replaced only as part of a checkpoint there, and
    a model card or licence never is."""
    copies, has_checkpoint = [], bool(destination.weights_in(dest))
    for file in models.companions(source):
        target = dest / file.name
        is_notice = file.suffix == ".md" or file.name.startswith("LICENSE")
        if file.name == CONFIG or (is_notice and target.exists()):
            continue
        if target.exists() and not has_checkpoint and not filecmp.cmp(file, target, shallow=False):
            raise FileExistsError(
                f"{target}: it is no part of a checkpoint, and the source's {file.name} would "
                "replace it; move it, or name another folder"
            )
        copies.append(file)
    return copies


def _matches(name: str, entry: Entry, pattern: str) -> bool:
    """By a tensor's name in the files, or in the model."""
    return any(names_part(pattern, each) for each in (name, entry.alias or name))


def _chosen(entries: Entries, heads: set[str], args: argparse.Namespace) -> set[str]:
    for pattern in args.skip:
        if not any(_matches(name, entry, pattern) for name, entry in entries.items()):
            raise ValueError(
                f"--skip {pattern!r} matches no tensor; `inspect --tensors` lists them"
            )
    roles = [
        "linear",
        "own_linear",
        "experts",
        "transposed_experts",
        *(["conv1d"] if args.format == "native" else []),
    ]
    roles += ["embedding"] if args.embeddings else []
    chosen = {
        name
        for name, entry in entries.items()
        if entry.role in roles
        and (len(entry.shape) == 2 or entry.role.endswith("experts"))
        and entry.numel
        and entry.dtype in HIGH_PRECISION
        and (args.embeddings or name not in heads)
        and not any(_matches(name, entry, pattern) for pattern in args.skip)
    }
    left = {entry.same_as or name for name, entry in entries.items() if name not in chosen}
    chosen = {name for name in chosen if (entries[name].same_as or name) not in left}
    if args.format != "native":
        chosen -= _unfit(entries, chosen, args)
    if not chosen:
        conv1d = args.format != "native" and any(e.role == "conv1d" for e in entries.values())
        remedy = "its Conv1D layers need --format native" if conv1d else "no linear layer is left"
        raise ValueError(f"{args.source}: there is nothing to quantise; {remedy}")
    return chosen


def _unfit(entries: Entries, chosen: set[str], args: argparse.Namespace) -> set[str]:
    """The weights that the writer would dequantize again. They are better not rounded."""
    plan = _Conversion(args, None, _block(args), None)
    planned = {name: plan.entry(name, entry, name in chosen) for name, entry in entries.items()}
    reasons = readers.must_dequantize(planned, args.format)
    reasons = {name: why for name, why in reasons.items() if not entries[name].format}
    for reason, names in by_reason(reasons).items():
        share = sum(entries[n].nbytes for n in names) / sum(e.nbytes for e in entries.values())
        warnings.warn(
            f"{listed(names)}: left in high precision, {share:.0%} of the model ({reason}); "
            "--format native holds any weight",
            stacklevel=1,
        )
    return set(reasons)


def _block(args: argparse.Namespace) -> Any:
    return getattr(args, "block", layouts.writable()[args.format].block)


def _is_transposed(entry: Entry) -> bool:
    return entry.role in ("conv1d", "transposed_experts")


def _relative_error(t: Float8Tensor, original: Tensor) -> float:
    difference = kernels.dequantize(scaled(t), torch.float32).sub_(original)
    # By rows first: one float32 sum over a whole matrix loses digits.
    norms = [
        torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32)
        for x in (difference, original.float())
    ]
    error, size = (norm.double().norm().item() for norm in norms)
    return error / size if size else 0.0


class _Conversion:
    """Makes entries that are quantized as the writer asks for them, and keeps their errors."""

    def __init__(self, args: argparse.Namespace, source: Any, block: Any, progress: Any) -> None:
        self.args, self.source, self.block, self.progress = args, source, block, progress
        self.errors: dict[str, float] = {}

    def entry(self, name: str, entry: Entry, chosen: bool) -> Entry:
        if not chosen or entry.format is not None:
            asked = chosen and self.args.activations and entry.role != "embedding"
            load = partial(self._read, entry)
            return entry._replace(load=load, activations=entry.activations or asked)
        return entry._replace(
            load=partial(self._quantized, name, entry),
            format=_E4M3,
            block=stored_block(self.block, _is_transposed(entry), len(entry.shape)),
            pow2=self.args.scale in ("pow2", "mx"),
            activations=self.args.activations and entry.role != "embedding",
        )

    def _read(self, entry: Entry) -> Tensor:
        self.progress.update(entry.nbytes)
        return entry.load()

    def _quantized(self, name: str, entry: Entry) -> Tensor:
        weight = self._read(entry)
        t = quantize_weight(weight, self.block, _E4M3, self.args.scale, _is_transposed(entry))
        self.errors[name] = _relative_error(t, weight)
        if not math.isfinite(self.errors[name]):
            raise self.source.fault(name, f"{name!r} holds inf or NaN; repair it, or --skip it")
        return t


def run(args: argparse.Namespace) -> dict[str, Any]:
    from tqdm import tqdm

    dest, layout = Path(args.dest).expanduser(), layouts.writable()[args.format]
    _check_dest(args, dest)
    source = Source(models.locate(args.source))
    beside = source.path.iterdir() if source.path.is_dir() else [source.path]
    destination.check_spares(dest, [*source.files, *beside])
    companions = _companions(source, dest)
    entries, heads = models.with_roles(source, layouts.read(source)[1], layout.name)
    chosen, block = _chosen(entries, heads, args), _block(args)
    if ready := [name for name, entry in entries.items() if entry.format is not None]:
        warnings.warn(
            f"{len(ready)} weight(s), such as {ready[0]}, are float8 already; --block, --scale "
            "and --skip do not change them",
            stacklevel=1,
        )
    total = sum(entry.nbytes for entry in entries.values())
    with tqdm(total=total, unit="B", unit_scale=True, disable=None, leave=False) as progress:
        conversion = _Conversion(args, source, block, progress)
        entries = {name: conversion.entry(name, e, name in chosen) for name, e in entries.items()}
        configs = {CONFIG: source.config} if source.config else {}
        write(layout, entries, dest, configs, companions, args.shard_size)
    ranked = sorted(conversion.errors.items(), key=lambda item: -item[1])
    return {
        "source": args.source,
        "dest": str(dest),
        "format": layout.name,
        "block": block_name(block),
        "source_bytes": sum(file.stat().st_size for file in source.files),
        "dest_bytes": sum(file.stat().st_size for file in Source(dest).files),
        "tensors": sum(entry.same_as is None for entry in entries.values()),
        "quantized": [{"name": name, "relative_error": error} for name, error in ranked],
    }


def show(result: dict[str, Any]) -> str:
    before, after, layers = result["source_bytes"], result["dest_bytes"], result["quantized"]
    summary = (
        f"{printable(result['dest'])}: {result['format']} layout\n"
        f"{len(layers)} of {result['tensors']} tensors quantised, block {result['block']}\n"
        f"{size_name(before)} -> {size_name(after)} ({after / before:.0%})"
    )
    rows = [(layer["name"], f"{layer['relative_error']:.2%}") for layer in layers[:_WORST]]
    return summary + ("\n\n" + table(("worst layers", "relative error"), rows, 1) if rows else "")
