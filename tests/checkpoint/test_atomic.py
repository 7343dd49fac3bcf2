import itertools
import os
import resource
import signal
import sys
from pathlib import Path

import pytest
import torch

import float8_scalar as f8
from float8_scalar.checkpoint import atomic, shards
from tests.support import assert_same, varied

pytestmark = pytest.mark.filterwarnings("ignore:.*fork")


def state(seed, block):
    return {f"{n}.weight": f8.quantize(varied(64, 64, seed=seed), block=block) for n in "ab"}


OLD, NEW = state(0, (128, 128)), state(1, (1, None))


def holds(path, expected):
    found = f8.load(path)
    return list(found) == list(expected) and all(torch.equal(found[k], expected[k]) for k in found)


def save_but_die_at(step, path, layout):
    """Saves in a child that is killed before its `step`th change to the file system."""
    if (child := os.fork()) == 0:
        steps = itertools.count()

        def hook(event, _):
            if event.startswith(("os.", "open", "shutil.", "ctypes.")) and next(steps) == step:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            signal.alarm(60)  # a fork can deadlock
            torch.set_num_threads(1)
            sys.addaudithook(hook)
            f8.save(NEW, path, layout)
            os._exit(0)
        finally:
            os._exit(1)
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return status != 0


@pytest.mark.parametrize(
    ("name", "layout"), [("a.safetensors", "native"), ("a", "compressed-tensors")]
)
def test_a_kill_at_any_step_leaves_a_whole_checkpoint(tmp_path, monkeypatch, name, layout):
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    outcomes = []
    for step in itertools.count():
        path = tmp_path / str(step) / name
        f8.save(OLD, path, layout)
        if not save_but_die_at(step, path, layout):
            break
        outcomes.append("old" if holds(path, OLD) else "new" if holds(path, NEW) else "mixed")
    assert holds(path, NEW) and set(outcomes) == {"old", "new"}


@pytest.mark.parametrize("name", ["a.safetensors", "a"])
def test_a_full_disk_leaves_the_old_checkpoint_and_no_litter(tmp_path, name):
    f8.save(OLD, tmp_path / name)
    before, limits = sorted(tmp_path.rglob("*")), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        with pytest.raises(OSError, match=f"{name}: not saved: .*too large"):
            f8.save(NEW, tmp_path / name)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert holds(tmp_path / name, OLD) and sorted(tmp_path.rglob("*")) == before


@pytest.mark.parametrize("can_exchange", [True, False])
def test_other_files_stay_and_old_shards_go(tmp_path, monkeypatch, can_exchange):
    folder = tmp_path / "a"
    with monkeypatch.context() as patch:
        patch.setattr(shards, "SHARD_BYTES", 1)
        f8.save(OLD, folder, "compressed-tensors")
    (folder / "logs").mkdir()
    for name in ("tokenizer.json", "adapter.safetensors", "logs/model.safetensors"):
        (folder / name).write_text("mine")
    if not can_exchange:
        monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    monkeypatch.chdir(folder)
    f8.save(NEW, ".")
    assert holds(".", NEW) and list(tmp_path.iterdir()) == [folder]
    assert {str(p) for p in Path().rglob("*.*")} == {
        "config.json",
        "float8.safetensors",
        "tokenizer.json",
        "adapter.safetensors",
        "logs/model.safetensors",
    }
    assert (folder / "float8.safetensors").stat().st_mode == Path("tokenizer.json").stat().st_mode


def test_loaded_tensors_do_not_depend_on_the_file(tmp_path):
    file = tmp_path / "a.safetensors"
    f8.save(OLD, file)
    loaded = f8.load(file)
    file.write_bytes(bytes(file.stat().st_size))
    assert_same(loaded["a.weight"], OLD["a.weight"])
