import copy
import gc
import pickle
import weakref

import pytest
import torch
import transformers

import float8_scalar as f8


def build():
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).eval()


def loaded(model, folder):
    f8.save(model, folder)
    f8.load(folder, into=(other := build()))
    return other


@pytest.mark.parametrize(
    "remake",
    [
        lambda m, _: m,
        lambda m, _: copy.deepcopy(m),
        lambda m, _: pickle.loads(pickle.dumps(m)),
        loaded,
    ],
)
@pytest.mark.parametrize("give_state", [False, True])
def test_save_pretrained_writes_the_values(remake, give_state, tmp_path):
    model = f8.quantize_(build(), filter=lambda *_: True)
    model = remake(model, tmp_path / "float8")
    with pytest.warns(UserWarning, match=r"f8\.save"):
        model.save_pretrained(
            tmp_path / "hf", state_dict=model.state_dict() if give_state else None
        )
    other, found = type(model).from_pretrained(tmp_path / "hf", output_loading_info=True)
    assert not found["missing_keys"] and not found["unexpected_keys"]
    assert other.lm_head.weight is other.model.embed_tokens.weight
    for name, parameter in other.named_parameters():
        assert torch.equal(parameter, model.get_parameter(name))
    assert isinstance(model.state_dict()["lm_head.weight"], f8.Float8Tensor)


def test_a_deleted_model_is_freed_at_once():
    model = f8.quantize_(build())
    references = [weakref.ref(each) for each in (model, *model.parameters())]
    gc.disable()
    try:
        del model
        assert not any(each() is not None for each in references)
    finally:
        gc.enable()


def test_a_model_that_no_variable_holds_is_saved(tmp_path):
    with pytest.warns(UserWarning, match=r"f8\.save"):
        f8.quantize_(build()).save_pretrained(tmp_path)
    saved = transformers.LlamaForCausalLM.from_pretrained(tmp_path).state_dict()
    torch.testing.assert_close(saved, f8.revert(f8.quantize_(build())).state_dict())
