"""Hugging Face's Trainer, set up as docs/training.md says."""

from pathlib import Path

import accelerate
import pytest
import torch
from transformers import Trainer, TrainingArguments

import float8_scalar as f8
from tests.models import TOKENS, llama


def train(folder, resume=None):
    torch.manual_seed(0)
    model = f8.convert(llama(), "rowwise")
    for layer in model.model.layers:
        layer.forward = f8.compile(layer.forward, backend="aot_eager")
    arguments = TrainingArguments(
        folder, per_device_train_batch_size=1, max_steps=4, save_steps=2, use_cpu=True
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in TOKENS],
        optimizer_cls_and_kwargs=(f8.optim.AdamW, {"lr": 1e-2}),
    )
    trainer.train(resume_from_checkpoint=resume)
    assert all(isinstance(s["exp_avg"], f8.Float8Tensor) for s in trainer.optimizer.state.values())
    return model


def test_it_trains_and_resumes_bit_for_bit(tmp_path):
    whole = train(tmp_path / "whole")
    resumed = train(tmp_path / "resumed", str(tmp_path / "whole/checkpoint-2"))
    torch.testing.assert_close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)
    torch.manual_seed(0)
    assert whole(TOKENS, labels=TOKENS).loss < llama()(TOKENS, labels=TOKENS).loss - 0.1


def test_the_manuals_trainer_takes_its_settings_from_its_arguments(tmp_path):
    page = (Path(__file__).parents[2] / "docs/training.md").read_text()
    code = next(part for part in page.split("```") if "trainer = Trainer(" in part)
    settings = {"learning_rate": 3e-3, "adam_beta2": 0.9, "adam_epsilon": 1e-5, "weight_decay": 0.2}
    arguments = TrainingArguments(tmp_path, use_cpu=True, **settings)
    names = {"f8": f8, "model": llama(), "arguments": arguments, "Trainer": Trainer}
    exec(code.removeprefix("py"), names)
    group = names["trainer"].create_optimizer().param_groups[0]
    assert (group["lr"], group["betas"][1], group["eps"], group["weight_decay"]) == (
        *settings.values(),
    )


def test_accelerates_fp8_is_refused_and_changes_nothing():
    model = f8.convert(llama(), "rowwise")
    layers, handlers = [*model.modules()], [accelerate.utils.AORecipeKwargs()]
    accelerate.state.AcceleratorState._reset_state(True)
    try:
        accelerator = accelerate.Accelerator(
            cpu=True, mixed_precision="fp8", kwargs_handlers=handlers
        )
        with pytest.raises(ValueError, match='mixed_precision="bf16"'):
            accelerator.prepare(model)
    finally:
        accelerate.state.AcceleratorState._reset_state(True)
    assert [*model.modules()] == layers
