"""A script that works without rng-ckpt works the same with it."""

import concurrent.futures
import copy
import json
import os
import pickle
import pickletools
import subprocess
import sys
import threading
import types
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import cases
import datasets_that_draw as data
import loops
import ranks
from conftest import OLDEST
from rngckpt._base.guard import Guard
from rngckpt._base.patches import Patches
from rngckpt.lightning import RNGCheckpoint

loops.preload(newest=not OLDEST)


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(data.WIDTH, 1)

    def training_step(self, batch, batch_idx):
        return self.layer(batch).pow(2).mean()

    def validation_step(self, batch, batch_idx):
        self.log("val", self.training_step(batch, batch_idx))

    def on_train_epoch_start(self):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Data(pl.LightningDataModule):
    def __init__(self, **options):
        super().__init__()
        self.options = options

    def collate(self, samples):
        return torch.stack(samples)

    def train_dataloader(self):
        return DataLoader(data.Noisy(6), 2, collate_fn=self.collate, **self.options)

    def val_dataloader(self):
        return DataLoader(data.Noisy(4), 2)


def _modules_in(value):
    """Those of ours that loading its pickle would import."""
    words = [argument for _, argument, _ in pickletools.genops(pickle.dumps(value)) if isinstance(argument, str)]
    return {word for word in words if word.startswith("rngckpt")}


class Copier(pl.Callback):
    def __init__(self):
        self.found, self.calls = set(), 0

    def copy_all(self, trainer, module, *_):
        for each in (trainer, trainer.datamodule, module, *trainer.callbacks):
            self.found |= _modules_in(each)
            assert vars(copy.deepcopy(each)).keys() == vars(pickle.loads(pickle.dumps(each))).keys()
        self.calls += 1

    on_train_start = on_train_batch_end = on_validation_end = on_train_epoch_end = copy_all


@pytest.mark.parametrize("resumed", [False, True])
def test_during_fit_everything_pickles_and_copies_and_needs_nothing_of_ours_but_the_callback(resumed):
    def job(checkpoint):
        saver = pl.callbacks.ModelCheckpoint("out", "{step}", every_n_train_steps=1, save_top_k=-1, save_last="link")
        callbacks = [copier := Copier(), pl.callbacks.EarlyStopping("val"), saver, RNGCheckpoint()]
        with ranks.heard() as texts:
            cases.make_trainer(pl, 1, ".", callbacks=callbacks, max_epochs=1).fit(
                Module(), Data(), ckpt_path=checkpoint
            )
        return copier.calls > 3, copier.found, texts

    if resumed:
        ranks.alone(job, None)
    assert ranks.alone(job, "out/step=1.ckpt" if resumed else None) == (True, {"rngckpt.lightning"}, [])


def test_a_function_on_an_object_keeps_its_attributes_and_comes_back_in_any_order():
    def function(value):
        return [value]

    function.calls, owner = 7, types.SimpleNamespace(function=function)
    first, second = Patches(Guard()), Patches(Guard())
    first.wrap(owner, "function", lambda original, value: [*original(value), "first"])
    second.wrap(owner, "function", lambda original, value: [*original(value), "second"])
    assert (owner.function(0), owner.function.calls) == ([0, "first", "second"], 7)
    first.close()
    assert owner.function(0) == [0, "second"]
    second.close()
    assert owner.function is function


def test_a_class_is_as_it_was_after_the_fit():
    def job():
        before = dict(vars(Module)), dict(vars(pl.callbacks.ModelCheckpoint))
        cases.make_trainer(pl, 1, ".", callbacks=[RNGCheckpoint()], max_epochs=1).fit(Module(), Data())
        return before == (dict(vars(Module)), dict(vars(pl.callbacks.ModelCheckpoint)))

    assert ranks.alone(job)


@pytest.mark.newest
def test_a_scripts_own_class_goes_through_cloudpickle_during_fit():
    def job():
        import cloudpickle

        class Local(Module):
            def on_train_epoch_end(self):
                self.size = len(cloudpickle.dumps(self))
                return cloudpickle.loads(cloudpickle.dumps(type(self))).on_train_epoch_start(None)

        cases.make_trainer(pl, 1, ".", callbacks=[RNGCheckpoint()], max_epochs=1).fit(module := Local(), Data())
        return module.size

    assert ranks.alone(job)


@pytest.mark.newest
@pytest.mark.full  # each worker imports torch
def test_a_data_modules_method_collates_in_spawned_workers():
    def job(callbacks):
        data.seed_all(1)
        source = Data(num_workers=1, persistent_workers=True, multiprocessing_context="spawn")
        with ranks.heard() as texts:
            cases.make_trainer(pl, 1, ".", callbacks=callbacks, max_epochs=2).fit(module := Module(), source)
        return module.global_step, texts

    assert ranks.alone(job, [RNGCheckpoint()]) == (6, [])


@pytest.mark.parametrize("framework", ["PyTorch", "Fabric", pytest.param("Accelerate", marks=pytest.mark.newest)])
def test_a_tracked_loader_pickles_as_the_loader_does(framework):
    def job():
        loop = loops.FRAMEWORKS[framework](loops.Job(), True)
        batches = list(loop.loader)
        return _modules_in(loop.loader), len(list(copy.deepcopy(loop.loader))), len(batches)

    assert ranks.alone(job) == (set(), 3, 3)


@pytest.mark.full
def test_trainers_in_threads_write_valid_manifests_and_a_resume_says_what_they_shared():
    def fit(number, checkpoint=None):
        saver = pl.callbacks.ModelCheckpoint(str(number), "{step}", every_n_train_steps=1, save_top_k=-1)
        trainer = cases.make_trainer(pl, 1, ".", callbacks=[saver, RNGCheckpoint(), *meet], max_epochs=4)
        trainer.fit(Module(), Data(), ckpt_path=checkpoint)

    def job():
        barrier = threading.Barrier(4)
        meet.append(pl.callbacks.LambdaCallback(on_train_epoch_start=lambda *_: barrier.wait()))
        sys.setswitchinterval(1e-5)
        with ranks.heard() as saving, concurrent.futures.ThreadPoolExecutor(4) as pool:
            list(pool.map(fit, range(4)))
        meet.clear()
        with ranks.heard() as resuming:
            fit("again", "0/step=2.ckpt")
        return saving, resuming

    meet = []
    saving, (resuming,) = ranks.alone(job, environment={"RNGCKPT_DIR": "job", "RNGCKPT_RESUME": "never"})
    assert saving == [] and "[threads]" in resuming
    paths = sorted(Path().glob("[0-3]/*.ckpt"))
    assert [json.loads(torch.load(path)["rng_ckpt"])["step"] for path in paths] == [int(p.stem[5:]) for p in paths]
    assert len(paths) == 48
    subprocess.run(["rng-ckpt", "verify", *paths], check=True, capture_output=True)


def test_a_checkpoint_path_that_is_a_link_is_written_through():
    def job():
        trainer = cases.make_trainer(pl, 1, ".", callbacks=[RNGCheckpoint()], max_epochs=1, enable_checkpointing=False)
        trainer.fit(Module(), Data())
        trainer.save_checkpoint("model.ckpt")

    os.mkdir("scratch")
    os.symlink("scratch/real.ckpt", "model.ckpt")
    ranks.alone(job)
    assert (os.path.islink("model.ckpt"), torch.load("scratch/real.ckpt")["global_step"]) == (True, 3)
