"""Things that real scripts do, each resumed from every checkpoint."""

import importlib

import pytest
import torch
from torch.utils.data import DataLoader, random_split

import datasets_that_draw as data
from cases import Case
from test_exact import assert_exact

RECIPES = []


def recipe(marks=(), **settings):
    def add(variant):
        RECIPES.append(pytest.param(Case(variant=variant, **settings), id=variant.__name__, marks=marks))

    return add


@recipe(workers=2, persistent=True)
def one_cycle_over_the_estimated_steps(pl, base, settings):
    class Job(base):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            steps = self.trainer.estimated_stepping_batches  # it sets the loader up early
            return [optimizer], [
                {"scheduler": torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, steps), "interval": "step"}
            ]

    return Job


@recipe(reload=1)
def a_split_that_is_drawn_anew_each_epoch(pl, base, settings):
    class Job(base):
        def train_dataloader(self):
            return DataLoader(
                random_split(data.Noisy(20), [6 + 2 * self.current_epoch, 14 - 2 * self.current_epoch])[0], 2
            )

    return Job


@recipe(validate=1.0, epochs=3, saves=("epochs", "on_validation_epoch_end"), sanity=1)
def two_validation_loaders_every_other_epoch(pl, base, settings):
    settings["check_val_every_n_epoch"] = 2

    class Job(base):
        def val_dataloader(self):
            return [DataLoader(data.OwnGenerators(4), 2), DataLoader(data.Stream(4), 2)]

        def validation_step(self, batch, batch_idx, dataloader_idx):
            self.log("val", self.loss(batch))

    return Job


def _combined(mode):
    def variant(pl, base, settings):
        combine = importlib.import_module(f"{pl.__name__}.utilities").CombinedLoader

        class Job(base):
            def train_dataloader(self):
                return combine({"a": DataLoader(data.Noisy(4), 2, True), "b": DataLoader(data.Stream(8), 2)}, mode)

            def loss(self, batch):
                return super().loss([part for part in batch.values() if part is not None])

        return Job

    variant.__name__ = mode
    recipe()(variant)


_combined("min_size")
_combined("max_size")


@recipe()
def a_step_that_takes_the_iterator(pl, base, settings):
    class Job(base):
        def training_step(self, dataloader_iter):
            return self.loss(next(dataloader_iter)[0])

    return Job


@recipe(batches=4, saves=("epochs", "on_train_batch_start"))
def an_epoch_that_a_hook_cuts_short(pl, base, settings):
    class Job(base):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

        def on_after_batch_transfer(self, batch, dataloader_idx):
            return batch + torch.rand(())

    return Job


@recipe()
def a_state_that_is_carried_from_batch_to_batch(pl, base, settings):
    class Job(base):
        hidden, count = None, 0

        def training_step(self, batch, batch_idx):
            self.count += 1
            self.hidden = batch.mean(0) if self.hidden is None else (self.hidden + batch.mean(0)) / 2
            return self.loss(batch + self.hidden / self.count)

    return Job


@recipe(epochs=3)
def layers_that_are_frozen_on_the_way(pl, base, settings):
    class Job(base):
        def on_train_epoch_start(self):
            self.optimizers().param_groups[0]["lr"] *= 0.5
            if self.current_epoch == 1:
                self.first.requires_grad_(False)
                self.drop.eval()

    return Job


@recipe(batches=4, saves=("epochs", "on_train_batch_end"))
def an_accumulation_schedule(pl, base, settings):
    settings["callbacks"].append(pl.callbacks.GradientAccumulationScheduler({1: 3}))
    return base


@recipe(epochs=4, batches=2)
def stochastic_weight_averaging(pl, base, settings):
    settings["callbacks"].append(pl.callbacks.StochasticWeightAveraging(0.01, 2, 1, device=None))
    return base


@recipe(marks=pytest.mark.newest, validate=2, saves=("epochs", "steps", "validation"))
def an_exponential_moving_average(pl, base, settings):
    settings["callbacks"].append(pl.callbacks.WeightAveraging(avg_fn=torch.optim.swa_utils.get_ema_avg_fn(0.5)))
    return base


@recipe(ranks=3, manual=True, saves=("on_train_batch_end",), batches=2)
def two_optimizers_in_turn(pl, base, settings):
    settings["strategy"] = "ddp_find_unused_parameters_true"

    class Job(base):
        def configure_optimizers(self):
            return [torch.optim.Adam(layer.parameters()) for layer in (self.first, self.last)]

        def training_step(self, batch, batch_idx):
            for optimizer in self.optimizers():
                self.toggle_optimizer(optimizer)
                optimizer.zero_grad()
                self.manual_backward(self.loss(batch))
                optimizer.step()
                self.untoggle_optimizer(optimizer)

    return Job


@recipe(ranks=3, accumulate=2, saves=("on_train_batch_end",), batches=4, epochs=1)
def many_buckets_as_views_with_sparse_gradients_and_batch_norm(pl, base, settings):
    settings["strategy"] = pl.strategies.DDPStrategy(bucket_cap_mb=0.0005, gradient_as_bucket_view=True)

    class Job(base):
        def __init__(self):
            super().__init__()
            self.norm = torch.nn.BatchNorm1d(data.WIDTH)
            self.table = torch.nn.Embedding(5, data.WIDTH, sparse=True)

        def loss(self, batch):
            return super().loss(self.norm(batch) + self.table(torch.randint(5, (len(batch),))))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    return Job


@pytest.mark.parametrize("case", RECIPES)
@pytest.mark.full
def test_recipe(case, tmp_path):
    assert_exact(case, tmp_path)
