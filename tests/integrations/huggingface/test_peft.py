"""PEFT before and after `quantize_` and `convert`."""

import copy
from functools import partial

import peft
import pytest
import torch
import transformers

import float8_scalar as f8
from float8_scalar.integrations.transformers import Float8Config
from tests.integrations.huggingface.families import IDS, from_pretrained, llama, output, qwen3_moe
from tests.models import decoded, everything, float8_names
from tests.support import assert_close, assert_same


def adapted(model, **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(**{"target_modules": "all-linear"} | options)
    model = peft.get_peft_model(model, config)
    for name, p in model.named_parameters():
        if "lora_B" in name and "init_lora_weights" not in options:
            torch.nn.init.normal_(p, std=2e-3)
    return model


def trained(model):
    return {name: p for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("dora", [False, True])
@pytest.mark.parametrize("adapters_first", [False, True])
@pytest.mark.parametrize("change", [f8.quantize_, f8.convert])
def test_adapters_train_in_high_precision(change, adapters_first, dora):
    plain, is_served = adapted(llama(), use_dora=dora), change is f8.quantize_
    change = partial(change, filter=everything)
    model = (
        change(copy.deepcopy(plain)) if adapters_first else adapted(change(llama()), use_dora=dora)
    )
    assert trained(model).keys() == trained(plain).keys()
    kinds = {name: type(m) for name, m in model.named_modules() if isinstance(m, torch.nn.Linear)}
    assert all((kind is torch.nn.Linear) == ("lora_" in name) for name, kind in kinds.items())
    reference = decoded(plain, model)
    for each in (model, reference):
        each(input_ids=IDS, labels=IDS).loss.backward()
    grads = [torch.cat([p.grad.flatten() for p in trained(m).values()]) for m in (model, reference)]
    assert (grads[0] - grads[1]).norm() < (1e-4 if is_served else 0.2) * grads[1].norm()


def test_adapters_on_stacked_experts():
    options = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    model = adapted(f8.quantize_(qwen3_moe()), **options)
    assert_close(output(model), output(decoded(adapted(qwen3_moe(), **options), model)))
    model(input_ids=IDS, labels=IDS).loss.backward()
    assert all(p.grad.any() for p in trained(model).values())


@pytest.mark.parametrize("safe", [False, True])
@pytest.mark.parametrize("options", [{}, {"use_dora": True}, {"target_modules": ["embed_tokens"]}])
def test_a_merge_is_refused_and_is_right_after_revert(safe, options):
    model = adapted(f8.quantize_(llama(), filter=everything), **options)
    expected = output(model)
    with pytest.raises(RuntimeError, match=r"float8.*f8\.revert"):
        model.merge_and_unload(safe_merge=safe)
    assert_same(output(model), expected)
    assert_close(output(f8.revert(model).merge_and_unload(safe_merge=safe)), expected)


def test_a_table_under_an_adapter_is_saved_in_float8(tmp_path):
    model = adapted(f8.quantize_(llama(), filter=everything), target_modules=["embed_tokens"])
    f8.save(model, tmp_path)
    (table,) = (t for name, t in f8.load(tmp_path).items() if "base_layer" in name)
    assert isinstance(table, f8.Float8Tensor)


@pytest.mark.parametrize("how", ["pissa", "olora"])
def test_an_initialisation_that_rewrites_the_weight_is_refused(how):
    model = f8.quantize_(llama())
    expected = output(model)
    with pytest.raises(RuntimeError, match=r"before f8\.quantize_"):
        adapted(model, init_lora_weights=how)
    assert_same(output(model), expected)


@pytest.mark.filterwarnings("ignore:Setting `save_embedding_layers`")
@pytest.mark.parametrize("adapters_first", [False, True])
@pytest.mark.parametrize(
    ("head", "options"),
    [
        ("ForSequenceClassification", {"task_type": "SEQ_CLS"}),
        ("ForCausalLM", {"modules_to_save": ["lm_head", "embed_tokens"]}),
        ("ForCausalLM", {"target_modules": ["lm_head", "embed_tokens"]}),
    ],
)
def test_heads_train_and_are_saved(head, options, adapters_first, tmp_path):
    def quantized(model):
        return f8.quantize_(model, activations=True, filter=everything)

    model = llama(head)
    model = (
        quantized(adapted(model, **options))
        if adapters_first
        else adapted(quantized(model), **options)
    )
    assert not float8_names(model) & trained(model).keys()
    model(input_ids=IDS).logits.square().sum().backward()
    torch.optim.SGD(trained(model).values(), 0.01).step()
    model.save_pretrained(tmp_path)
    assert_same(
        output(peft.PeftModel.from_pretrained(quantized(llama(head)), tmp_path)), output(model)
    )


def test_the_trainer_then_a_merge_gives_a_plain_model(tmp_path):
    (plain := llama()).save_pretrained(tmp_path / "base")
    model = adapted(from_pretrained(plain, tmp_path / "base", quantization_config=Float8Config()))
    before = model(input_ids=IDS, labels=IDS).loss.item()
    steps = {"max_steps": 3, "save_steps": 3, "learning_rate": 1e-2, "gradient_checkpointing": True}
    arguments = transformers.TrainingArguments(tmp_path, use_cpu=True, report_to=[], **steps)
    data = [{"input_ids": IDS[0], "labels": IDS[0]}]
    transformers.Trainer(model, arguments, train_dataset=data).train()
    assert model.eval()(input_ids=IDS, labels=IDS).loss < before
    base = from_pretrained(plain, tmp_path / "base", quantization_config=Float8Config())
    base.load_adapter(str(tmp_path / "checkpoint-3"))
    assert_close(output(base), expected := output(model))
    f8.revert(model).merge_and_unload().save_pretrained(tmp_path / "merged")
    assert "quantization" not in (tmp_path / "merged/config.json").read_text()
    assert_close(output(from_pretrained(plain, tmp_path / "merged")), expected)


@pytest.mark.parametrize("recipe", ["tensorwise", "delayed"])
def test_the_trained_copy_of_a_converted_head_is_in_high_precision(recipe):
    model = adapted(f8.convert(llama("ForCausalLM"), recipe), modules_to_save=["lm_head"])
    head = model.get_base_model().lm_head
    x = torch.randn(4, head.weight.shape[1])
    assert torch.equal(head(x), torch.nn.functional.linear(x, head.weight))
    assert type(head.original_module) is not torch.nn.Linear
