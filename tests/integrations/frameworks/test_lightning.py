"""Lightning's Trainer and Fabric. The oracle is a plain loop on a converted model."""

import lightning
import pytest
import torch
from torch.utils.data import DataLoader

import float8_scalar as f8
from float8_scalar.integrations.lightning import Float8Precision
from tests.nn.test_trained_weights import assert_equal, plain, train
from tests.support import varied

pytestmark = pytest.mark.filterwarnings("ignore")
BATCHES = [varied(8, 256, seed=i).tanh() for i in range(2)]
SETTINGS = [("delayed", None), ("rowwise", "float8")]


class Model(lightning.LightningModule):
    def __init__(self, seed=0):
        super().__init__()
        self.net = plain(seed=seed)

    def training_step(self, x):
        return (self.net(x) - x[:, :16]).square().mean()

    def configure_optimizers(self):
        return f8.optim.AdamW(self.parameters(), in_backward=True)


def by_hand(recipe, weights):
    model = f8.convert(plain(), recipe, weights=weights)
    optimizer = f8.optim.AdamW(model.parameters())
    train(model, optimizer, 2), train(model, optimizer, 2)
    return model


@pytest.mark.parametrize("is_converted", [False, True])
@pytest.mark.parametrize(("recipe", "weights"), SETTINGS)
def test_trainer_saves_and_resumes(recipe, weights, is_converted, tmp_path):
    def fit(model, epochs, start=None):
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        plugin = Float8Precision(recipe, weights=weights)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, plugins=plugin, **quiet)
        trainer.fit(model, DataLoader(BATCHES, batch_size=None), ckpt_path=start)
        return trainer

    fit(first := Model(), 1).save_checkpoint(tmp_path / "half.ckpt")
    fit(resumed := first if is_converted else Model(seed=1), 2, tmp_path / "half.ckpt")
    assert_equal(resumed, by_hand(recipe, weights))


@pytest.mark.parametrize(("recipe", "weights"), SETTINGS)
def test_fabric_saves_and_resumes(recipe, weights, tmp_path):
    for seed in range(2):
        fabric = lightning.Fabric(
            accelerator="cpu", plugins=Float8Precision(recipe, weights=weights)
        )
        model = plain(seed=seed)
        model, optimizer = fabric.setup(model, f8.optim.AdamW(model.parameters()))
        state = {"model": model, "optimizer": optimizer}
        if seed:
            fabric.load(tmp_path / "half.ckpt", state)
        for x in BATCHES:
            fabric.backward((model(x) - x[:, :16]).square().mean())
            optimizer.step(), optimizer.zero_grad()
        fabric.save(tmp_path / "half.ckpt", state)
    assert_equal(model, by_hand(recipe, weights))


def test_autocast():
    fabric = lightning.Fabric(accelerator="cpu", plugins=Float8Precision(autocast=True))
    assert fabric.setup(plain())(BATCHES[0]).dtype == torch.bfloat16
