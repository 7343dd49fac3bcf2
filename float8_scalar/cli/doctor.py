"""Show versions and the kernels that this machine uses, and check those kernels."""

import argparse
import platform
from importlib import metadata

import torch

from float8_scalar import kernels
from float8_scalar.checkpoint.json_files import Json
from float8_scalar.diagnostics.table import table

_PACKAGES = (
    "float8-scalar", "torch", "triton", "safetensors", "transformers", "compressed-tensors",
    "torchao", "lightning-thunder",
)  # fmt: skip


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="check only this one, such as cpu or cuda:1")


def version_of(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _examine(device: str) -> Json:
    name = platform.machine() if device == "cpu" else torch.cuda.get_device_name(device)
    checks = [check._asdict() for check in kernels.check_device(device)]
    return {"device": device, "name": name, "checks": checks}


def run(args: argparse.Namespace) -> Json:
    present = ["cpu", *(f"cuda:{i}" for i in range(torch.cuda.device_count()))]
    asked = "cuda:0" if args.device == "cuda" else args.device
    if asked is not None and asked not in present:
        raise ValueError(f"there is no device {args.device!r}; present are {', '.join(present)}")
    devices = [_examine(device) for device in ([asked] if asked else present)]
    versions = {"python": platform.python_version(), "cuda": torch.version.cuda}
    return {
        "versions": versions | {package: version_of(package) for package in _PACKAGES},
        "devices": devices,
        "ok": all(check["ok"] for device in devices for check in device["checks"]),
    }


def show(result: Json) -> str:
    versions = [(name, version or "not installed") for name, version in result["versions"].items()]
    sections = [table(("package", "version"), versions)]
    for device in result["devices"]:
        rows = [(c["name"], c["kernel"], "ok" if c["ok"] else "FAILED") for c in device["checks"]]
        sections.append(table((f"{device['device']} ({device['name']})", "kernel", "check"), rows))
    return "\n\n".join([*sections, "All checks passed." if result["ok"] else "Some checks FAILED."])
