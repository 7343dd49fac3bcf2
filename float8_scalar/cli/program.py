"""Running a command line. Each subcommand is a module with `configure`, `run` and `show`."""

import argparse
import json
import sys
import warnings
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from float8_scalar.cli import compare, doctor, inspect, quantize
from float8_scalar.diagnostics.table import printable

PROGRAM = "float8-scalar"
_COMMANDS: dict[str, ModuleType] = {
    "quantize": quantize,
    "compare": compare,
    "inspect": inspect,
    "doctor": doctor,
}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        _tell("error", f"{message} (see {self.prog} --help)")
        raise SystemExit(2)


def _tell(kind: str, message: object) -> None:
    print(f"{PROGRAM}: {kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog=PROGRAM, description="Convert and examine float8 checkpoints.")
    parser.add_argument(
        "--version", action="version", version=doctor.version_of(PROGRAM) or "not installed"
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in _COMMANDS.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.configure(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    args = _parser().parse_args(argv)
    command = _COMMANDS[args.command]
    try:
        with warnings.catch_warnings():
            warnings.showwarning = lambda message, *_, **__: _tell("warning", message)
            result = command.run(args)
        print(json.dumps(result, indent=2) if args.json else command.show(result), flush=True)
    except KeyboardInterrupt:
        _tell("error", "interrupted")
        return 130
    except BrokenPipeError:
        return 141  # the reader, such as `head`, has seen enough
    except (OSError, ValueError, TypeError, ImportError, MemoryError, RuntimeError) as error:
        _tell("error", str(error) or type(error).__name__)
        return 1
    return 0 if result.get("ok", True) else 1
