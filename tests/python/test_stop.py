"""Wherever the stop signal lands, all ranks save at one place, from which the run is exact.

The requeue itself needs Slurm, and is tested in tests/cluster/lightning.bats.
"""

import signal
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.plugins.environments import LightningEnvironment
from torch.utils.data import DataLoader

import cases
import datasets_that_draw as data
import ranks
from rngckpt.lightning import RNGCheckpoint

PLACES = (
    "on_fit_start",
    "on_sanity_check_end",
    "on_before_backward",
    "on_before_optimizer_step",
    "on_validation_start",
    "on_save_checkpoint",
    "on_train_epoch_end",
)
ASK_AFTER_EACH_BATCH = {"RNGCKPT_STOP_INTERVAL": "0.000001"}


class Requeueing(LightningEnvironment):
    auto_requeue = True
    requeue_signal = signal.SIGUSR1


def signalling(hook):
    """The last rank alone gets the signal, once. The callback holds nothing that differs between the starts."""

    def land(_self, trainer, *_):
        wanted = hook != "on_validation_start" or not trainer.sanity_checking
        if wanted and trainer.global_rank == trainer.world_size - 1 and Path("armed").exists():
            Path("armed").unlink()
            signal.raise_signal(signal.SIGUSR1)

    return type("Signalling", (pl.Callback,), {hook: land})()


def stop_and_resume(case, hook):
    """Return how many validation batches of its last validation the stopped run had begun."""

    def job(_rank, into, checkpoint=None, ours=True):
        def callbacks(_pl):
            return [signalling(hook)] + [RNGCheckpoint()] * ours

        try:
            return cases.train(case, callbacks, Path(into).absolute(), checkpoint, plugins=[Requeueing()])
        except SystemExit as stop:
            return stop.code

    wholes = ranks.run(case.ranks, job, "whole")
    Path("armed").touch()
    assert ranks.run(case.ranks, job, "stopped", environment=ASK_AFTER_EACH_BATCH) == [0] * case.ranks
    path = "stopped/hpc_ckpt_1.ckpt"
    for resumed, whole in zip(ranks.run(case.ranks, job, "resumed", path), wholes):
        assert cases.same(resumed, whole)
        assert resumed.warnings == []
    assert ranks.run(case.ranks, job, "control", path, False)[0].digest != wholes[0].digest
    return torch.load(path)["loops"]["fit_loop"]["epoch_loop.val_loop.batch_progress"]["current"]["ready"]


def _counting_from_before_validation(pl, base, settings):
    """`cases` counts losses up to the write, but a validation that was given up is run again."""

    class Job(base):
        before = None

        def on_validation_start(self):
            self.before = {}
            super().on_save_checkpoint(self.before)

        def on_validation_end(self):
            self.before = None

        def on_save_checkpoint(self, checkpoint):
            super().on_save_checkpoint(checkpoint)
            checkpoint.update(self.before or {})

    return Job


def case_of(variant=lambda pl, base, settings: base):
    def both(pl, base, settings):
        return _counting_from_before_validation(pl, variant(pl, base, settings), settings)

    return cases.Case(ranks=2, saves=("steps",), validate=2, sanity=1, accumulate=2, batches=4, variant=both)


@pytest.mark.parametrize(
    "hook", [pytest.param(each, marks=[pytest.mark.full] * (n % 3 > 0)) for n, each in enumerate(PLACES)]
)
def test_the_signal_lands(hook):
    begun = stop_and_resume(case_of(), hook)
    assert hook != "on_validation_start" or begun < 3


def _swapping_weights(pl, base, settings):
    class Job(base):
        def on_validation_epoch_start(self):
            self.last.bias.neg_()

        on_validation_epoch_end = on_validation_epoch_start

    return Job


def _uneven_validation(pl, base, settings):
    settings["use_distributed_sampler"] = False

    class Job(base):
        def val_dataloader(self):
            return DataLoader(data.Noisy(3 + self.global_rank))

        def validation_step(self, batch, batch_idx):
            data.noise()  # and no loss, since rank 0 counts those for all

    return Job


@pytest.mark.parametrize("variant", [_swapping_weights, _uneven_validation])
@pytest.mark.full
def test_a_validation_that_cannot_be_given_up_is_finished(variant):
    assert stop_and_resume(case_of(variant), "on_validation_start") == 3
