"""Lightning scripts as people write them: what training changed comes back, and no hook applies twice."""

import collections
import contextlib
import copy
import dataclasses
import enum
import io
import os
import random
import re
import sqlite3
import time

import numpy as np
import pytest
import pytorch_lightning as pl
import torch
from torch.utils.data import DataLoader

import cases
import datasets_that_draw as data
import ranks
from cases import Case
from rngckpt.lightning import RNGCheckpoint
from test_exact import assert_exact

stock = pl.callbacks
LEVEL = {"noise": 0.0}
CALLS = 0


class Phase(enum.Enum):
    WARM = 1
    COLD = 2


@dataclasses.dataclass
class Transition:
    x: torch.Tensor
    phase: Phase


class Meter:
    __slots__ = ("total",)

    def __init__(self):
        self.total = 0


def mixing(mixin=object, callbacks=list, **options):
    """A variant whose module has this mixin, which may add `extra` to the loss's input."""

    def variant(_pl, base, settings):
        global CALLS
        CALLS, LEVEL["noise"] = 0, 0.0
        settings["callbacks"][1:1] = callbacks()
        settings.update(options)

        class Module(base):
            def extra(self, _x):
                return 0

            def loss(self, batch):
                return super().loss(batch + self.extra(batch))

        return Module if mixin is object else type("Job", (mixin, Module), {})

    return variant


class PlainData:
    def __init__(self):
        super().__init__()
        self.memory, self.names, self.meter = collections.deque(maxlen=4), set(), Meter()
        self.flag, self.mode, self.array, self.nested = False, "a", np.zeros(2), {"k": [0, {"n": 0}]}
        self.view = self.array[1:]
        self.first.seen = 0
        self.register_buffer("transient", torch.zeros(()), persistent=False)

    def extra(self, x):
        global CALLS
        CALLS += 1
        LEVEL["noise"] += 0.01
        self.memory.append(Transition(x.detach(), Phase.COLD if self.flag else Phase.WARM))
        self.names.add(f"n{len(self.names)}")
        self.flag, self.mode, self.late = not self.flag, self.mode + "a", getattr(self, "late", 0) + 1
        self.array += 1
        self.transient += 1
        self.meter.total += 1
        self.first.seen += 1
        self.nested["k"][1]["n"] += 1
        self.drop.p *= 0.9
        old = random.choice(self.memory)
        counts = (CALLS, len(self.names), len(self.mode), self.late, self.meter.total, self.first.seen, old.phase.value)
        return 0.01 * (sum(counts) + self.view[0] + self.transient + self.nested["k"][1]["n"]) + LEVEL["noise"] + old.x


class Curriculum(data.Noisy):
    def __init__(self, length):
        super().__init__(length)
        self.level, self.transform = 0, Scale()

    def __getitem__(self, index):
        return self.transform(super().__getitem__(index)) + self.level


class Scale:
    factor = 1.0

    def __call__(self, x):
        return x * self.factor


def curriculum(**options):
    class Harder:
        def __init__(self):
            super().__init__()
            self.points = Curriculum(6)

        def train_dataloader(self):
            return DataLoader(self.points, 2, shuffle=True, **options)

        def on_train_batch_end(self, *_):
            self.points.level += 0.1
            self.points.transform.factor *= 0.9

    return Harder


class Chunks:
    chunk = 0

    def train_dataloader(self):
        self.chunk += 1
        return DataLoader([torch.full((data.WIDTH,), float(self.chunk))] * 4, 2)


class FromASet:
    def configure_optimizers(self):
        parameters = list(self.parameters())
        return torch.optim.Adam(parameters[:: -1 if self.trainer.ckpt_path else 1], 0.02)


class NeverClearing:
    def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
        if batch_idx == 0:
            optimizer.zero_grad()


class SettingUp:
    def on_fit_start(self):
        torch.nn.init.ones_(self.last.bias)

    def on_train_start(self):
        self.first.bias.data *= 2
        self.trainer.optimizers[0].param_groups[0]["lr"] *= 0.5


class Swapping:
    """It validates with averaged weights, and swaps back only after ModelCheckpoint has saved."""

    def on_train_start(self):
        self.average = [each.detach().clone() for each in self.parameters()]

    def on_train_batch_end(self, *_):
        for mean, each in zip(self.average, self.parameters()):
            mean.lerp_(each.detach(), 0.5)

    def swap(self):
        for index, each in enumerate(self.parameters()):
            self.average[index], each.data = each.data, self.average[index]

    on_validation_start = on_validation_end = swap


class Teacher(pl.Callback):
    """It has no state_dict."""

    def on_fit_start(self, trainer, module):
        self.layer, self.updates = copy.deepcopy(module.last), 0

    def on_train_batch_end(self, trainer, module, *_):
        self.updates += 1
        self.layer.weight.data.lerp_(module.last.weight.data, 1 / self.updates)
        module.last.weight.data.lerp_(self.layer.weight.data, 0.1)


class Backbone:
    @property
    def backbone(self):
        return self.first

    def configure_optimizers(self):
        return torch.optim.Adam([each for each in self.parameters() if each.requires_grad], 0.02)


class Thaw(stock.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.first)

    def finetune_function(self, module, epoch, optimizer):
        optimizer.param_groups[0]["lr"] *= 0.7
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.first, optimizer)


class Normed:
    def __init__(self):
        super().__init__()
        self.drop = torch.nn.Sequential(torch.nn.BatchNorm1d(33), self.drop)


class Compiled:
    def __init__(self):
        import numba

        super().__init__()
        if "jitter" not in NUMBA:
            NUMBA.update(jitter=numba.njit(lambda: np.random.randn()), seed=numba.njit(lambda n: np.random.seed(n)))
        NUMBA["seed"](1)

    def extra(self, _x):
        return NUMBA["jitter"]()


NUMBA = {}


def _pruning(**options):
    return lambda: [stock.ModelPruning("l1_unstructured", amount=0.2, parameter_names=["weight"], **options)]


def _averaging():
    return [stock.StochasticWeightAveraging(0.01, 2, 2, device=None)]


STATE = {
    "plain data of every kind": Case(variant=mixing(PlainData)),
    "the same on two ranks": Case(variant=mixing(PlainData), ranks=2, saves=("steps",), epochs=1),
    "a dataset and a transform that hooks change": Case(variant=mixing(curriculum())),
    "the same with workers": Case(variant=mixing(curriculum(num_workers=1))),
    "the same with persistent workers": Case(variant=mixing(curriculum(num_workers=1, persistent_workers=True))),
    "train_dataloader counts its calls": Case(variant=mixing(Chunks), reload=1, epochs=3),
    "the optimizer's parameters come in another order": Case(variant=mixing(FromASet), saves=("steps",)),
    "gradients are left over between steps": Case(variant=mixing(NeverClearing), batches=4),
    "set-up hooks change the weights and the rate": Case(variant=mixing(SettingUp)),
    "an EMA that swaps weights": Case(variant=mixing(Swapping), validate=2, saves=("validation", "steps")),
    "a callback with a copy of a layer": Case(variant=mixing(callbacks=lambda: [Teacher()])),
    "Numba": Case(variant=mixing(Compiled), saves=("steps",), epochs=1),
}
NEWER = {"Numba", "WeightAveraging", "EMAWeightAveraging"}


class Tightening(pl.Callback):
    def on_train_epoch_end(self, trainer, module):
        trainer.epochs_seen = getattr(trainer, "epochs_seen", 0) + 1
        trainer.gradient_clip_val = 0.1 / trainer.epochs_seen
        if trainer.epochs_seen == 1:
            module.last.weight.register_hook(lambda gradient: -gradient)


class Steering(stock.Timer):
    def __init__(self):
        super().__init__()
        self.batches = 0

    def on_train_batch_start(self, _trainer, module, *_):
        self.batches += 1
        module.last.bias.data.add_(0.01 * self.batches)


CALLBACKS = {
    "BaseFinetuning": Case(variant=mixing(Backbone, lambda: [Thaw()]), epochs=3),
    "BackboneFinetuning": Case(variant=mixing(Backbone, lambda: [stock.BackboneFinetuning(1)]), epochs=3),
    "ModelPruning": Case(variant=mixing(callbacks=_pruning()), epochs=3),
    "StochasticWeightAveraging": Case(variant=mixing(Normed, _averaging), scheduler="epoch", epochs=3, batches=2),
    "WeightAveraging": Case(variant=mixing(callbacks=lambda: [stock.WeightAveraging()]), validate=2),
    "EMAWeightAveraging": Case(variant=mixing(callbacks=lambda: [stock.EMAWeightAveraging(decay=0.5)])),
    "GradientAccumulationScheduler": Case(
        variant=mixing(callbacks=lambda: [stock.GradientAccumulationScheduler({1: 2})]), batches=4
    ),
    "LambdaCallback": Case(
        variant=mixing(
            callbacks=lambda: [stock.LambdaCallback(on_train_epoch_start=lambda _, m: m.last.bias.data.mul_(0.5))]
        )
    ),
    "a callback that changes the trainer": Case(variant=mixing(callbacks=lambda: [Tightening()]), epochs=3),
    "a timer that also steers training": Case(variant=mixing(callbacks=lambda: [Steering()])),
    "EarlyStopping": Case(early_stopping=True, validate=1.0, epochs=4, saves=("epochs",)),
}


class Writer(stock.BasePredictionWriter):
    pass


def _reporters():
    plain = [stock.LearningRateMonitor(), stock.Timer(), stock.ModelSummary(0), stock.TQDMProgressBar(), Writer()]
    return [*plain, stock.DeviceStatsMonitor(False)]


REPORTERS = Case(variant=mixing(callbacks=_reporters, logger=True, enable_progress_bar=True), validate=2)


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(case, id=name, marks=[pytest.mark.newest] * (name in NEWER) + [pytest.mark.full] * (n % 6 > 0))
        for n, (name, case) in enumerate((STATE | CALLBACKS | {"the callbacks that only report": REPORTERS}).items())
    ],
)
def test_exact(case, tmp_path):
    assert_exact(case, tmp_path)


def test_every_callback_that_lightning_ships_has_a_scenario():
    # test_callback.py has the first three, which are reported. Lightning cannot load the state of the last.
    finders = {"BatchSizeFinder", "LearningRateFinder", "OnExceptionCheckpoint", "SpikeDetection"}
    same_as_others = {
        "Callback",
        "Checkpoint",
        "ProgressBar",
        "RichProgressBar",
        "RichModelSummary",
        "ThroughputMonitor",
    }
    covered = {base.__name__ for each in _reporters() for base in type(each).__mro__} | {"ModelCheckpoint"}
    assert set(stock.__all__) - covered - CALLBACKS.keys() - finders - same_as_others == set()


# ---- What is left alone, and what is named.


def fit(module, path=None, callbacks=(), ours=True, loader=None, validation=None, **options):
    """Also the warnings, and then an "unchecked" verdict that has a note."""
    with ranks.heard() as warnings, contextlib.redirect_stderr(io.StringIO()) as output:
        callbacks = [*callbacks, *[RNGCheckpoint()] * ours]
        trainer = cases.make_trainer(pl, 1, ".", callbacks=callbacks, **{"max_epochs": 4 if path else 2, **options})
        trainer.fit(module, loader or DataLoader(torch.ones(4, 4), 2), validation, ckpt_path=path)
    return trainer, warnings + re.findall(r"unchecked .* Note: .*", output.getvalue())


def last(trainer):
    return trainer.checkpoint_callback.best_model_path


class Tiny(pl.LightningModule):
    def __init__(self, **attributes):
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Linear(4, 1)
        vars(self).update(attributes)

    def training_step(self, batch, _):
        self.change()
        return self.net(batch).pow(2).mean()

    def change(self):
        pass

    def validation_step(self, batch, _):
        self.log("val", self.net(batch).pow(2).mean())

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_small_lists_and_tensors_come_back_although_they_are_named_as_caches():
    class Collecting(Tiny):
        def change(self):
            self.cached_losses.append(torch.ones(1))
            self.feature_cache += 1

    def make():
        return Collecting(cached_losses=[], feature_cache=torch.zeros(8))

    def job():
        first, warnings = fit(make())
        module = make()
        assert fit(module, last(first), max_epochs=2)[1] == warnings == []
        assert len(module.cached_losses) == module.feature_cache[0] == 4

    ranks.alone(job)


def test_paths_and_caches_come_back_and_a_flag_stays_with_its_handle():
    class Busy(Tiny):
        def change(self):
            self.tic, self.path, self.count = time.time(), f"shards/{self.count}", self.count + 1
            self.cache[self.count] = np.full(1 << 18, self.count)
            if not self.opened:
                self.opened, self.file = True, open(os.devnull, "w")  # noqa: SIM115
            self.file.write("")

    def make():
        return Busy(tic=0.0, path="", count=0, cache={}, opened=False, file=None)

    def job():
        first, warnings = fit(make())
        module, before = make(), time.time()
        (verdict,) = fit(module, last(first), max_epochs=2)[1]
        assert warnings == [] and verdict.startswith("unchecked") and "has changed module.opened," in verdict
        assert (module.count, module.path, module.cache[4][-1], module.opened) == (4, "shards/3", 4, False)
        assert first.lightning_module.tic < module.tic < time.time() and module.tic > before - 1

    ranks.alone(job)


@pytest.mark.parametrize("value", [lambda: iter(range(9)), lambda: [np.array([None, 1])], lambda: {1: lambda: 2}])
def test_iterators_arrays_of_objects_and_new_functions_come_back(value):
    class Holding(Tiny):
        def change(self):
            self.thing = value()

    def job():
        first, at_save = fit(Holding(), max_epochs=1)
        module = Holding()
        assert fit(module, last(first), max_epochs=1)[1] == at_save == []
        assert [type(each) for each in module.thing] == [type(each) for each in value()]

    ranks.alone(job)


def test_what_cannot_be_opened_is_named_at_the_save_and_at_the_resume():
    class Holding(Tiny):
        def change(self):
            self.rows = sqlite3.connect(":memory:").execute("select 1")

    def job():
        first, (at_save,) = fit(Holding(), max_epochs=1)
        at_resume = fit(Holding(), last(first), max_epochs=1)[1][0]
        assert "[unseen] the state of module.rows, a Cursor" in at_save
        assert "not exact" in at_resume and "[objects] training has changed module.rows" in at_resume

    ranks.alone(job)


# ---- What the user changed wins.


class Freezing(Tiny):
    def on_train_epoch_start(self):
        self.net.bias.requires_grad_(not (self.freezes and self.current_epoch))


class Annealing(Tiny):
    def change(self):
        self.beta, self.count = self.beta + 0.25, self.count + 1


class Planning(Tiny):
    def on_fit_start(self):
        self.total = self.trainer.max_epochs


class Logging(Tiny):
    def change(self):
        self.log("x", 1.0, **self.how)


class Scored(Tiny):
    def __init__(self, classes):
        import torchmetrics

        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=classes, average="macro")

    def change(self):
        self.accuracy(torch.zeros(4).long(), torch.zeros(4).long())
        self.log("accuracy", self.accuracy, on_epoch=True)


class Plateau(Tiny):
    def change(self):
        self.log("other", 1.0)

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": plateau, "monitor": "other"}}


class NewRate(Tiny):
    def on_train_start(self):
        self.trainer.optimizers[0].param_groups[0]["lr"] = 0.05


class Restarting(Tiny):
    def on_load_checkpoint(self, checkpoint):
        del checkpoint["loops"]
        checkpoint["epoch"] = checkpoint["global_step"] = 0


class Seeded(torch.utils.data.Dataset):
    def __init__(self, seed):
        self.seed = seed

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return torch.rand(4, generator=torch.Generator().manual_seed(100 * self.seed + index))


def _validated(**options):
    return {"validation": DataLoader(torch.ones(2, 4)), **options}


def _stopping(**options):
    return _validated(max_epochs=6, callbacks=[stock.EarlyStopping("val", **options)])


STAGES = {
    "frozen layers": lambda: ((Freezing(freezes=True), {}), (Freezing(freezes=False), {})),
    "a loss weight": lambda: ((Annealing(beta=0.0, count=0), {}), (Annealing(beta=5.0, count=9), {})),
    "what the set-up derives from the limits": lambda: ((Planning(), {}), (Planning(), {})),
    "a dataset's seed": lambda: (
        (Tiny(), {"loader": DataLoader(Seeded(1))}),
        (Tiny(), {"loader": DataLoader(Seeded(2))}),
    ),
    "patience": lambda: ((Tiny(), _stopping(min_delta=9, patience=1)), (Tiny(), _stopping(patience=50))),
    "an argument of self.log": lambda: ((Logging(how={}), {}), (Logging(how={"on_epoch": True}), {})),
    "no validation": lambda: ((Tiny(), _validated()), (Tiny(), {})),
    "num_classes": lambda: ((Scored(3), {}), (Scored(5), {})),
    "a plateau's metric": lambda: ((Tiny(), {}), (Plateau(), {})),
    "a new hook sets the rate": lambda: ((Tiny(), {}), (NewRate(), {})),
    "the progress is dropped": lambda: ((Tiny(), {}), (Restarting(), {})),
}


@pytest.mark.parametrize("name", STAGES)
def test_a_second_stage_is_as_in_plain_lightning(name):
    def job(ours):
        (first, options), (second, then) = STAGES[name]()
        path = last(fit(first, ours=ours, default_root_dir=str(ours), **options)[0])
        trainer, warnings = fit(second, path, ours=ours, default_root_dir=str(ours), **then)
        numbers = {key: value for key, value in vars(second).items() if type(value) in (int, float)}
        return (trainer.global_step, numbers, [(p.tolist(), p.requires_grad) for p in second.parameters()]), warnings

    (plain, _), (ours, warnings) = ranks.alone(job, False), ranks.alone(job, True)
    assert ours == plain
    assert name == "an argument of self.log" or any("new run from a checkpoint" in each for each in warnings)


def test_a_run_that_is_extended_is_not_called_inexact():
    def job():
        return fit(Tiny(epochs=4), last(fit(Tiny(epochs=2))[0]))[1]

    (line,) = ranks.alone(job)
    assert line.startswith("unchecked") and "[changed] module.epochs differs" in line


def test_beside_a_changed_value_the_others_come_back():
    def job():
        module = Annealing(beta=5.0, count=0)
        fit(module, last(fit(Annealing(beta=0.0, count=0))[0]), max_epochs=2)
        return module.beta, module.count

    assert ranks.alone(job) == (5.0, 4)


@pytest.mark.parametrize(("site_default", "runs"), [("1", 3), ("", 1)])
def test_seeds_from_another_jobs_checkpoint_follow_it_only_if_the_user_asked(site_default, runs):
    def job(seed, path):
        module = Tiny()
        torch.manual_seed(seed)
        return last(fit(module, path, default_root_dir=str(seed))[0]), torch.rand(1).item()

    def environment(number):
        return ranks.CHECKED | {"RNGCKPT_SITE_DEFAULT": site_default, "SLURM_JOB_ID": str(number)}

    path, _ = ranks.alone(job, 0, None, environment=environment(1))
    assert len({ranks.alone(job, seed, path, environment=environment(seed + 1))[1] for seed in (1, 2, 3)}) == runs


def test_a_callbacks_tensors_stay_on_their_device():
    class Far(torch.Tensor):
        """It stands for a tensor on a GPU."""

        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            if function is torch.Tensor.to and "cpu" in args[1:]:
                return args[0].as_subclass(torch.Tensor).clone()
            return super().__torch_function__(function, types, args, kwargs or {})

    class Average(pl.Callback):
        mean = torch.zeros(1)

        def state_dict(self):
            return {"mean": self.mean}

        def load_state_dict(self, state):
            self.mean = state["mean"]

        def on_save_checkpoint(self, trainer, module, checkpoint):
            checkpoint["callbacks"][self.state_key] = {"mean": self.mean.to("cpu")}

        def on_train_start(self, *_):
            self.mean = self.mean.as_subclass(Far)

        def on_train_epoch_start(self, *_):
            self.mean += 1

        def on_train_batch_end(self, *_):
            assert type(self.mean) is Far

    def job():
        saver, average = stock.ModelCheckpoint("all", "{step}", every_n_train_steps=1, save_top_k=-1), Average()
        Average.mean = torch.zeros(1)
        fit(Tiny(), callbacks=[Average(), saver], max_epochs=1)
        fit(Tiny(), "all/step=1.ckpt", [average], max_epochs=1)
        return average.mean.item()

    assert ranks.alone(job) == 1
