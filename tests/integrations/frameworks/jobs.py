"""What each of two ranks runs. Both libraries expect a GPU, so a CPU stands in for one."""

import importlib
import os
import sys
from pathlib import Path
from unittest.mock import MagicMock, patch

import pytest
import torch
import torch.distributed as dist

import float8_scalar as f8
from tests.nn.test_trained_weights import llama

IDS = torch.arange(96).view(8, 1, 12) % 64


def with_accelerate(folder):
    from accelerate import (
        Accelerator,
        DistributedType,
        FullyShardedDataParallelPlugin,
        PartialState,
    )

    from float8_scalar.integrations.accelerate import enable_float8

    accelerator = Accelerator(cpu=True)

    def run(options, resume):
        model = enable_float8(accelerator, llama(), "rowwise", fuse=True, **options)
        model, optimizer = accelerator.prepare(model, f8.optim.AdamW(model.parameters()))
        for step in range(4):
            if step == 2 and resume:
                accelerator.load_state(folder / "state")
            elif step == 2:
                accelerator.save_state(folder / "state")
                accelerator.wait_for_everyone()
            ids = (
                IDS[2 * step + accelerator.process_index].flip(1)
                if resume and step < 2
                else IDS[2 * step + accelerator.process_index]
            )
            accelerator.backward(loss := model(ids, labels=ids).loss)
            optimizer.step(), optimizer.zero_grad()
        layer = accelerator.unwrap_model(model).model.layers[0].mlp.up_proj
        accelerator.free_memory()
        return loss.item(), layer

    for is_sharded in (False, True):
        if is_sharded:
            wrap = {
                "auto_wrap_policy": "transformer_based_wrap",
                "state_dict_type": "SHARDED_STATE_DICT",
            }
            accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(
                fsdp_version=2, sync_module_states=False, **wrap
            )
            accelerator.state.distributed_type = PartialState().distributed_type = (
                DistributedType.FSDP
            )
        for options in ({"all_gather": True, "reduce_scatter": True}, {"weights": "float8"}):
            (loss, layer), (resumed, _) = run(options, False), run(options, True)
            assert loss == resumed and isinstance(layer, f8.nn.Linear)
            weight = layer.weight.to_local() if is_sharded else layer.weight
            assert isinstance(weight, f8.Float8Tensor) == ("weights" in options)
    accelerator.state._mixed_precision = "fp8"
    with pytest.raises(ValueError, match='pass "bf16"'):
        enable_float8(accelerator, llama())


JOB = """
[job]
custom_config_module = "float8_scalar.integrations.torchtitan"
dump_folder = "{folder}"
[model]
name = "{name}"
flavor = "debugmodel"
hf_assets_path = "{folder}"
converters = ["float8_scalar"]
[float8_scalar]
recipe = "rowwise"
fuse = "compact"
{options}
[training]
dataset = "counting"
local_batch_size = 1
seq_len = 32
steps = 4
mixed_precision_param = "float32"
[optimizer]
implementation = "for-loop"
lr = 3e-3
[lr_scheduler]
warmup_steps = 1
[checkpoint]
enable = true
interval = 2
last_save_model_only = false
keep_latest_k = 0
"""


def without_a_gpu():
    """torchtitan imports Triton for experts, and asks its device for memory statistics."""
    for name in ("torch._inductor.compile_fx", "functorch.compile", "torchao"):
        importlib.import_module(name)  # first, or they would take the stand-in for Triton
    triton, device = MagicMock(__spec__=None), MagicMock()
    device.get_device_name.return_value = "cpu"
    device.get_device_properties.return_value.total_memory = 1
    device.memory_stats.return_value, device.current_device.return_value = {}, 0
    absent = [name for name in ("triton", "triton.language") if name not in sys.modules]
    sys.modules.update(dict.fromkeys(absent, triton))
    finders = {"_get_available_device_type": lambda: "cpu", "_get_device_module": lambda _: device}
    with patch.multiple(torch._utils, **finders):
        importlib.import_module("torchtitan.train")
    for name in absent:
        del sys.modules[name]


def with_torchtitan(folder):
    without_a_gpu()
    from datasets import Dataset
    from tokenizers import Tokenizer, models, pre_tokenizers
    from torchtitan.config import ConfigManager
    from torchtitan.hf_datasets import DatasetConfig, text_datasets
    from torchtitan.train import Trainer

    text = Dataset.from_dict({"text": ["w1 w2 w3 w4 w5 w6 w7"] * 200})
    text_datasets.DATASETS["counting"] = DatasetConfig("", lambda _: text, lambda x: x["text"])
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(8)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    dist.init_process_group("gloo")
    torch.distributed.init_process_group = lambda *_, **__: None  # each job would start its own

    def run(name, options, *arguments):
        own = folder / name
        if dist.get_rank() == 0:
            own.mkdir(exist_ok=True), words.save(str(own / "tokenizer.json"))
            (own / "job.toml").write_text(JOB.format(folder=own, name=name, options=options))
        dist.barrier()
        trainer = Trainer(
            ConfigManager().parse_args(["--job.config_file", str(own / "job.toml"), *arguments])
        )
        losses, step = [], trainer.forward_backward_step
        trainer.forward_backward_step = lambda **given: losses.append(step(**given)) or losses[-1]
        trainer.train()
        return [loss.item() for loss in losses], trainer.model_parts[0]

    # torchtitan's own reduce-scatter has a factor, which gloo lacks.
    jobs = {
        "llama3": "all_gather = true\nreduce_scatter = true",
        "llama3_float8_adamw": 'weights = "float8"\nreduce_scatter = true',
    }
    if torch.__version__ < "2.13":
        with pytest.raises(ValueError, match=r"needs torch 2\.13"):
            run(*jobs.popitem())
    for name, options in jobs.items():
        losses, model = run(name, options)
        assert (
            losses[-1] < 0.7 * losses[0]
            and run(name, options, "--checkpoint.load_step=2")[0] == losses[2:]
        )
        layer = model.layers["0"].feed_forward.w1
        assert isinstance(layer, f8.nn.Linear) and not isinstance(model.output, f8.nn.Linear)
        assert isinstance(layer.weight.to_local(), f8.Float8Tensor) == ("weights" in options)


if __name__ == "__main__":
    globals()[sys.argv[1]](Path(sys.argv[2]))
    dist.barrier()
    os._exit(0)  # the libraries leave threads behind
