"""Plain PyTorch scripts that save and load for themselves."""

import os

import pytest
import torch

import ranks
import scripts
import starts
from scripts import Options

EPOCH_END = {
    "one process": (1, Options(dies=10)),
    "three ranks, validation and persistent workers": (3, Options(dies=10, validate=True, workers=1, persistent=True)),
    "workers and a generator that both loaders share": (
        1,
        Options(dies=16, validate=True, workers=2, style="generator"),
    ),
    "wrapped in DDP after the load": (3, Options(dies=10, style="wraps-late barrier")),
    "rank 0 alone validates": (2, Options(dies=10, validate=True, style="rank-0-validates")),
    "saved before the validation": (2, Options(dies=10, validate=True, style="saves-first")),
    "a validation and a draw before the loop": (1, Options(dies=10, style="validates-first draws-in-set-up")),
    "a draw at the top of each epoch": (2, Options(dies=10, validate=True, style="draws-each-epoch")),
    "a seed at the top of each epoch": (1, Options(dies=10, style="seeds-each-epoch draws-in-set-up")),
    "new loaders in each epoch": (1, Options(dies=10, validate=True, style="new-loaders")),
    "accumulation": (2, Options(dies=5, accumulate=2)),
    "weights alone": (2, Options(dies=10, style="weights-only")),
}
WITHIN = {
    "one process": (1, Options(dies=11, every=4, style="skips")),
    "workers and validation": (1, Options(dies=11, every=4, workers=2, persistent=True, validate=True, style="skips")),
    "three ranks": (3, Options(dies=11, every=4, style="skips")),
    "two ranks with workers, in the first epoch": (2, Options(dies=7, every=4, workers=1, style="skips")),
    "on the last batch": (2, Options(dies=10, every=6, validate=True, style="skips")),
    "accumulation": (2, Options(dies=7, every=4, accumulate=2, style="skips")),
}


@pytest.mark.parametrize("name", EPOCH_END)
def test_a_save_at_an_epochs_end_is_exact(name):
    starts.assert_exact(scripts.plain, *reversed(EPOCH_END[name]))


@pytest.mark.parametrize("name", WITHIN)
def test_a_save_within_an_epoch_is_exact_if_the_script_skips_the_used_batches(name):
    starts.assert_exact(scripts.plain, *reversed(WITHIN[name]))


@pytest.mark.needs("torchdata")
@pytest.mark.parametrize(("size", "every", "workers"), [(1, 4, 0), (1, 4, 2), (2, 4, 0), (1, 0, 0), (1, 6, 0)])
def test_or_if_it_loads_a_stateful_loader(size, every, workers):
    starts.assert_exact(scripts.plain, Options(dies=11, every=every, workers=workers, style="stateful"), size)


@pytest.mark.parametrize(
    ("size", "dies", "style"),
    [(3, -6, ""), (2, -12, "draws-each-epoch"), (1, -6, "seeds-each-epoch"), (1, -12, "seeds-each-epoch")],
)
def test_a_kill_right_after_the_save_is_exact_too(size, dies, style):
    options = Options(dies=dies, validate=True, workers=1, persistent=True, style=style)
    starts.assert_exact(scripts.plain, options, size, "unchecked")


@pytest.mark.parametrize("size", [1, 3])
def test_a_loop_without_a_loader_is_exact(size):
    starts.assert_exact(scripts.loaderless, Options(dies=14, every=8), size)


@pytest.mark.parametrize("size", [1, 2])
def test_a_finished_run_can_be_taken_further(size):
    short, long = (Options(epochs=epochs, validate=True, style="tests-last") for epochs in (1, 3))
    starts.start(scripts.plain, short, size)
    assert (
        starts.start(scripts.plain, long, size, SLURM_JOB_ID="8").endings
        == starts.whole(scripts.plain, long, size).endings
    )


@pytest.mark.parametrize(("size", "every", "style"), [(3, 0, ""), (2, 2, "skips")])
def test_so_is_a_resume_of_a_resume(size, every, style):
    for restart, dies in enumerate((9, 12 if every else 16, None)):
        options = Options(dies=dies, every=every, validate=True, workers=1, persistent=True, style=style)
        last = starts.start(scripts.plain, options, size, restart=restart)
    assert last.endings == starts.whole(scripts.plain, options, size).endings
    assert not [each for each in ranks.resumes() if each["verdict"] == "not exact"]


@pytest.mark.parametrize(
    ("function", "size", "options", "words"),
    [
        (scripts.plain, 2, Options(dies=11, every=4), ["after batch 2 of", "rngckpt.pytorch.track(model, loader)"]),
        (scripts.plain, 1, Options(dies=-8, every=4), ["[epoch-restarted]", "rngckpt.restore(path)"]),
        (scripts.loaderless, 1, Options(dies=14, every=8, style="fetches-ahead"), ["step 9, rank 0", "track("]),
        (scripts.plain, 1, Options(dies=16, style="repeats-epoch"), ["[other-epoch]"]),
        (scripts.plain, 1, Options(dies=-12, validate=True, style="saves-first"), ["[after-save]"]),
    ],
)
def test_a_resume_that_cannot_be_exact_says_so(function, size, options, words):
    resumed = starts.killed_and_resumed(function, options, size)
    assert resumed.endings != starts.whole(function, options, size).endings
    assert all(word in starts.verdict(resumed) for word in [": not exact: ", *words]), resumed.said


def with_companions(options):
    """What it `forgets` first matters an epoch after the repeated steps. `spare` is random, and never used."""
    net, rates = scripts.Net(), torch.optim.lr_scheduler
    torch.seed()
    spare = torch.nn.Linear(2, 2)
    scripts.seed(1)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    scheduler = {
        "step": lambda: rates.StepLR(optimizer, 2),
        "plateau": lambda: rates.ReduceLROnPlateau(optimizer, patience=0),
        "exponential": lambda: rates.ExponentialLR(optimizer, 0.5),
        "told": lambda: rates.CosineAnnealingWarmRestarts(optimizer, 5),
    }[options.style.split()[0]]()
    average, first = torch.optim.swa_utils.AveragedModel(net), 0
    parts = {"model": net, "optimizer": optimizer, "scheduler": scheduler, "average": average}
    parts = {name: each for name, each in parts.items() if not options.has(f"forgets-{name}")}
    if os.path.exists("last.pt"):
        state = torch.load("last.pt")
        first = state.pop("epoch")
        for name, each in parts.items():
            each.load_state_dict(state[name])
    loader, _ = scripts.loaders(options)
    for epoch in range(first, options.epochs):
        for index, batch in enumerate(loader):
            optimizer.zero_grad()
            net(**batch)["loss"].backward()
            optimizer.step()
            average.update_parameters(net)
            if options.has("told"):
                scheduler.step(epoch + index / len(loader))
            options.passed(epoch * len(loader) + index + 1)
        if not options.has("told"):
            scheduler.step(*[1.0] * options.has("plateau"))
        scripts.write({name: each.state_dict() for name, each in parts.items()} | {"epoch": epoch + 1})
    return scripts.ending(average), spare.in_features


@pytest.mark.parametrize("style", ["step", "plateau", "exponential forgets-scheduler", "told forgets-scheduler"])
def test_a_scheduler_and_an_average_that_go_on_as_they_would_raise_no_alarm(style):
    starts.assert_exact(with_companions, Options(dies=11, style=style))


@pytest.mark.parametrize(
    ("style", "name"),
    [
        ("step forgets-scheduler", "StepLR"),
        ("plateau forgets-scheduler", "ReduceLROnPlateau"),
        ("step forgets-average", "AveragedModel"),
    ],
)
def test_one_that_the_script_forgets_is_named(style, name):
    options = Options(dies=11, style=style)
    resumed = starts.killed_and_resumed(with_companions, options)
    assert resumed.endings != starts.whole(with_companions, options).endings
    assert ": not exact: " in starts.verdict(resumed) and f"the script's {name}" in starts.verdict(resumed)


def test_a_checkpoint_from_a_job_without_the_flag_resumes_as_it_would_and_is_not_exact():
    for directory in ("flag", "none"):
        starts.start(scripts.plain, Options(dies=10), 2, False, directory)
    resumed = starts.start(scripts.plain, Options(), 2, True, "flag")
    assert resumed.endings == starts.start(scripts.plain, Options(), 2, False, "none").endings
    assert "not exact" in starts.verdict(resumed) and "[no-states]" in starts.verdict(resumed)


def test_so_does_one_from_another_number_of_ranks():
    starts.start(scripts.plain, Options(dies=10), 2)
    assert "saved by 2 ranks, but this job has 3" in starts.verdict(starts.start(scripts.plain, Options(), 3))


def test_a_script_that_starts_afresh_after_a_requeue_is_told_at_its_first_step():
    starts.start(scripts.plain, Options(dies=10), 2)
    (line,) = starts.start(scripts.plain, Options(dies=1, style="never-loads"), 2, restart=1).said
    assert line.startswith("this job was requeued and is starting from nothing")


def test_strict_ends_every_rank():
    starts.start(scripts.plain, Options(dies=11, every=4), 2)
    with pytest.raises(AssertionError, match="RNGCKPT_STRICT is set"):
        starts.start(scripts.plain, Options(every=4), 2, restart=1, RNGCKPT_STRICT="1")
