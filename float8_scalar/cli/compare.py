"""Measure how far a language model's predictions are from the original's."""

import argparse
import dataclasses
from pathlib import Path

from float8_scalar.checkpoint.hub import locate
from float8_scalar.checkpoint.json_files import Json
from float8_scalar.checkpoint.source import Source
from float8_scalar.cli.language_models import running, windows
from float8_scalar.cli.notation import parse_count
from float8_scalar.diagnostics import compare
from float8_scalar.diagnostics.comparison import Comparison
from float8_scalar.diagnostics.table import new_figure


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("reference", help="the original: a model folder or a Hugging Face model name")
    add("model", help="the quantised one")
    add("--text", type=Path, metavar="FILE",
        help="the text to predict (default: the reference writes its own)")  # fmt: skip
    add("--tokens", type=parse_count, default=2048, help="how many (default: %(default)s)")
    add("--plot", type=Path, metavar="FILE", help="draw the worst layers, as a .png, .svg or .pdf")


def run(args: argparse.Namespace) -> Json:
    if args.plot:
        new_figure(1, 1)  # so that a missing library shows before the work
    first, second = (Source(locate(name)) for name in (args.reference, args.model))
    with running(first) as reference, running(second) as model:
        ids = windows(reference, first, args.text, args.tokens, "--text")
        report = compare(reference, model, lambda m: (m(x, use_cache=False) for x in ids.split(1)))
    if args.plot:
        report.plot(args.plot.expanduser())
    return dataclasses.asdict(report)


def show(result: Json) -> str:
    return str(Comparison(**result))
