"""A kill within the first step after a save, when no whole step has been fingerprinted."""

import os

import pytest
import torch

import scripts
import starts
from scripts import Options

BEGINS = "verified (the state matches, and the interrupted step begins with the same batch and generators on 1 rank)"


def shift():
    """Nothing in the process holds it."""
    return os.path.getsize("shift") if os.path.exists("shift") else 0


class Shifted(scripts.Points):
    def __getitem__(self, index):
        return {"x": super().__getitem__(index)["x"] + shift()}


def lightning(options):
    import lightning.pytorch as pl

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = scripts.Net()

        def training_step(self, batch):
            options.passed(self.global_step + 1)
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), lr=0.01)

    saver = pl.callbacks.ModelCheckpoint("out", every_n_train_steps=4)
    module = Module()
    scripts.seed(1)
    trainer = pl.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], logger=False, enable_progress_bar=False)
    trainer.fit(module, torch.utils.data.DataLoader(Shifted(24), 4, shuffle=True))
    return scripts.ending(module)


def trainer(options):
    from transformers import Trainer, TrainingArguments

    class Mortal(Trainer):
        def compute_loss(self, *args, **kwargs):
            options.passed(self.state.global_step + 1)
            return super().compute_loss(*args, **kwargs)

    arguments = TrainingArguments("out", use_cpu=True, save_steps=4, disable_tqdm=True, report_to=[])
    trainer = Mortal(scripts.Net(), arguments, train_dataset=Shifted(48))
    trainer.train()
    return scripts.ending(trainer.model)


either = pytest.mark.parametrize(
    "script",
    [
        pytest.param(lightning, marks=pytest.mark.needs("lightning")),
        pytest.param(trainer, marks=pytest.mark.needs("transformers")),
    ],
)


@either
def test_the_beginning_of_the_step_is_compared(script):
    resumed = starts.killed_and_resumed(script, Options(dies=9))
    assert starts.verdict(resumed) == f"resumed from step 8: {BEGINS}"
    assert resumed.endings == starts.whole(script, Options()).endings


@either
def test_another_batch_is_not_verified(script):
    starts.start(script, Options(dies=9), directory="job")
    with open("job/shift", "w") as file:
        file.write(".")
    verdict = starts.verdict(starts.start(script, Options(), directory="job", restart=1))
    assert "not exact: step 9, rank 0: the batch or the generators differ" in verdict
