"""Saving and loading models as they are in the middle of a user's script."""

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

import float8_scalar as f8
from float8_scalar.integrations.distributed import enable_float8_all_gather

X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


def build(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 32), nn.GELU(), nn.Linear(32, 16))


def compiled(module):
    return torch.compile(module, backend="eager")


def test_an_optimizer_made_before_loading_trains_the_model(tmp_path):
    saved, model = build(1), build()
    optimizers = [torch.optim.SGD(each.parameters(), 0.1) for each in (saved, model)]
    f8.save(saved, tmp_path)
    f8.load(tmp_path, into=model)
    for each, optimizer in zip((saved, model), optimizers, strict=True):
        each(X).sum().backward()
        optimizer.step()
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_tie_gives_way_to_two_different_tensors(tmp_path):
    saved, model = (nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)) for _ in range(2))
    model[1].weight = model[0].weight
    f8.save(saved, tmp_path)
    f8.load(tmp_path, into=model)
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "wrap", [checkpoint_wrapper, compiled, lambda m: compiled(checkpoint_wrapper(m))]
)
def test_wrappers_change_nothing(wrap, tmp_path):
    model = f8.quantize_(build(), activations="static", calibrate=lambda m: m(X))
    expected, first = model(X), model[0]
    model[0] = wrap(first)
    f8.save(wrap(model), tmp_path)
    plain, wrapped = build(1), build(2)
    inner = nn.Sequential(*wrapped)
    wrapped[2] = wrap(wrapped[2])
    f8.load(tmp_path, into=plain)
    f8.load(tmp_path, into=wrap(wrapped))
    assert torch.equal(plain(X), expected) and torch.equal(inner(X), expected)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_delayed_model_resumes(device, tmp_path):
    saved = f8.convert(build(1), "delayed")
    saved(X).sum().backward()
    f8.save(saved, tmp_path)
    with torch.device(device):
        model = f8.convert(build(), "delayed")
    f8.load(tmp_path, into=model, dtype=torch.bfloat16)
    for each in (saved.bfloat16(), model):
        each(2 * X.bfloat16()).sum().backward()
    torch.testing.assert_close(model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_a_history_is_optional_on_either_side(tmp_path):
    delayed, plain = f8.convert(build(1), "delayed"), build()
    delayed(X).sum().backward()
    f8.save(delayed, tmp_path)
    with pytest.raises(ValueError, match="same recipe"):
        f8.load(tmp_path, into=f8.convert(build(), f8.Recipe.delayed(history=4)))
    f8.load(tmp_path, into=plain)
    assert torch.equal(plain[0].weight, delayed[0].weight)
    f8.save(plain, tmp_path)
    f8.load(tmp_path, into=delayed)
    assert not delayed[0].amax_history.any()


def test_weights_marked_for_an_all_gather_are_saved(tmp_path):
    f8.save(enable_float8_all_gather(f8.convert(build())), tmp_path)
    torch.testing.assert_close(f8.load(tmp_path), dict(build().state_dict()), rtol=0, atol=0)


def test_a_tensor_added_by_hand_is_not_dropped(tmp_path):
    path = tmp_path / "a.safetensors"
    f8.save(f8.quantize_(build()), path)
    edited = tmp_path / "b.safetensors"
    save_file(load_file(path) | {"extra": X}, edited, safe_open(path, "pt").metadata())
    with pytest.raises(ValueError, match="'extra' is not in the"):
        f8.load(edited)


@pytest.mark.parametrize(
    ("format", "name"),
    [("native", ""), ("compressed-tensors", ""), ("native", "model.safetensors")],
)
def test_a_high_precision_checkpoint_is_not_replaced(format, name, tmp_path):
    save_file(build().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(FileExistsError, match=r"high-precision.*another place"):
        f8.save(f8.quantize_(build(1)), tmp_path / name, format)
    torch.testing.assert_close(f8.load(tmp_path), dict(build().state_dict()), rtol=0, atol=0)


def test_the_name_of_a_pickle_does_not_become_a_folder(tmp_path):
    with pytest.raises(ValueError, match=r"torch\.save.*\.safetensors"):
        f8.save(build(), tmp_path / "model.pt")
    assert not list(tmp_path.iterdir())
