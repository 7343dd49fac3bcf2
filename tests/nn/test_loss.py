"""The loss without logits. The oracle is torch's cross-entropy of all the logits."""

import copy
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import float8_scalar as f8
from tests.nn.test_trained_weights import llama
from tests.support import relative_error


class Widest(TorchDispatchMode):
    """The most elements of any plain result that has a row for each token."""

    def __init__(self, tokens):
        super().__init__()
        self.tokens, self.columns = tokens, 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        for x in tree_leaves(result):
            if type(x) is torch.Tensor and not x.is_meta and x.shape[:-1].numel() == self.tokens:
                self.columns = max(self.columns, x.shape[-1])
        return result


@pytest.mark.parametrize("seed", range(40))
def test_any_options(seed):
    rng, _ = random.Random(seed), torch.manual_seed(seed)
    classes, shape = rng.choice((1, 17, 700)), rng.choice(((), (5,), (2, 3)))
    hidden, weight, bias = (torch.randn(*s, 8).double() for s in (shape, (classes,), (classes,)))
    weight = f8.quantize(weight, block=(1, None)) if rng.random() < 0.3 else weight
    bias, cap = rng.choice((None, bias[:, 0])), rng.choice((None, 2.0))
    leaves = [x.requires_grad_() for x in (hidden, weight, bias) if x is not None]
    options = {"ignore_index": rng.choice((-100, 3)), "label_smoothing": rng.choice((0.0, 0.2))}
    options["reduction"] = rng.choice(("mean", "sum", "none"))
    targets = torch.randint(classes, shape).masked_fill(
        torch.rand(shape) < 0.3, options["ignore_index"]
    )
    logits = F.linear(hidden, weight, bias).reshape(-1, classes)
    expected = F.cross_entropy(
        cap * (logits / cap).tanh() if cap else logits, targets.view(-1), **options
    )
    actual = f8.nn.linear_cross_entropy(hidden, weight, targets, bias, softcap=cap, **options)
    expected, grad = expected.view(actual.shape), torch.randn_like(actual)
    torch.testing.assert_close(actual, expected, equal_nan=True)
    torch.testing.assert_close(*(torch.autograd.grad(y, leaves, grad) for y in (actual, expected)))


@pytest.mark.parametrize("backend", [None, "aot_eager"])
def test_autocast_and_compiling(backend):
    hidden, weight = (torch.randn(n, 16, requires_grad=True) for n in (6, 40))
    targets, function = torch.arange(6), f8.nn.linear_cross_entropy
    function = torch.compile(function, backend=backend, fullgraph=True) if backend else function
    with torch.autocast("cpu", torch.bfloat16):
        losses = (
            function(hidden, weight, targets),
            F.cross_entropy(F.linear(hidden, weight), targets),
        )
    torch.testing.assert_close(*losses)
    for pair in zip(*(torch.autograd.grad(y, (hidden, weight)) for y in losses), strict=True):
        assert relative_error(*pair) < 0.01


def test_bad_arguments():
    hidden, weight, targets = torch.ones(2, 4), torch.ones(5, 4), torch.tensor([0, 1])
    with pytest.raises(RuntimeError, match="neither a class"):
        f8.nn.linear_cross_entropy(hidden, weight, targets + 4)
    with pytest.raises(ValueError, match=r"indices of shape \(2,\)"):
        f8.nn.linear_cross_entropy(hidden, weight, targets[None])
    for name, value in {"softcap": 0, "reduction": "avg", "label_smoothing": 2}.items():
        with pytest.raises(ValueError, match=name):
            f8.nn.linear_cross_entropy(hidden, weight, targets, **{name: value})


FAMILIES = {
    "Llama": {"tie_word_embeddings": True},
    "Gemma2": {"final_logit_softcapping": 0.5},
    "Granite": {"logits_scaling": 4.0},
    "Cohere": {"bos_token_id": 0, "eos_token_id": 0},
    "Phi": {},
    "GPT2": {},
}
IDS = torch.arange(22).view(2, 11)


def pair(kind="Llama"):
    twin = llama(kind, vocab_size=2000, **FAMILIES[kind])
    return f8.fuse(copy.deepcopy(twin), loss=True), twin


def assert_same_gradients(model, twin):
    for p, q in zip(model.parameters(), twin.parameters(), strict=True):
        torch.testing.assert_close(p.grad, q.grad, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_model_with_labels_holds_no_logits(kind):
    model, twin = pair(kind)
    given = {"labels": IDS.masked_fill(IDS % 5 == 0, -100), "num_items_in_batch": torch.tensor(40)}
    with Widest(22) as seen:
        (ours := model(IDS, **given)).loss.backward()
    (theirs := twin(IDS, **given)).loss.backward()
    assert 128 <= seen.columns <= 512
    torch.testing.assert_close(ours.loss, theirs.loss)
    assert_same_gradients(model, twin)
    assert (
        torch.equal(ours.logits, theirs.logits) and ours.logits.tolist() == theirs.logits.tolist()
    )
    assert type(model(IDS).logits) is torch.Tensor


@pytest.mark.parametrize("kind", ["Llama", "Gemma2"])
def test_a_second_loss_on_the_logits_reaches_the_weights(kind):
    for model in (models := pair(kind)):
        out = model(IDS, labels=IDS)
        (out.loss + out.logits[:, :-1].float().logsumexp(-1).square().mean()).backward()
    assert_same_gradients(*models)


def test_a_hook_that_changes_the_logits_counts():
    losses = []
    for model in pair():
        model.lm_head.register_forward_hook(lambda _, x, y: y.mul_(2).add_(y.roll(1, -1)))
        losses.append(model(IDS, labels=IDS).loss)
    assert torch.equal(*losses)


def test_logits_are_refused_once_the_layer_has_changed():
    model, _ = pair()
    out = model(IDS, labels=IDS)
    model.lm_head.weight.data[7, 3] += 0.01
    with pytest.raises(RuntimeError, match="before the backward pass"):
        out.logits.argmax(-1)


def test_compiling_reverting_and_a_converted_output_layer():
    model, twin = pair()
    with pytest.warns(UserWarning, match="holds all its logits"):
        loss = torch.compile(model, backend="eager", fullgraph=True)(IDS, labels=IDS).loss
    assert torch.equal(loss, twin(IDS, labels=IDS).loss)
    assert type(f8.revert(model)(IDS, labels=IDS).logits) is torch.Tensor
    with pytest.raises(ValueError, match=r"plain nn\.Linear"):
        f8.fuse(f8.convert(model), loss=True)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, grad: grad * 2)


USES = {
    "slice": lambda z: (z[:, :-1].div_(0.5), z)[1],
    "view": lambda z: (z.view(-1, 2000)[:, 3].fill_(5), z)[1],
    "cast": lambda z: (z.float().mul_(2), z)[1],
    "earlier copy": lambda z: (z / 2, z.add_(1))[0],
    "custom function": lambda z: Doubled.apply(z[:, 1:] / 2),
}


@pytest.mark.parametrize("use", USES)
def test_writes_views_and_custom_functions_have_their_usual_gradients(use):
    for model in (models := pair()):
        USES[use](model(IDS, labels=IDS).logits).square().mean().backward()
    assert_same_gradients(*models)


def test_a_hook_that_the_loss_has_passed_by_is_refused():
    with pytest.raises(RuntimeError, match="would miss it"):
        pair()[0](IDS, labels=IDS).logits.retain_grad()


@torch.inference_mode()
def test_a_new_output_layer_is_fused_too_and_logits_can_be_copied():
    model, _ = pair("Phi")
    model.resize_token_embeddings(2100, mean_resizing=False)
    logits = model(IDS, labels=IDS).logits
    assert type(logits) is not torch.Tensor and torch.equal(
        copy.deepcopy(logits), model(IDS).logits
    )
