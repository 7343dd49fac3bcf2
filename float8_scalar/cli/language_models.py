"""Running a checkpoint as a model of transformers, on a text file or on its own writing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor
from torch.nn import Module

from float8_scalar.checkpoint import layouts
from float8_scalar.checkpoint.source import Source
from float8_scalar.nn.offloading import offloaded
from float8_scalar.ptq.calibration import own_text

_WINDOW = 512


@contextmanager
def running(source: Source) -> Iterator[Module]:
    """In float32, on a GPU where there is one. What does not fit in memory stays on the disk."""
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    from float8_scalar.integrations import transformers as ours  # it says what to install

    logging.disable_progress_bar()
    is_float8 = any(entry.format for entry in layouts.read(source)[1].values())
    load: Callable[..., Module] = (
        ours.from_pretrained if is_float8 else AutoModelForCausalLM.from_pretrained
    )
    with TemporaryDirectory(prefix="float8-scalar-") as folder:
        placing = {"device_map": "auto", "offload_folder": folder, "trust_remote_code": False}
        yield load(source.folder, dtype=torch.float32, **placing)


def windows(model: Module, source: Source, text: Path | None, tokens: int, option: str) -> Tensor:
    """About that many tokens, as (sequences, length)."""
    if text is None:
        if offloaded(model):
            raise ValueError(
                f"{source.folder}: it is larger than memory, and so too slow to write a text; "
                f"pass {option} FILE"
            )
        return own_text(model, tokens)
    from transformers import AutoTokenizer

    try:
        with text.expanduser().open(encoding="utf-8-sig") as file:
            start = file.read(64 * tokens)
    except UnicodeDecodeError:
        raise ValueError(f"{text}: it is not UTF-8 text; save it as that") from None
    tokenizer = AutoTokenizer.from_pretrained(source.folder, trust_remote_code=False)
    ids = torch.tensor(tokenizer(start, verbose=False).input_ids[:tokens], dtype=torch.int64)
    if len(ids) < 64:
        raise ValueError(f"{text}: it gives {len(ids)} tokens; pass a text with 64 or more")
    limit = getattr(model.config, "max_position_embeddings", _WINDOW)
    length = min(_WINDOW, limit, len(ids))
    device = next(model.parameters()).device  # an offloaded layer fetches its input itself
    return ids.unfold(0, length, length).to("cpu" if device.type == "meta" else device)
