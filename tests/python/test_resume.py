"""A script that is killed and started again, with no ckpt_path, finds its own checkpoints and no others.

Each start is a set of forked ranks. test_start.py covers what needs a new interpreter, and tests/cluster/resume.bats
what needs Slurm.
"""

import contextlib
import errno
import io
import itertools
import os
import random
import resource
import signal
import sys
import threading
import time
import types
from pathlib import Path
from typing import NamedTuple

import pytest
import pytorch_lightning as pl
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Subset

import cases
import datasets_that_draw as data
import ranks
from rngckpt._base import memory
from rngckpt._runs import launch
from rngckpt.lightning import RNGCheckpoint

STEPS = 12  # three epochs


class Start(NamedTuple):
    result: object  # None if it did not get to the end
    steps: int  # that it trained
    said: list
    status: object


def world():
    """What happens to this start. It is kept outside the script, of whose state it is no part."""
    return vars(sys).setdefault("world", types.SimpleNamespace(steps=0))


def tick():
    world().steps += 1
    if world().steps != world().stop_at:
        return
    if world().number == signal.SIGKILL:
        raise ranks.Killed
    if not dist.is_initialized() or dist.get_rank() == 1:
        os.killpg(0, world().number)  # as Slurm does: the workers too


class Model(pl.LightningModule):
    def __init__(self, weight=1.0):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.Dropout(0.3), torch.nn.Linear(8, 1))
        self.weight = weight

    def setup(self, stage):
        data.seed_all(torch.initial_seed() + 1000 * self.global_rank)

    def training_step(self, batch, batch_idx):
        tick()
        return self.weight * self.net(batch.float()).pow(2).mean()

    def validation_step(self, batch, batch_idx):
        self.log("val", torch.tensor([3.0, 1.0, 4.0, 2.0, 5.0][self.current_epoch]) + 0 * data.noise())

    def test_step(self, batch, batch_idx):
        pass

    def on_save_checkpoint(self, checkpoint):
        if os.environ.get("DRAWS_AT_SAVE"):
            checkpoint["name"] = random.random()

    def on_train_end(self):
        self.net[2].bias.data += torch.rand(1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Points(torch.utils.data.Dataset):
    def __len__(self):
        return 16

    def __getitem__(self, index):
        return torch.rand(4) + index + random.random()


def fit(seed=0, weight=1.0, callbacks=(), path=None, indices=range(8), workers=0, before=None, **options):
    """By default it saves after each epoch, into a folder named by the clock."""
    data.seed_all(seed)
    size = dist.get_world_size() if dist.is_initialized() else 1
    model, folder = Model(weight), options.pop("folder", f"out/{time.time_ns()}")
    trainer = cases.make_trainer(
        pl, size, folder, callbacks=[*callbacks, *[RNGCheckpoint()] * world().ours], **{"max_epochs": 3, **options}
    )
    if before:
        before(trainer)
    loader = DataLoader(Subset(Points(), list(indices)), 2 // size, shuffle=True, num_workers=workers)
    trainer.fit(model, loader, DataLoader(Subset(Points(), range(4)), 1), ckpt_path=path)
    return trainer


def seen(trainer):
    """What the code after a fit can see."""
    weights = [each.tolist() for each in trainer.lightning_module.parameters()]
    return weights, trainer.global_step, float(trainer.callback_metrics["val"]), data.noise()


def script(**options):
    return lambda: seen(fit(**options))


def start(function, stop_at=None, number=signal.SIGKILL, size=1, ours=True, argv=(), **variables):
    def on_rank(_rank):
        world().stop_at, world().number, world().ours, sys.argv = stop_at, number, ours, [__file__, *argv]
        result = status = None
        with contextlib.redirect_stderr(io.StringIO()) as output, ranks.heard() as warnings:
            try:
                result = function()
                if ours and launch._State.claim:
                    launch._end()
            except SystemExit as stop:
                status = stop.code
            except ranks.Killed:
                status = "killed"
        lines = [line for line in output.getvalue().splitlines() if line.startswith("rng-ckpt: ")]
        lines = [line for line in lines if not line.startswith("rng-ckpt: resumed from")]  # a bad one is a warning too
        return Start(result, world().steps, [each.removeprefix("rng-ckpt: ") for each in warnings + lines], status)

    environment = {"RNGCKPT_DIR": os.path.abspath("job"), "RNGCKPT_STOP_INTERVAL": "0.000001", **variables}
    starts = ranks.run(size, on_rank, environment=environment)
    results = [each.result for each in starts]
    return starts[0]._replace(result=results if all(results) else None, said=[s for each in starts for s in each.said])


def uninterrupted(function, **options):
    os.mkdir("plain")
    with ranks.inside("plain"):
        return start(function, ours=False, **options).result


def assert_says(outcome, *parts):
    assert len(outcome.said) == len(parts), outcome.said
    assert all(part in line for part, line in zip(parts, outcome.said)), outcome.said


def own_checkpoints():
    return list(Path("job/periodic").glob("*"))


@pytest.mark.parametrize("size", [1, 2])
def test_a_fit_goes_on_from_its_newest_checkpoint(size):
    expected = uninterrupted(script(), size=size)
    assert size == 1 or expected[0] != expected[1]
    assert_says(start(script(), 6, size=size))
    assert start(script(), 6, size=size).steps == 6
    last = start(script(), size=size)
    assert (last.result, last.steps) == (expected, 4)
    assert_says(last, "epoch=1-step=8.ckpt (step 8)")
    start(script(folder="control"), 6, size=size, ours=False)
    control = start(script(path="control/checkpoints/epoch=0-step=4.ckpt"), size=size, ours=False)
    assert control.steps == 8
    assert control.result != expected


@pytest.mark.parametrize("variables", [{"RNGCKPT_RESUME": "never"}, {"RNGCKPT_SITE_DEFAULT": "1"}])
def test_it_is_off_unless_asked_for(variables):
    start(script(), 6, RNGCKPT_EVERY="0.000001", **variables)
    assert start(script(), **variables).steps == STEPS
    assert own_checkpoints() == []


@pytest.mark.parametrize("variable", ["RNGCKPT_RESUME", "RNGCKPT_EVERY"])
def test_a_bad_setting_is_named_and_costs_no_job(variable):
    outcome = start(script(), **{variable: "-1"})
    assert outcome.result == uninterrupted(script())
    assert_says(outcome, f'{variable} is "-1"')


def _flip_a_weight(path):
    content = bytearray(path.read_bytes())
    content[content.index(torch.load(path)["state_dict"]["net.0.weight"].numpy().tobytes())] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    "damage", [_flip_a_weight, lambda path: os.truncate(path, 9000), lambda path: os.truncate(path, 0)]
)
@pytest.mark.full
def test_a_damaged_checkpoint_is_passed_over_aloud(damage):
    def keeping_all():
        return seen(fit(callbacks=[pl.callbacks.ModelCheckpoint("all", "{step}", save_top_k=-1)]))

    start(keeping_all, 10)
    damage(Path("all/step=8.ckpt"))
    resumed = start(keeping_all)
    assert (resumed.result, resumed.steps) == (uninterrupted(keeping_all), 8)
    assert_says(resumed, "going back to step 4", "resuming from")


class SavingOthers(pl.Callback):
    def on_train_batch_end(self, trainer, module, *_):
        module.net[0].bias.data.neg_()
        trainer.save_checkpoint("averaged.ckpt")
        module.net[0].bias.data.neg_()


class SavingWithinAStep(pl.Callback):
    def on_after_backward(self, trainer, module):
        trainer.save_checkpoint("within.ckpt")


@pytest.mark.parametrize("callback", [SavingOthers, SavingWithinAStep])
@pytest.mark.full
def test_a_checkpoint_that_would_not_be_exact_is_not_chosen(callback):
    start(script(callbacks=[callback()]), 7)
    assert start(script(callbacks=[callback()]))[:2] == (uninterrupted(script()), 8)


def test_when_all_are_lost_it_starts_again_and_says_so():
    start(script(), 10)
    _flip_a_weight(next(Path("out").glob("*/*/*.ckpt")))
    again = start(script())
    assert (again.result, again.steps) == (uninterrupted(script()), STEPS)
    assert_says(again, "no checkpoint of this run is left")


@pytest.mark.full
def test_the_same_ckpt_path_gives_way_and_a_changed_one_is_obeyed():
    start(lambda: fit(max_epochs=1).save_checkpoint("pretrained.ckpt"), ours=False)
    start(lambda: fit(max_epochs=2).save_checkpoint("other.ckpt"), ours=False)
    tuning = script(path=os.path.abspath("pretrained.ckpt"), max_epochs=4)
    start(tuning, 10)
    obeyed = start(script(path="other.ckpt", max_epochs=4), 100)
    assert obeyed.steps == 8
    assert_says(obeyed, "saved without rng-ckpt")
    resumed = start(tuning)
    assert (resumed.result, resumed.steps) == (uninterrupted(tuning), 4)


@pytest.mark.parametrize("relative", [False, True])
@pytest.mark.full
def test_checkpoints_go_on_in_the_first_starts_folder(relative):
    top = Path.cwd()

    def best_two():
        folder = Path(f"out/{time.time_ns()}").absolute()
        folder.mkdir(parents=True)
        os.chdir(folder if relative else ".")
        saver = pl.callbacks.ModelCheckpoint(None, "{epoch}", "val", save_top_k=2, save_last=True)
        logger = pl.loggers.CSVLogger("." if relative else folder)
        trainer = fit(callbacks=[saver], max_epochs=5, logger=logger)
        scores = {Path(path).name: float(score) for path, score in saver.best_k_models.items()}
        trainer.test(dataloaders=DataLoader(Points()), ckpt_path="best", verbose=False)
        scores["last"] = torch.load(Path(logger.log_dir, "checkpoints/last.ckpt"))["global_step"]
        return sorted(os.listdir(saver.dirpath)), scores, [each.tolist() for each in trainer.model.parameters()]

    expected = uninterrupted(best_two)
    assert expected[0][0] == ["epoch=1.ckpt", "epoch=3.ckpt", "last.ckpt"]
    start(best_two, 6)
    start(best_two, 6)
    assert start(best_two).result == expected
    assert len({each.resolve().parent for each in top.glob("out/**/*.ckpt")}) == 1
    assert start(best_two)[:2] == (expected, 0)


def three(**varied):
    """They save to one path in turn."""
    ((name, values),) = varied.items()

    def saver():
        return pl.callbacks.ModelCheckpoint("shared", "last", enable_version_counter=False)

    return lambda: [seen(fit(callbacks=[saver()], **{name: value})) for value in values]


SWEEPS = {"seed": (0, 1, 2), "weight": (1.0, -1.0, 0.0), "indices": (range(8), range(4, 12), range(8, 16))}


@pytest.mark.parametrize("name", SWEEPS)
@pytest.mark.full
def test_each_of_several_fits_resumes_its_own_even_if_the_script_skips_some(name):
    sweep = three(**{name: SWEEPS[name]})
    (expected,) = uninterrupted(sweep)
    assert len(set(map(repr, expected))) == 3
    start(sweep, STEPS + 2)  # the second has no checkpoint yet, and the shared file is the first's
    second = start(sweep, STEPS + 6)
    assert second.steps == STEPS + 6
    assert_says(second, "where this run had finished")
    skipping = start(three(**{name: SWEEPS[name][2:]}))
    assert (skipping.result, skipping.steps) == ([expected[2:]], 8)
    assert start(sweep)[:2] == ([expected], 0)


@pytest.mark.parametrize(
    ("first", "second", "word"),
    [
        ({"frozen": False}, {"frozen": True}, "the frozen parameters"),
        ({"layer": torch.nn.Tanh}, {"layer": torch.nn.ReLU}, "model.net"),
    ],
)
def test_a_fit_with_other_layers_is_not_taken_for_one_that_finished(first, second, word):
    def variant(frozen=False, layer=torch.nn.Identity):
        data.seed_all(0)
        model = Model()
        model.net[1], model.net[0].weight.requires_grad = layer(), not frozen
        cases.make_trainer(pl, 1, "out", callbacks=[RNGCheckpoint()], max_epochs=1).fit(model, DataLoader(Points(), 4))

    start(lambda: variant(**first))
    other = start(lambda: variant(**second))
    assert other.steps == 4 and word in other.said[0]


def test_a_fit_that_differs_is_not_taken_for_one_that_finished():
    start(script())
    other = start(script(weight=-1.0))
    assert other.steps == STEPS
    assert_says(other, "starting afresh: the nearest run on record differs in model.weight")


def test_a_second_stage_on_the_same_trainer_and_model():
    def stages():
        trainer = fit(max_epochs=1)
        first = seen(trainer)
        trainer.fit_loop.max_epochs = 3
        trainer.fit(trainer.lightning_module, DataLoader(Points(), 4, shuffle=True), DataLoader(Points(), 8))
        return first, seen(trainer)

    start(stages, 10)
    assert start(stages)[:2] == (uninterrupted(stages), 4)


class Converged(pl.Callback):
    def on_train_batch_end(self, trainer, *_):
        trainer.should_stop = trainer.global_step == 6


@pytest.mark.parametrize(
    "options",
    [
        lambda: {"max_steps": 6},
        lambda: {"callbacks": [Converged()]},
        lambda: {"callbacks": [pl.callbacks.EarlyStopping("val", patience=1)], "max_epochs": 5},
        lambda: {"enable_checkpointing": False, "workers": 1},
    ],
)
@pytest.mark.full
def test_a_finished_fit_returns_at_once_with_all_that_it_left(options):
    def once():
        return seen(fit(**options()))

    expected = uninterrupted(once)
    assert start(once).result == expected
    assert start(once)[:2] == start(once)[:2] == (expected, 0)


@pytest.mark.parametrize("monitor", ["val", None])
@pytest.mark.full
def test_the_code_after_a_finished_fit_never_reads_another_fits_best_checkpoint(monitor):
    def folds():
        found = []
        for weight in (1.0, -1.0):
            saver = pl.callbacks.ModelCheckpoint("out", "best", monitor=monitor, enable_version_counter=False)
            fit(weight=weight, callbacks=[saver])
            found.append(torch.load("out/best.ckpt", weights_only=False)["state_dict"]["net.0.bias"].tolist())
        return found

    (expected,) = uninterrupted(folds)
    start(folds, STEPS + 10)
    again = start(folds)
    assert again.result == [expected] and expected[0] != expected[1]
    assert again.steps == 4 and os.listdir("out") == ["best.ckpt"]


def test_a_fit_that_a_signal_cut_short_is_not_finished():
    def graceful(trainer):
        signal.signal(signal.SIGUSR2, lambda *_: setattr(trainer, "should_stop", True))

    assert start(script(before=graceful), 5, signal.SIGUSR2).steps < STEPS
    assert start(script(before=graceful)).result == uninterrupted(script())


@pytest.mark.full
def test_another_number_of_ranks_is_another_run():
    start(script(), 6, size=1)
    again = start(script(), size=2)
    assert_says(again, "world_size")
    assert again.steps == STEPS


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("name", ["periodic/*", "runs/*/1.json", "runs/*/1/1.json", "runs/*/1/1.saves"])
def test_a_run_that_had_saved_never_starts_again_in_silence(name, damage):
    unsaved = script(enable_checkpointing=False)
    start(unsaved, 4, RNGCKPT_EVERY="3steps")
    damage(next(Path("job").glob(name)))
    again = start(unsaved, 1)
    assert len(again.said) == 1 and again.said[0].startswith(("starting afresh", "no checkpoint of this run is left"))


def test_a_full_directory_does_not_keep_a_run_from_resuming():
    def without_room():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        resource.setrlimit(resource.RLIMIT_FSIZE, (0, limits[1]))
        try:
            return unsaved()
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    unsaved = script(enable_checkpointing=False)
    start(unsaved, 8, RNGCKPT_EVERY="3steps")
    assert start(without_room)[:2] == (uninterrupted(unsaved), 6)


def test_a_sweep_that_seeds_once_may_skip_what_it_has_done():
    def sweep(weights):
        def fits():
            data.seed_all(0)
            for weight in weights:
                model = Model(weight)
                trainer = cases.make_trainer(
                    pl, 1, f"out{weight}", callbacks=[RNGCheckpoint()] * world().ours, max_epochs=2
                )
                trainer.fit(model, DataLoader(Points(), 4))
            return [each.tolist() for each in model.parameters()]

        return fits

    expected = uninterrupted(sweep((1.0, -1.0)))
    start(sweep((1.0, -1.0)), 8 + 6)
    assert start(sweep((-1.0,)))[:2] == (expected, 4)


def test_a_damaged_record_of_runs_is_named_and_a_reformatted_one_is_read():
    start(script(), 6)
    record = Path("job/runs/default-0/1.json")
    record.write_bytes(b"\xef\xbb\xbf" + record.read_bytes().replace(b",", b",\r\n"))
    assert start(script(), 2).steps == 2
    assert_says(start(script(), 2), "resuming")
    record.write_text("{")
    assert_says(start(script()), f"starting afresh: cannot use {record.absolute()}")


@pytest.mark.parametrize("size", [1, 2])
def test_periodic_checkpoints_change_nothing_and_only_the_newest_is_kept(size):
    unsaved, variables = script(enable_checkpointing=False), {"DRAWS_AT_SAVE": "1", "size": size}
    start(unsaved, 7, RNGCKPT_EVERY="0.000001", **variables)
    assert len(own_checkpoints()) == 1
    resumed = start(unsaved, RNGCKPT_EVERY="0.000001", **variables)
    assert (resumed.result, resumed.steps) == (uninterrupted(unsaved, **variables), 6)
    assert len(own_checkpoints()) == 1


def test_periodic_checkpoints_can_go_by_steps():
    unsaved = script(enable_checkpointing=False)
    start(unsaved, 8, size=2, RNGCKPT_EVERY="3steps")
    resumed = start(unsaved, size=2, RNGCKPT_EVERY="3steps")
    assert (resumed.result, resumed.steps) == (uninterrupted(unsaved, size=2), 6)


@pytest.mark.parametrize(("every", "stop_at"), [("0", None), ("600", 11)])
def test_none_is_written_before_it_is_due(every, stop_at):
    start(script(enable_checkpointing=False), stop_at, RNGCKPT_EVERY=every)
    assert own_checkpoints() == []


def test_a_full_disk_costs_one_warning():
    def on_a_full_disk():
        def refuse(*_):
            raise OSError(errno.ENOSPC, "No space left on device")

        torch.save = refuse
        return seen(fit(enable_checkpointing=False))

    outcome = start(on_a_full_disk, size=2, RNGCKPT_EVERY="0.000001")
    assert outcome.result == uninterrupted(on_a_full_disk, size=2)
    assert_says(outcome, "No space left")
    assert own_checkpoints() == []


@pytest.mark.parametrize("is_short", [False, True])
def test_a_periodic_save_holds_its_own_step_while_training_goes_on_and_a_failed_one_leaves_it(is_short):
    def on_a_slow_disk_that_fills():
        save, threads = torch.save, []

        def slowly(checkpoint, file):
            threads.append(threading.current_thread())
            Path("blocked").write_text(str(threads[0] is threading.main_thread()))
            while not is_short and world().steps == checkpoint["global_step"]:
                time.sleep(0.01)
            save(checkpoint, file)
            if threads[1:]:
                raise OSError(errno.ENOSPC, "No space left on device")

        torch.save = slowly if world().stop_at else save
        if is_short:
            memory.available = lambda: 1000
        return seen(fit(enable_checkpointing=False))

    assert_says(start(on_a_slow_disk_that_fills, 11, RNGCKPT_EVERY="3steps"), "No space left")
    assert Path("blocked").read_text() == str(is_short)
    assert start(on_a_slow_disk_that_fills)[:2] == (uninterrupted(on_a_slow_disk_that_fills), STEPS - 3)


def test_a_directory_that_cannot_be_made_costs_no_job():
    Path("job").touch()
    outcome = start(script(enable_checkpointing=False))
    assert outcome.result == uninterrupted(script())
    assert_says(outcome, "will not resume by itself")


@pytest.mark.parametrize(("size", "step", "beyond", "workers"), [(1, 2, 4, 2), (2, 7, 8, 0), (1, 12, 12, 0)])
def test_sigterm_leaves_a_checkpoint_and_a_status_that_is_not_success(size, step, beyond, workers):
    unsaved = script(enable_checkpointing=False, workers=workers)
    stopped = start(unsaved, step, signal.SIGTERM, size)
    assert (stopped.status, stopped.steps, stopped.said) == (128 + signal.SIGTERM, beyond, [])
    assert start(unsaved, size=size)[:2] == (uninterrupted(unsaved, size=size), STEPS - step)


def test_a_flag_that_a_handler_of_sigterm_sets_is_seen_by_the_scripts_hooks():
    flags = []

    class Seeing(pl.Callback):
        def on_train_batch_end(self, *_):
            Path("seen").write_text(str(len(flags)))

    flagging = script(callbacks=[Seeing()], before=lambda _: signal.signal(signal.SIGTERM, lambda *_: flags.append(1)))
    assert start(flagging, 2, signal.SIGTERM).status == 128 + signal.SIGTERM
    assert Path("seen").read_text() == "1"
    assert start(flagging)[:2] == (uninterrupted(script()), STEPS - 3)


@pytest.mark.parametrize(("number", "size", "resume"), [(signal.SIGUSR2, 2, "auto"), (signal.SIGUSR1, 1, "never")])
@pytest.mark.full
def test_a_handler_of_the_scripts_own_saves_between_two_steps(number, size, resume):
    def install(trainer):
        signal.signal(number, lambda *_: (trainer.save_checkpoint("last.ckpt"), sys.exit(3)))

    def saving():
        return seen(fit(before=install, workers=1, path="last.ckpt" if os.path.exists("last.ckpt") else None))

    assert start(saving, 6, number, size, RNGCKPT_RESUME=resume)[2:] == ([], 3)
    assert start(saving, size=size, RNGCKPT_RESUME=resume)[:3] == (uninterrupted(saving, size=size), 6, [])


def test_a_handler_that_returns_changes_nothing_and_is_the_scripts_again_after_the_fit():
    def counting():
        calls = itertools.count()
        signal.signal(signal.SIGUSR2, handler := lambda *_: next(calls))
        return seen(fit()), next(calls), signal.getsignal(signal.SIGUSR2) is handler

    assert start(counting, 4, signal.SIGUSR2).result == uninterrupted(counting, stop_at=4, number=signal.SIGUSR2)
