"""Hugging Face's Trainer, on a model that the user has converted and compiled."""

import re
import sys

import accelerate
import pytest
import torch
from transformers import Trainer, TrainingArguments

import float8_scalar as f8
from examples import float8_weights
from float8_scalar.integrations.transformers import Float8Callback
from tests.cli.test_gptq_and_compare import source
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


def test_the_callbacks_optimizer_takes_its_settings_from_the_arguments(tmp_path):
    settings = {"learning_rate": 3e-3, "adam_beta2": 0.9, "adam_epsilon": 1e-5, "weight_decay": 0.2}
    arguments = TrainingArguments(tmp_path, use_cpu=True, **settings)
    trainer = Trainer(llama(), arguments, callbacks=[Float8Callback(optimizer=True)])
    group = trainer.create_optimizer().param_groups[0]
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


@pytest.mark.filterwarnings("ignore")
def test_the_example_of_float8_weights(tmp_path, monkeypatch, capsys):
    source(tmp_path, num_hidden_layers=2)
    paths = [str(tmp_path / name) for name in ("source", "text", "out")]
    monkeypatch.setattr(sys, "argv", ["example", *paths, "--steps=2", "--tokens=8"])
    float8_weights.main()
    printed = capsys.readouterr().out
    ours, plain = map(float, re.search(r"([\d.]+) MB, and ([\d.]+) MB", printed).groups())
    assert ours < plain and "from the export: 'w" in printed
