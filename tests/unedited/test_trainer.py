"""Hugging Face's Trainer, in a script that names no checkpoint."""

import dataclasses
import functools
import os
import signal
from pathlib import Path

import pytest

import scripts
import starts
from scripts import Options

pytestmark = pytest.mark.needs("transformers")


def never_saves(options):
    return scripts.trainer(options, save_strategy="no")


def assert_resumes_by_itself(script, options, size=1, **settings):
    control = functools.partial(scripts.trainer_with_last_checkpoint, **settings)
    script = functools.partial(script, **settings)
    resumed = starts.assert_exact(script, options, size, control=control, again=starts.killed_and_resumed)
    assert resumed.said[0].startswith("resuming from")


EXACT = {
    "three ranks with persistent workers": (Options(dies=11, every=4, validate=True, workers=1, persistent=True), 3),
    "at an epoch's end": (Options(dies=10, validate=True, workers=1, persistent=True), 2),
    "on the last batch": (Options(dies=10, every=6, validate=True), 1),
    "accumulation with a short last step": (Options(dies=7, every=4, batches=5, accumulate=2), 1),
    "on that short step": (Options(dies=6, every=3, batches=5, accumulate=2, validate=True), 1),
}


@pytest.mark.parametrize("name", EXACT)
def test_it_resumes_by_itself_with_the_same_weights_and_log(name):
    assert_resumes_by_itself(scripts.trainer, *EXACT[name])


def test_so_does_a_script_that_validates_first():
    assert_resumes_by_itself(scripts.trainer, Options(dies=11, every=4, validate=True), eval_on_start=True)


def test_so_does_a_script_that_looks_for_its_last_checkpoint():
    assert_resumes_by_itself(scripts.trainer_with_last_checkpoint, Options(dies=11, every=4, workers=1))


def test_a_run_that_is_never_stopped_is_the_same_as_without_the_flag():
    options = Options(every=4, validate=True, workers=1, persistent=True)
    flagged = starts.start(scripts.trainer, options, 2, directory="flag", RNGCKPT_EVERY="0.000001")
    assert flagged == starts.whole(scripts.trainer, options, 2)

    def files(directory):
        return {
            str(each.relative_to(directory)) for each in Path(directory, "out").rglob("*") if "rng" not in each.name
        }

    assert files("flag") == files("whole-False")


@pytest.mark.parametrize("size", [1, 2])
def test_a_script_that_never_saves_gets_periodic_checkpoints(size):
    options = Options(dies=11, validate=True)
    resumed = starts.killed_and_resumed(never_saves, options, size, RNGCKPT_EVERY="0.000001")
    assert resumed.endings == starts.whole(never_saves, options, size).endings
    assert "not exact" not in starts.verdict(resumed) and "step 0" not in starts.verdict(resumed)
    assert not os.listdir("job/out") and len(list(Path("job/job").rglob("checkpoint-*"))) == 1


@pytest.mark.parametrize(("script", "size", "place"), [(scripts.trainer, 1, "out"), (never_saves, 2, "job")])
def test_the_stop_signal_ends_in_a_save_and_two_steps_to_compare(script, size, place):
    options = Options(every=100, batches=12)
    stopped = starts.start(script, dataclasses.replace(options, signal=(3, signal.SIGUSR1)), size)
    assert stopped.endings == [0] * size and list(Path(place).rglob("checkpoint-*/rng.json"))
    resumed = starts.start(script, options, size, restart=1)
    assert "verified (the state matches, and 2 repeated steps" in starts.verdict(resumed)
    assert resumed.endings == starts.whole(script, options, size).endings


@pytest.mark.parametrize(("size", "step"), [(2, 3), (1, 6)])  # at 6 an evaluation and the epoch's checkpoint are due
def test_sigterm_ends_in_a_save_its_usual_status_and_steps_to_compare(size, step):
    options = Options(validate=True)
    stopped = starts.start(scripts.trainer, dataclasses.replace(options, signal=(step, signal.SIGTERM)), size)
    assert stopped.endings == [143] * size and not os.listdir("out")
    resumed = starts.start(scripts.trainer, options, size, restart=1)
    assert f"step {step}: verified" in starts.verdict(resumed)
    assert resumed.endings == starts.whole(scripts.trainer, options, size).endings


@pytest.mark.parametrize("script", [scripts.trainer, never_saves])
def test_a_finished_run_trains_no_more(script):
    first = starts.start(script, Options(every=4, validate=True))
    again = starts.start(script, Options(every=4, validate=True), restart=1)
    assert again.endings == first.endings and "(step 18)" in again.said[0] and "not exact" not in starts.verdict(again)


def test_another_learning_rate_is_another_run():
    starts.start(scripts.trainer, Options(every=4, dies=11))
    other = functools.partial(scripts.trainer, learning_rate=0.02)
    again = starts.start(other, Options(every=4), restart=1)
    assert again.endings == starts.whole(other, Options(every=4)).endings
    assert again.said[0].startswith("starting afresh") and "learning_rate" in again.said[0]


def test_a_checkpoint_that_was_cut_short_is_passed_over():
    options = Options(every=4, dies=11)
    starts.start(scripts.trainer, options)
    os.truncate("out/checkpoint-8/optimizer.pt", 1000)
    resumed = starts.start(scripts.trainer, Options(every=4), restart=1)
    assert "step 4: verified" in starts.verdict(resumed)
    assert resumed.endings == starts.whole(scripts.trainer, options).endings
