"""What the Lightning callback does besides an ordinary resume: its file, its refusals, and what it leaves alone."""

import dataclasses
import json
import os
import subprocess
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch
from pytorch_lightning.tuner import Tuner
from torch.utils.data import DataLoader

import cases
import datasets_that_draw as data
import ranks
import rngckpt
from cases import Case
from rngckpt._torch.model.buckets import BucketLayout
from rngckpt.lightning import RNGCheckpoint

STEPS = Case(saves=("steps",))
MIDDLE = "whole/00-002-steps.ckpt"


def ours(_pl):
    return [RNGCheckpoint()]


def train(case, into, checkpoint=None, callbacks=ours, environment=None, **options):
    """Every rank's result, or the text of its error."""

    def job(_rank):
        try:
            return cases.train(case, callbacks, Path(into).absolute(), checkpoint, **options)
        except rngckpt.Error as error:
            return str(error)

    return ranks.run(case.ranks, job, environment=environment)


def edit(path, change):
    checkpoint = torch.load(path, weights_only=True)
    change(checkpoint)
    torch.save(checkpoint, path)


def module(case=STEPS, rank=0):
    data.seed_all(rank)
    return cases.module_class(pl, case, rank, [])()


def test_the_manifest_is_inside_the_checkpoint_where_the_cli_finds_it():
    train(dataclasses.replace(STEPS, ranks=2, epochs=1), "whole", environment={"RNGCKPT_DIR": "job"})
    assert sorted(os.listdir("whole")) == [f"00-00{step}-steps.ckpt" for step in (1, 2, 3)]
    text = torch.load(MIDDLE, weights_only=True)["rng_ckpt"]
    manifest = json.loads(text)
    assert (manifest["step"], manifest["world_size"]) == (2, 2)
    assert {"torch.cpu", "module.rng"} <= set(manifest["ranks"][1]["states"])
    assert json.loads(subprocess.check_output(["rng-ckpt", "export", MIDDLE])) == manifest
    assert os.path.abspath("whole/00-003-steps.ckpt") in subprocess.check_output(
        ["rng-ckpt", "latest", "job"], text=True
    )


def test_plain_lightning_still_resumes_from_it():
    train(STEPS, "whole")
    (resumed,) = train(STEPS, "resumed", MIDDLE, lambda _: [])
    assert resumed.start == 2
    assert len(resumed.losses) in (4, 5)  # Lightning 2.2 repeats a batch


def test_a_checkpoint_made_without_it_loads_with_one_warning():
    case = dataclasses.replace(STEPS, ranks=2)
    train(case, "whole", callbacks=lambda _: [])
    first, second = train(case, "resumed", MIDDLE)
    assert ["without rng-ckpt" in text for text in first.warnings + second.warnings] == [True]


def _flip_a_state(checkpoint):
    manifest = json.loads(checkpoint["rng_ckpt"])
    state = manifest["ranks"][1]["states"]["torch.cpu"]
    state["data"] = ("B" if state["data"][0] == "A" else "A") + state["data"][1:]
    checkpoint["rng_ckpt"] = json.dumps(manifest)


def _flip_the_gradients(checkpoint):
    for value in checkpoint["rng_ckpt_data"].values():
        value[-1] ^= 1


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (_flip_a_state, "damaged"),
        (_flip_the_gradients, "missing or damaged"),
        (lambda checkpoint: checkpoint.update(global_step=7), "step"),
        (lambda checkpoint: checkpoint.update(rng_ckpt=5), "on_train_batch_end.ckpt"),
    ],
)
@pytest.mark.full
def test_damage_fails_every_rank_unless_the_user_asks_to_go_on(damage, cause):
    case, path = (
        Case(ranks=2, saves=("on_train_batch_end",), accumulate=2, epochs=1),
        "whole/00-001-on_train_batch_end.ckpt",
    )
    train(case, "whole")
    edit(path, damage)
    assert [cause in text for text in train(case, "refused", path)] == [True, True]
    first, _ = train(case, "resumed", path, environment={"RNGCKPT_ON_MISMATCH": "warn"})
    assert [cause in text for text in first.warnings] == [True]


@pytest.mark.full
def test_another_world_size_is_refused_or_resized_on_request():
    two, three = (Case(saves=("epochs",), ranks=size) for size in (2, 3))
    train(two, "whole")
    path = "whole/00-003-epochs.ckpt"
    assert ["saved by 2 ranks" in text for text in train(three, "refused", path)] == [True] * 3
    grown, again = (train(three, into, path, environment={"RNGCKPT_RESIZE": "1"}) for into in ("grown", "again"))
    assert grown == again
    assert ["no longer the same run" in text for each in grown for text in each.warnings] == [True, False]
    assert "not exact: step 3, rank 0: the number of ranks has changed" in grown[0].warnings[1]
    states = [rank["states"] for rank in json.loads(torch.load("grown/01-006-epochs.ckpt")["rng_ckpt"])["ranks"]]
    for name in ("torch.cpu", "numpy.global", "python.random", "module.rng"):
        assert len({rank[name]["data"] for rank in states}) == 3


@pytest.mark.full
def test_validate_test_predict_and_fine_tuning_restore_nothing_at_any_size():
    case = Case(saves=("steps",), validate=1.0)
    train(dataclasses.replace(case, ranks=2), "whole")

    def job(callbacks):
        model = module(case)
        model.test_step = model.predict_step = lambda batch, _index=0: model.loss(batch)
        loader = DataLoader(data.Noisy(4), 2)
        with ranks.heard() as texts:
            trainer = cases.make_trainer(pl, 1, "out", callbacks=callbacks, max_epochs=1, enable_checkpointing=False)
            results = [call(model, loader, MIDDLE, False) for call in (trainer.validate, trainer.test)]
            results.append(trainer.predict(model, loader, ckpt_path=MIDDLE))
            trainer.fit(tuned := type(model).load_from_checkpoint(MIDDLE))
        return cases.digest(results, tuned.state_dict()), texts

    assert ranks.alone(job, [RNGCheckpoint()]) == ranks.alone(job, [])


@pytest.mark.full
def test_the_tuner_and_several_fits_go_as_without_it():
    def job(callbacks):
        model = module()
        model.lr, model.batch_size = 0.1, 2
        with ranks.heard() as texts:
            trainer = cases.make_trainer(pl, 1, "out", callbacks=callbacks, max_epochs=1)
            rates = Tuner(trainer).lr_find(model, num_training=4).results
            size = Tuner(trainer).scale_batch_size(model, max_trials=1)
            trainer.fit(model)
            trainer.fit_loop.max_epochs = 2
            trainer.fit(model)
            finder = pl.callbacks.LearningRateFinder(num_training_steps=4)
            cases.make_trainer(pl, 1, "out", callbacks=[*callbacks, finder], max_epochs=1).fit(model)
        return cases.digest(rates, size, model.state_dict(), data.noise()), texts

    assert ranks.alone(job, [RNGCheckpoint()]) == ranks.alone(job, [])


class Stopper(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 4


class SaveAtTheEnd(pl.Callback):
    def teardown(self, trainer, *_, **__):
        trainer.save_checkpoint("final.ckpt")


@pytest.mark.parametrize(
    "limit",
    [{"max_epochs": 1}, {"max_steps": 4}, {"max_steps": 3}, {"callbacks": lambda _: [RNGCheckpoint(), Stopper()]}],
    ids=["max_epochs", "max_steps", "max_steps at an epoch's end", "should_stop"],
)
@pytest.mark.full
def test_a_finished_run_goes_on_as_a_longer_one_would_have(limit):
    case = Case(saves=("epochs",), workers=2, persistent=True, scheduler="summed")
    (whole,) = train(case, "whole")
    callbacks = limit.get("callbacks", ours)
    train(case, "short", **{**limit, "callbacks": lambda pl: [*callbacks(pl), SaveAtTheEnd()]})
    for path in ("final.ckpt", max(Path("short").iterdir())):
        (resumed,) = train(case, "resumed", path)
        assert resumed.digest == whole.digest
        assert not resumed.warnings


def test_a_finished_run_that_is_started_again_trains_no_more():
    (whole,) = train(STEPS, "whole", callbacks=lambda pl: [*ours(pl), SaveAtTheEnd()], max_steps=4)
    (again,) = train(STEPS, "again", "final.ckpt", max_steps=4)
    assert (again.digest, again.losses) == (whole.digest, whole.losses)  # the list is restored, and has not grown


@pytest.mark.parametrize("bar", ["TQDMProgressBar", pytest.param("RichProgressBar", marks=pytest.mark.newest)])
@pytest.mark.full
def test_progress_bars_and_loggers_follow_a_resume_from_anywhere(bar):
    def job():
        case = Case(saves=(*cases.HOOKS, "steps"), validate=2, batches=2, hooks=True)

        def run(into, checkpoint=None):
            def callbacks(_pl):
                return [RNGCheckpoint(), pl.callbacks.LearningRateMonitor(), getattr(pl.callbacks, bar)()]

            options = {"enable_progress_bar": True, "logger": pl.loggers.CSVLogger("logs"), "log_every_n_steps": 1}
            return cases.train(case, callbacks, Path(into), checkpoint, **options)

        whole = run("whole")
        return {cases.same(run("resumed", path), whole) for path in Path("whole").glob("00-*")}

    assert ranks.alone(job) == {True}


def _saving_from(hook, then=lambda: None):
    def save(_self, trainer, *_):
        if not os.path.exists("odd.ckpt"):
            trainer.save_checkpoint("odd.ckpt")
            then()

    return lambda _pl: [RNGCheckpoint(), type("Odd", (pl.Callback,), {hook: save})()]


@pytest.mark.parametrize("hook", ["on_after_backward", "on_validation_batch_end"])
@pytest.mark.full
def test_a_save_from_inside_a_step_says_so_then_and_at_the_resume(hook):
    case = Case(saves=(), validate=1.0)
    (whole,) = train(case, "whole", callbacks=_saving_from(hook))
    (resumed,) = train(case, "resumed", "odd.ckpt")
    for result in (whole, resumed):
        assert ["cannot be taken up again" in text for text in result.warnings] == [True]


def test_a_save_before_the_first_step_is_exact():
    case = Case(saves=(), workers=2)
    (whole,) = train(case, "whole", callbacks=_saving_from("on_train_start"))
    (resumed,) = train(case, "resumed", "odd.ckpt", lambda pl: [*ours(pl), Reseeding()])
    assert resumed == whole


class Reseeding(pl.Callback):
    def on_train_start(self, *_):
        data.seed_all(5)


def test_seeding_as_training_starts_does_not_undo_the_restore():
    (whole,) = train(STEPS, "whole")
    assert cases.same(train(STEPS, "resumed", MIDDLE, lambda pl: [*ours(pl), Reseeding()])[0], whole)


def test_a_hook_that_draws_after_it_saves_is_named():
    (whole,) = train(Case(saves=()), "whole", callbacks=_saving_from("on_train_batch_end", data.noise))
    assert ["Odd.on_train_batch_end draws" in text for text in whole.warnings] == [True]


def test_a_save_on_an_exception_is_written_and_marked():
    def crash(*_):
        raise ZeroDivisionError

    def job():
        crasher = type("Crasher", (pl.Callback,), {"on_train_epoch_end": crash})()
        callbacks = [pl.callbacks.OnExceptionCheckpoint(".", "crash"), crasher, RNGCheckpoint()]
        with ranks.heard() as texts, pytest.raises(ZeroDivisionError):
            cases.make_trainer(pl, 1, "out", callbacks=callbacks).fit(module())
        return texts

    assert ["on an exception" in text for text in ranks.alone(job)] == [True]
    assert ["on an exception" in text for text in train(STEPS, "resumed", "crash.ckpt")[0].warnings] == [True]


def test_a_rank_that_cannot_be_read_costs_no_checkpoint():
    class Unreadable:
        def __init__(self, rank):
            self.state_dict = self.load_state_dict = lambda: 1 / rank

    def job(rank):
        rngckpt.register("odd", Unreadable(1 - rank))
        return cases.train(Case(ranks=2, saves=("epochs",), epochs=1), ours, Path("whole")).warnings

    assert ['"odd"' in text for text in ranks.run(2, job)[0]] == [True]
    assert torch.load("whole/00-003-epochs.ckpt")["global_step"] == 3


def test_a_rank_that_comes_too_late_costs_no_checkpoint():
    class Late(pl.Callback):
        def on_save_checkpoint(self, trainer, *_):
            while trainer.global_rank and not os.path.exists("whole/00-003-epochs.ckpt"):
                time.sleep(0.01)

    case = Case(ranks=2, saves=("epochs",), epochs=1)
    first, _ = train(case, "whole", None, lambda pl: [Late(), *ours(pl)], {"RNGCKPT_TIMEOUT": "0.5"})
    assert ["RNGCKPT_TIMEOUT" in text for text in first.warnings] == [True]
    assert ["RNGCKPT_TIMEOUT" in text for text in train(case, "resumed", "whole/00-003-epochs.ckpt")[0].warnings] == [
        True
    ]


def test_a_weights_only_checkpoint_is_left_alone_and_two_callbacks_are_one():
    def job():
        trainer = cases.make_trainer(pl, 1, "out", callbacks=[RNGCheckpoint(), RNGCheckpoint()], max_epochs=1)
        trainer.fit(module())
        trainer.save_checkpoint("weights.ckpt", weights_only=True)
        return sum(isinstance(each, RNGCheckpoint) for each in trainer.callbacks), "run" in vars(trainer.fit_loop)

    assert ranks.alone(job) == (1, False)
    assert "rng_ckpt" not in torch.load("weights.ckpt")


def test_the_bucket_layout_is_what_makes_three_ranks_exact():
    def job(_rank):
        BucketLayout.restore = lambda *_: None
        return cases.check_here(Case(ranks=3, saves=("epochs",)), ours, "all", lambda paths: paths[:1])[1]

    assert not cases.merged(ranks.run(3, job))[0].exact


@pytest.mark.full
def test_a_static_graph_on_three_ranks_is_a_risk():
    strategy = pl.strategies.DDPStrategy(static_graph=True)
    first, *_ = train(Case(ranks=3, saves=("epochs",), epochs=1), "whole", strategy=strategy)
    assert ["static_graph" in text for text in first.warnings] == [True]
