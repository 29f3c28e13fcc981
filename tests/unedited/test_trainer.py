"""Hugging Face's Trainer, in a script that names no checkpoint unless it `resumes`."""

import dataclasses
import os
from pathlib import Path

import pytest

import scripts
import starts
from scripts import Options

pytestmark = pytest.mark.needs("transformers")

EXACT = {
    "within an epoch": (1, Options(dies=11, every=4, validate=True, style="validates-first")),
    "three ranks with persistent workers": (3, Options(dies=11, every=4, validate=True, workers=1, persistent=True)),
    "at an epoch's end": (2, Options(dies=10, validate=True, workers=1, persistent=True)),
    "on the last batch": (1, Options(dies=10, every=6, validate=True)),
    "accumulation with a short last step": (1, Options(dies=7, every=4, batches=5, accumulate=2)),
    "on that short step": (1, Options(dies=6, every=3, batches=5, accumulate=2, validate=True)),
    "a script that looks for its last checkpoint": (1, Options(dies=11, every=4, workers=1, style="resumes")),
}


@pytest.mark.parametrize("name", EXACT)
def test_it_resumes_by_itself_with_the_same_weights_and_log(name):
    size, options = EXACT[name]
    assert starts.assert_exact(scripts.trainer, options, size).said[0].startswith("resuming from")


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
    options = Options(dies=11, validate=True, style="never-saves")
    resumed = starts.killed_and_resumed(scripts.trainer, options, size, RNGCKPT_EVERY="0.000001")
    assert resumed.endings == starts.whole(scripts.trainer, options, size).endings
    assert "not exact" not in starts.verdict(resumed) and "step 0" not in starts.verdict(resumed)
    assert not os.listdir("job/out") and len(list(Path("job/job").rglob("checkpoint-*"))) == 1


@pytest.mark.parametrize(("size", "style", "place"), [(1, "", "out"), (2, "never-saves", "job")])
def test_the_stop_signal_ends_in_a_save_and_two_steps_to_compare(size, style, place):
    options = Options(every=100, batches=12, style=style)
    stopped = starts.start(scripts.trainer, dataclasses.replace(options, style=f"{style} signal-3"), size)
    assert stopped.endings == [0] * size and list(Path(place).rglob("checkpoint-*/rng.json"))
    resumed = starts.start(scripts.trainer, options, size, restart=1)
    assert "verified (the state matches, and 2 repeated steps" in starts.verdict(resumed)
    assert resumed.endings == starts.whole(scripts.trainer, options, size).endings


@pytest.mark.parametrize(("size", "step"), [(2, 3), (1, 6)])  # at 6 an evaluation and the epoch's checkpoint are due
def test_sigterm_ends_in_a_save_its_usual_status_and_steps_to_compare(size, step):
    options = Options(validate=True)
    stopped = starts.start(scripts.trainer, dataclasses.replace(options, style=f"signal-{step} terminated"), size)
    assert stopped.endings == [143] * size and not os.listdir("out")
    resumed = starts.start(scripts.trainer, options, size, restart=1)
    assert f"step {step}: verified" in starts.verdict(resumed)
    assert resumed.endings == starts.whole(scripts.trainer, options, size).endings


@pytest.mark.parametrize("style", ["", "never-saves"])
def test_a_finished_run_trains_no_more(style):
    first = starts.start(scripts.trainer, Options(every=4, validate=True, style=style))
    again = starts.start(scripts.trainer, Options(every=4, validate=True, style=style, dies=1), restart=1)
    assert again.endings == first.endings and "(step 18)" in again.said[0] and "not exact" not in starts.verdict(again)


def test_another_learning_rate_is_another_run():
    starts.start(scripts.trainer, Options(every=4, dies=11))
    other = Options(every=4, style="other-rate")
    again = starts.start(scripts.trainer, other, restart=1)
    assert again.endings == starts.whole(scripts.trainer, other).endings
    assert again.said[0].startswith("starting afresh") and "learning_rate" in again.said[0]


def test_a_checkpoint_that_was_cut_short_is_passed_over():
    options = Options(every=4, dies=11)
    starts.start(scripts.trainer, options)
    os.truncate("out/checkpoint-8/optimizer.pt", 1000)
    resumed = starts.start(scripts.trainer, Options(every=4), restart=1)
    assert "step 4: verified" in starts.verdict(resumed)
    assert resumed.endings == starts.whole(scripts.trainer, options).endings
