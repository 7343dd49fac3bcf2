"""The inputs of a checkpoint's weights, for GPTQ."""

import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch

from float8_scalar.checkpoint.entries import Entries, Entry
from float8_scalar.checkpoint.source import Source
from float8_scalar.cli.language_models import running, windows
from float8_scalar.nn.offloading import offloaded
from float8_scalar.nn.walk.layers import layers_of, listed
from float8_scalar.nn.walk.recorded_inputs import key_of, recording_inputs
from float8_scalar.ptq.calibration import TOKENS, evaluating, on_text
from float8_scalar.ptq.gptq import Moments
from float8_scalar.ptq.recording import Recording


@contextmanager
def calibrated(source: Source, planned: Entries, text: Path | None) -> Iterator[Recording]:
    with Recording() as recording:
        _record(source, {entry.alias or name for name, entry in planned.items()}, text, recording)
        matrices = ((n, e) for n, e in planned.items() if e.role.endswith(("linear", "conv1d")))
        keys = {name: _key(name, entry, 0) for name, entry in matrices if not _expert(name)}
        if missed := [name for name, key in keys.items() if key not in recording]:
            why = "calibration gave it no input"
            warnings.warn(f"{listed(missed)}: rounded to nearest ({why})", stacklevel=1)
        yield recording


def _record(source: Source, names: set[str], text: Path | None, recording: Recording) -> None:
    """The model is gone when this returns. One on the disk is read once for each batch."""
    with running(source) as model:
        ids = windows(model, source, text, TOKENS, "--calibration")
        places = [(x.name, x.module, each.weight) for x in layers_of(model) for each in x.weights]
        wanted = [place for place in places if key_of(place)[0] in names]
        with recording_inputs(wanted, recording), evaluating(model):
            on_text(ids, 4 if offloaded(model) else 1)(model)


def _expert(name: str) -> re.Match[str] | None:
    return re.search(r"\bexperts\.(\d+)\.", name)


def _key(name: str, entry: Entry, expert: int) -> tuple[str, int]:
    """A file may hold apart the experts that the model stacks."""
    own, found = entry.alias or name, _expert(name)
    return own, int(found[1]) if found and not _expert(own) else expert


def moments_of(recording: Recording, name: str, entry: Entry) -> Callable[[int], Moments | None]:
    return lambda expert: recording.moments(_key(name, entry, expert), torch.device("cpu"))
