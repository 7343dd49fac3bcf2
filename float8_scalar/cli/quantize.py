"""Convert a checkpoint to float8, one tensor at a time."""

import argparse
import math
import warnings
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from float8_scalar import kernels
from float8_scalar.blocks import Block
from float8_scalar.checkpoint import destination, layouts, vllm_rules
from float8_scalar.checkpoint.entries import Entries, Entry, layer_of
from float8_scalar.checkpoint.exporting import by_reason
from float8_scalar.checkpoint.hub import locate
from float8_scalar.checkpoint.json_files import Json
from float8_scalar.checkpoint.saving import write
from float8_scalar.checkpoint.source import Source
from float8_scalar.cli.calibrating import calibrated, moments_of
from float8_scalar.cli.companions import check_exportable, companions, placeable
from float8_scalar.cli.notation import block_name, parse_block, parse_size, size_name
from float8_scalar.cli.roles import with_roles
from float8_scalar.diagnostics.table import printable, table
from float8_scalar.formats import HIGH_PRECISION
from float8_scalar.nn.walk.choosing import names_part
from float8_scalar.nn.walk.layers import is_read_by_parent, listed
from float8_scalar.ptq.recording import Recording
from float8_scalar.ptq.weights import ROUNDINGS, WEIGHT_SCALES, quantize_weight, stored_block
from float8_scalar.tensor import Float8Tensor, scaled

_E4M3 = torch.float8_e4m3fn
_WORST = 5
_ROUNDS_INPUTS = ("linear", "conv1d", "experts", "transposed_experts")


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", help="a model folder, a safetensors file or a Hugging Face model name")
    add("dest", help="the folder to write; for --format native, a .safetensors file will do")
    add("--format", choices=list(layouts.writable()), default="compressed-tensors",
        help="the layout to write (default: %(default)s)")  # fmt: skip
    add("--block", type=parse_block, default=argparse.SUPPRESS,
        help="what shares a scale: tensor, row, column or a size such as 128x128 "
        "(default: row; 128x128 for --format fp8)")  # fmt: skip
    add("--scale", choices=WEIGHT_SCALES,
        help="how scales are chosen; mse searches for the least error (default: amax)")  # fmt: skip
    add("--rounding", choices=ROUNDINGS, default="nearest",
        help="gptq runs the model, and loses less (default: %(default)s)")  # fmt: skip
    add("--calibration", type=Path, metavar="FILE",
        help="a text for gptq (default: the model writes its own)")  # fmt: skip
    add("--activations", action="store_true",
        help="have layers quantise their inputs as they run; implied by --format fp8, and by an "
        "export of experts")  # fmt: skip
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
    if args.calibration and args.rounding != "gptq":
        raise ValueError("--calibration has no effect here; pass --rounding gptq")
    if args.embeddings and args.format != "native":
        raise ValueError(f"{args.format} cannot hold float8 embeddings; pass --format native")


def _matches(name: str, entry: Entry, pattern: str) -> bool:
    """By a tensor's name in the files, or in the model."""
    return any(names_part(pattern, each) for each in (name, entry.alias or name))


def _chosen(entries: Entries, left_alone: set[str], args: argparse.Namespace) -> set[str]:
    for pattern in args.skip:
        if not any(_matches(name, entry, pattern) for name, entry in entries.items()):
            raise ValueError(
                f"--skip {pattern!r} matches no tensor; `inspect --tensors` lists them"
            )
    roles = ["linear", "own_linear", "experts", "transposed_experts"]
    roles += ["conv1d"] if args.format == "native" else []
    roles += ["embedding"] if args.embeddings else []
    chosen = {
        name
        for name, entry in entries.items()
        if entry.role in roles
        and (len(entry.shape) == 2 or entry.role.endswith("experts"))
        and entry.numel
        and entry.dtype in HIGH_PRECISION
        and (entry.format or name not in left_alone)
        and not any(_matches(name, entry, pattern) for pattern in args.skip)
    }
    left = {entry.same_as or name for name, entry in entries.items() if name not in chosen}
    return {name for name in chosen if (entries[name].same_as or name) not in left}


def _check_float8_weights(source: Source, entries: Entries, args: argparse.Namespace) -> None:
    """Those that are float8 already keep their bytes and scales, and all that goes with them."""
    for name, entry in entries.items():
        if entry.obstacle is not None:
            remedy = "load it with activations=False, then use f8.save"
            raise source.fault(name, f"{name!r} {entry.obstacle}, which would be lost; {remedy}")
        if entry.format is None:
            continue
        block = stored_block(_block(args), _is_transposed(entry), len(entry.shape))
        asked = {
            "--block": hasattr(args, "block") and block != entry.block,
            "--scale": args.scale is not None,
            "--rounding": args.rounding != "nearest",
            "--skip": any(_matches(name, entry, pattern) for pattern in args.skip),
        }
        for option in filter(asked.get, asked):
            raise source.fault(
                name,
                f"{name!r} is float8 already, and {option} cannot change it; drop {option}, or "
                "convert the high-precision model",
            )


def _plan(entries: Entries, chosen: set[str], args: argparse.Namespace) -> Entries:
    """The `chosen` entries as they will be, except those that vLLM would not take in float8."""
    is_export = args.format != "native"
    # vLLM serves neither of these with high-precision inputs.
    implied = args.format == "fp8" or (is_export and any(map(vllm_rules.is_expert, chosen)))
    planned = {}
    for name, entry in ((name, entry) for name, entry in entries.items() if name in chosen):
        if entry.format is None:
            block = stored_block(_block(args), _is_transposed(entry), len(entry.shape))
            entry = entry._replace(format=_E4M3, block=block, pow2=args.scale in ("pow2", "mx"))
        rounds = (args.activations or implied) and entry.role in _ROUNDS_INPUTS
        rounds = rounds and not is_read_by_parent(layer_of(name))
        planned[name] = entry._replace(activations=entry.activations or rounds)
    reasons = vllm_rules.unfit(entries | planned, args.format) if is_export else {}
    planned = {name: entry for name, entry in planned.items() if name not in reasons}
    if not planned:
        conv1d = is_export and any(entry.role == "conv1d" for entry in entries.values())
        remedy = "its Conv1D layers need --format native" if conv1d else "no linear layer is left"
        why = "".join(f" ({reason})" for reason in by_reason(reasons))
        raise ValueError(f"{args.source}: there is nothing to quantise; {remedy}{why}")
    plain = {name: why for name, why in reasons.items() if not entries[name].format}
    for reason, names in by_reason(plain).items():
        share = sum(entries[n].nbytes for n in names) / sum(e.nbytes for e in entries.values())
        warnings.warn(
            f"{listed(names)}: left in high precision, {share:.0%} of the model ({reason}); "
            "--format native holds any weight",
            stacklevel=1,
        )
    return planned


def _block(args: argparse.Namespace) -> Block:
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

    def __init__(
        self,
        args: argparse.Namespace,
        source: Source,
        advance: Callable[[int], object],
        recording: Recording | None,
    ) -> None:
        self.source, self.advance, self.recording = source, advance, recording
        self.block, self.scale = _block(args), args.scale or "amax"
        self.errors: dict[str, float] = {}

    def entry(self, name: str, stored: Entry, planned: Entry) -> Entry:
        if stored.format == planned.format:
            return planned._replace(load=partial(self._read, stored))
        return planned._replace(load=partial(self._quantized, name, stored))

    def _read(self, entry: Entry) -> Tensor:
        self.advance(entry.nbytes)
        return entry.load()

    def _quantized(self, name: str, entry: Entry) -> Tensor:
        weight = self._read(entry)
        moments = moments_of(self.recording, name, entry) if self.recording else None
        how = self.block, _E4M3, self.scale, _is_transposed(entry)
        t = quantize_weight(weight, *how, None, moments)
        self.errors[name] = _relative_error(t, weight)
        if not math.isfinite(self.errors[name]):
            raise self.source.fault(name, f"{name!r} holds inf or NaN; repair it, or --skip it")
        return t


def run(args: argparse.Namespace) -> Json:
    from tqdm import tqdm

    dest, layout = Path(args.dest).expanduser(), layouts.writable()[args.format]
    _check_dest(args, dest)
    source = Source(locate(args.source))
    beside = source.path.iterdir() if source.path.is_dir() else [source.path]
    destination.check_spares(dest, [*source.files, *beside])
    copies, left_out = companions(source, dest)
    if not layout.standalone:
        check_exportable(source, copies, layout.name)
    copies = placeable(copies, dest)
    entries, heads, unused = with_roles(source, layouts.read(source)[1], layout.name)
    _check_float8_weights(source, entries, args)
    planned = _plan(
        entries, _chosen(entries, unused if args.embeddings else unused | heads, args), args
    )
    total = sum(entry.nbytes for entry in entries.values())
    with (
        calibrated(source, planned, args.calibration)
        if args.rounding == "gptq"
        else nullcontext() as recording,
        tqdm(total=total, unit="B", unit_scale=True, disable=None, leave=False) as progress,
    ):
        conversion = _Conversion(args, source, progress.update, recording)
        entries = {n: conversion.entry(n, e, planned.get(n, e)) for n, e in entries.items()}
        configs = {source.config_file.name: source.config} if source.config else {}
        write(layout, entries, dest, configs, copies, args.shard_size)
    ranked = sorted(conversion.errors.items(), key=lambda item: -item[1])
    return {
        "source": args.source,
        "dest": str(dest),
        "format": layout.name,
        "block": block_name(conversion.block),
        "activations": any(entry.activations for entry in entries.values()),
        "left_out": left_out,
        "source_bytes": sum(file.stat().st_size for file in source.files),
        "dest_bytes": sum(file.stat().st_size for file in Source(dest).files),
        "tensors": sum(entry.same_as is None for entry in entries.values()),
        "quantized": [{"name": name, "relative_error": error} for name, error in ranked],
    }


def show(result: Json) -> str:
    before, after, layers = result["source_bytes"], result["dest_bytes"], result["quantized"]
    inputs = ", with quantised inputs" if result["activations"] else ""
    summary = (
        f"{printable(result['dest'])}: {result['format']} layout\n"
        f"{len(layers)} of {result['tensors']} tensors quantised, block {result['block']}{inputs}\n"
        f"{size_name(before)} -> {size_name(after)} ({after / before:.0%})"
    )
    if result["left_out"]:
        summary += f"\nnot copied: {printable(', '.join(result['left_out']))}"
    rows = [(layer["name"], f"{layer['relative_error']:.2%}") for layer in layers[:_WORST]]
    return summary + ("\n\n" + table(("worst layers", "relative error"), rows, 1) if rows else "")
