"""Hugging Face's Trainer, set up as docs/training.md says."""

import torch
from transformers import Trainer, TrainingArguments

import float8_scalar as f8
from tests.inference.models import TOKENS, llama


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
