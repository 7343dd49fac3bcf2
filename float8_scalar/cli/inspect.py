"""Show a checkpoint's layout, granularities and sizes, from its headers."""

import argparse

from float8_scalar.checkpoint import layouts
from float8_scalar.checkpoint.entries import Entry, dtype_name
from float8_scalar.checkpoint.json_files import Json
from float8_scalar.checkpoint.source import Source
from float8_scalar.cli.notation import block_name, size_name
from float8_scalar.diagnostics.table import printable, table

_KIND = ("dtype", "block", "activations")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", help="a safetensors file or a model folder")
    parser.add_argument("--tensors", action="store_true", help="list every tensor")


def _describe(name: str, entry: Entry) -> Json:
    mode = "dynamic" if entry.input_scale is None else "static"
    return {
        "name": name,
        "shape": list(entry.shape),
        "dtype": dtype_name(entry.format or entry.dtype),
        "block": block_name(entry.block) if entry.format else None,
        "activations": mode if entry.activations else None,
        "elements": 0 if entry.same_as else entry.numel,
        "bytes": entry.nbytes,
        "tied_to": entry.same_as,
    }


def run(args: argparse.Namespace) -> Json:
    source = Source(args.path)
    layout, entries = layouts.read(source)
    tensors = [_describe(name, entry) for name, entry in entries.items()]
    groups: dict[tuple[str | None, ...], Json] = {}
    for tensor in tensors:
        kind = {key: tensor[key] for key in _KIND}
        group = groups.setdefault(
            (*kind.values(),), kind | {"tensors": 0, "elements": 0, "bytes": 0}
        )
        for key, amount in (
            ("tensors", 1),
            ("elements", tensor["elements"]),
            ("bytes", tensor["bytes"]),
        ):
            group[key] += amount
    return {
        "path": str(source.path),
        "layout": layout.name,
        "files": len(source.files),
        "bytes": sum(file.stat().st_size for file in source.files),
        "groups": sorted(groups.values(), key=lambda group: -group["bytes"]),
    } | ({"tensors": tensors} if args.tensors else {})


def show(result: Json) -> str:
    def kind(item: Json) -> list[str]:
        return [item[key] or "-" for key in _KIND]

    title = f"{printable(result['path'])}: {result['layout']} layout"
    groups = [
        [*kind(g), str(g["tensors"]), f"{g['elements']:,}", size_name(g["bytes"])]
        for g in result["groups"]
    ]
    sections = [
        f"{title}, {size_name(result['bytes'])} in {result['files']} file(s)",
        table((*_KIND, "tensors", "elements", "size"), groups, numbers_from=3),
    ]
    if "tensors" in result:
        rows = [
            [
                t["name"],
                str(t["shape"]),
                *kind(t),
                "tied" if t["tied_to"] else size_name(t["bytes"]),
            ]
            for t in result["tensors"]
        ]
        sections.append(table(("name", "shape", *_KIND, "size"), rows, numbers_from=5))
    return "\n\n".join(sections)
