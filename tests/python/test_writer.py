"""Lightning's write of a local checkpoint leaves the old file or the new one, whatever happens to it."""

import itertools
import os
import resource
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import pytorch_lightning as pl
import torch

import cases
import ranks
from rngckpt._base import files as writing
from rngckpt.lightning import RNGCheckpoint


def fitted():
    """A trainer that has written last.ckpt at step 3, and has gone on to step 6."""
    module = cases.module_class(pl, cases.Case(), 0, [])()
    trainer = cases.make_trainer(pl, 1, ".", callbacks=[RNGCheckpoint()], max_epochs=1, enable_checkpointing=False)
    trainer.fit(module)
    trainer.save_checkpoint("out/last.ckpt")
    trainer.fit_loop.max_epochs = 2
    trainer.fit(module)
    return trainer


def step_on_disk():
    return torch.load("out/last.ckpt", weights_only=True)["global_step"]


def on_each_call(function):
    """Call `function(name)` before each call into the system, or of torch's writer, that the write makes."""
    inside = False

    def profile(frame, event, callee):
        nonlocal inside
        inside = inside or frame.f_code is writing.replace.__code__
        if inside and event == "c_call":
            system = getattr(callee, "__module__", None) in ("posix", "fcntl")
            if system or "write" in callee.__name__:
                function(callee.__name__)

    sys.setprofile(profile)


@pytest.mark.full
def test_a_kill_at_any_call_leaves_a_whole_checkpoint_and_no_litter():
    def job():
        trainer, steps = fitted(), []
        old = Path("out/last.ckpt").read_bytes()
        for fatal in itertools.count():
            Path("out/last.ckpt").write_bytes(old)
            if (child := os.fork()) == 0:
                calls = itertools.count(-fatal)
                on_each_call(lambda _name, calls=calls: next(calls) or os.kill(os.getpid(), signal.SIGKILL))
                trainer.save_checkpoint("out/last.ckpt")
                sys.setprofile(None)
                os._exit(0)
            status = os.waitpid(child, 0)[1]
            steps.append(step_on_disk())
            if not os.WIFSIGNALED(status):
                return steps

    steps = ranks.alone(job)
    assert steps == sorted(steps)
    assert steps.count(3) > 10
    assert steps.count(6) > 1
    assert os.listdir("out") == ["last.ckpt"]


def test_the_file_is_synced_before_the_rename_and_the_directory_after():
    def job():
        trainer, calls = fitted(), []
        on_each_call(calls.append)
        trainer.save_checkpoint("out/last.ckpt")
        sys.setprofile(None)
        return [name for name in calls if name in ("fsync", "replace")]

    assert ranks.alone(job) == ["fsync", "replace", "fsync"]


def test_a_write_that_runs_out_of_room_keeps_the_old_checkpoint():
    def job():
        trainer = fitted()
        resource.setrlimit(resource.RLIMIT_FSIZE, (4096, resource.RLIM_INFINITY))
        with pytest.raises((OSError, RuntimeError)):
            trainer.save_checkpoint("out/last.ckpt")

    ranks.alone(job)
    assert (step_on_disk(), os.listdir("out")) == (3, ["last.ckpt"])


def test_two_writers_in_one_directory_do_not_share_a_temporary_file_where_locks_exclude_nobody(monkeypatch):
    monkeypatch.setattr("fcntl.flock", lambda *_: None)

    def outer(file):
        file.write(b"outer")
        writing.replace(os.path.abspath("inner"), lambda other: other.write(b"inner"))

    writing.replace(os.path.abspath("outer"), outer)
    assert {path.name: path.read_text() for path in Path().iterdir()} == {"inner": "inner", "outer": "outer"}


def test_another_machines_temporary_file_stays_until_it_is_a_day_old():
    for name, age in (("young", 3600), ("old", 90000)):
        Path(path := f".rng-ckpt-00000000-99999999-{name}.tmp").touch()
        os.utime(path, (time.time() - age,) * 2)
    writing.replace("new", lambda file: file.write(b""))
    assert sorted(os.listdir()) == [".rng-ckpt-00000000-99999999-young.tmp", "new"]


def test_permissions_are_kept_and_a_url_is_left_to_lightning():
    def job():
        trainer = fitted()
        os.chmod("out/last.ckpt", 0o600)
        trainer.save_checkpoint("out/last.ckpt")
        trainer.save_checkpoint("memory://bucket/last.ckpt")
        return "rng_ckpt" in trainer.strategy.checkpoint_io.load_checkpoint("memory://bucket/last.ckpt")

    assert ranks.alone(job)
    assert (os.listdir(), os.stat("out/last.ckpt").st_mode & 0o777) == (["out"], 0o600)


def linking(callbacks, size=1, **options):
    saver = pl.callbacks.ModelCheckpoint("out", every_n_train_steps=1, save_last="link", **options)
    return cases.make_trainer(pl, size, ".", callbacks=[saver, *callbacks], max_epochs=1)


def test_a_linked_last_checkpoint_is_there_at_every_call():
    def job(callbacks):
        there = []
        trainer = linking(callbacks)

        def profile(_frame, event, callee):
            if event == "c_call" and getattr(callee, "__module__", None) == "posix":
                there.append(os.path.exists("out/last.ckpt"))

        sys.setprofile(profile)
        trainer.fit(cases.module_class(pl, cases.Case(), 0, [])())
        sys.setprofile(None)
        result = all(there[there.index(True) :]), sorted(os.listdir("out")), os.readlink("out/last.ckpt")
        shutil.rmtree("out")
        return result

    files = ["epoch=0-step=3.ckpt", "last.ckpt"]
    assert ranks.alone(lambda: job([RNGCheckpoint()])) == (True, files, files[0])
    assert ranks.alone(lambda: job([])) == (False, files, files[0])


def test_a_link_that_cannot_be_renamed_into_place_is_left_to_lightning():
    os.makedirs("out/last.ckpt/shards")
    module = cases.module_class(pl, cases.Case(), 0, [])
    ranks.alone(lambda: linking([RNGCheckpoint()], enable_version_counter=False).fit(module()))
    assert (step_on_disk(), len(os.listdir("out"))) == (3, 2)


def test_ranks_stay_in_step_around_the_link():
    def job(rank):
        linking([RNGCheckpoint()], size=2).fit(cases.module_class(pl, cases.Case(ranks=2), rank, [])())
        return step_on_disk()

    assert ranks.run(2, job) == [3, 3]
