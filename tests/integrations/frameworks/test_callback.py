"""transformers' Trainer and TRL's, with `Float8Callback`."""

import math

import pytest
import torch
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast, Trainer, TrainingArguments

import float8_scalar as f8
from float8_scalar.integrations.transformers import Float8Callback
from tests.nn.test_trained_weights import assert_equal, llama

pytestmark = pytest.mark.filterwarnings("ignore")
ROWS = torch.randint(2, 64, (16, 12), generator=torch.Generator().manual_seed(0))
TEXTS = [" ".join(f"w{i}" for i in row) for row in ROWS.tolist()]
COMMON = {"use_cpu": True, "report_to": [], "logging_steps": 1, "disable_tqdm": True, "bf16": False}
COMMON |= {"per_device_train_batch_size": 2, "learning_rate": 1e-3, "max_steps": 2, "save_steps": 1}


@pytest.fixture
def folder(tmp_path):
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(64)}, "w2"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, pad_token="w0", eos_token="w1")
    for each in (llama(initializer_range=0.1), tokenizer):
        each.save_pretrained(tmp_path / "model")
    return tmp_path


def plain_trainer(folder, callback, **options):
    data = [{"input_ids": row, "labels": row} for row in ROWS]
    arguments = TrainingArguments(folder, **COMMON | options)
    return Trainer(llama(), arguments, train_dataset=data, callbacks=[callback])


def sft(folder, callback, **options):
    data, arguments = Dataset.from_dict({"text": TEXTS}), trl.SFTConfig(folder, **COMMON | options)
    return trl.SFTTrainer(
        str(folder / "model"), arguments, train_dataset=data, callbacks=[callback]
    )


def dpo(folder, callback, ref_model=None, **options):
    data = Dataset.from_dict(
        {
            "prompt": TEXTS,
            "chosen": [" " + x for x in TEXTS[::-1]],
            "rejected": [" " + x for x in TEXTS],
        }
    )
    given = {"train_dataset": data, "eval_dataset": data, "callbacks": [callback]}
    return trl.DPOTrainer(
        str(folder / "model"), ref_model, trl.DPOConfig(folder, **COMMON | options), **given
    )


def grpo(folder, callback, **options):
    def reward(completions, **_):
        return [float(len(each)) for each in completions]

    arguments = trl.GRPOConfig(
        folder, num_generations=2, max_completion_length=6, beta=0.1, **COMMON | options
    )
    data = Dataset.from_dict({"prompt": TEXTS})
    return trl.GRPOTrainer(str(folder / "model"), reward, arguments, data, callbacks=[callback])


@pytest.mark.parametrize("make", [plain_trainer, sft, dpo, grpo])
@pytest.mark.parametrize(
    "options", [{"recipe": "delayed"}, {"weights": "float8", "fuse": "compact"}], ids=str
)
def test_each_trainer_saves_and_resumes(make, options, folder):
    (whole := make(folder, Float8Callback(**options))).train()
    (resumed := make(folder, Float8Callback(**options))).train(str(folder / "checkpoint-1"))
    assert_equal(whole.model, resumed.model)
    layer, start = whole.model.model.layers[0].mlp.up_proj, make(folder, Float8Callback(**options))
    assert isinstance(layer, f8.nn.Linear) and not isinstance(whole.model.lm_head, f8.nn.Linear)
    assert not torch.equal(layer.weight, start.model.model.layers[0].mlp.up_proj.weight)
    assert isinstance(whole.optimizer.optimizer, f8.optim.AdamW) == ("weights" in options)


@pytest.mark.parametrize("weights", [None, "float8"])
@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_policy_and_reference_are_alike_at_the_start(recipe, weights, folder):
    evaluated = dpo(folder, Float8Callback(recipe, weights=weights)).evaluate()
    assert evaluated["eval_loss"] == pytest.approx(math.log(2), abs=1e-6)
    for make, figure, expected in ((dpo, "loss", math.log(2)), (grpo, "kl", 0)):
        (
            trainer := make(folder, Float8Callback(recipe, weights=weights), save_strategy="no")
        ).train()
        first, second = (each[figure] for each in trainer.state.log_history[:2])
        assert first == pytest.approx(expected, abs=1e-4) and second != first


def test_generation_uses_the_current_weights(folder):
    (
        trainer := plain_trainer(folder, Float8Callback("rowwise", weights="float8", loss=True))
    ).model.generate(ROWS, max_new_tokens=1)
    trainer.train()
    f8.save(trainer.model, folder / "out"), f8.load(folder / "out", into=(served := llama()))
    options = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    torch.testing.assert_close(
        *(m.eval().generate(ROWS, **options).logits for m in (trainer.model, served))
    )


def test_what_cannot_work_is_refused_before_any_step(folder):
    with pytest.raises(ValueError, match="max_grad_norm=0"):
        plain_trainer(folder, Float8Callback(in_backward=True))
    with pytest.raises(ValueError, match="replace the trainer's optimizer"):
        plain_trainer(folder, Float8Callback(weights="float8"), optim="sgd")
    with pytest.raises(ValueError, match="precompute_ref_log_probs"):
        dpo(folder, Float8Callback(), llama(), precompute_ref_log_probs=True)
    trainer = plain_trainer(folder, Float8Callback(in_backward=True), max_grad_norm=0)
    trainer.add_callback(Float8Callback())
    with pytest.raises(ValueError, match="callbacks="):
        trainer.train()
