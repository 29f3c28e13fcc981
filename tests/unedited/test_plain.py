"""Plain PyTorch scripts that save and load for themselves."""

import functools
import os
import random

import pytest
import torch
import torch.distributed as dist

import scripts
import starts
from scripts import Options, Training, ending, loaders, plain, rank, validate

pytestmark = pytest.mark.usefixtures("without_snapshots")


def shares_a_generator(options):
    training = Training(options).wrapped()
    return training.fit(training.load(), *loaders(options, generator=torch.Generator().manual_seed(5)))


def wraps_after_the_load(options):
    training = Training(options)
    epochs = training.load()
    training.wrapped()
    loader, validation = loaders(options)
    for epoch in epochs:
        training.epoch(epoch, loader, validation)
        dist.barrier()
    return ending(training.net)


def validates_on_rank_0(options):
    training = Training(options).wrapped()
    epochs, (loader, validation) = training.load(), loaders(options)
    for epoch in epochs:
        training.train(epoch, loader)
        if rank() == 0:
            validate(training.net, validation)
        training.scheduler.step()
        training.save(epoch + 1)
    return ending(training.net)


def saves_before_validating(options):
    training = Training(options).wrapped()
    epochs, (loader, validation) = training.load(), loaders(options)
    for epoch in epochs:
        training.epoch(epoch, loader, validation=None)
        validate(training.model, validation)
    return ending(training.net)


def draws_and_validates_first(options):
    training = Training(options).wrapped()
    epochs, (loader, validation) = training.load(), loaders(options)
    scale = torch.rand(1)
    validate(training.model, validation)
    return training.fit(epochs, loader, validation, scale=scale)


def draws_each_epoch(options):
    training = Training(options).wrapped()
    epochs, (loader, validation) = training.load(), loaders(options)
    for epoch in epochs:
        training.epoch(epoch, loader, validation, shift=random.random())
    return ending(training.net)


def seeds_each_epoch(options, choose_scale=lambda: 1):
    training = Training(options).wrapped()
    epochs, (loader, validation) = training.load(), loaders(options)
    scale = choose_scale()
    for epoch in epochs:
        scripts.seed(1000 * epoch + rank())
        training.epoch(epoch, loader, validation, scale=scale)
    return ending(training.net)


def makes_loaders_each_epoch(options):
    training = Training(options).wrapped()
    for epoch in training.load():
        training.epoch(epoch, *loaders(options))
    return ending(training.net)


def skips_used_batches(options):
    training = Training(options).wrapped()
    epochs, (loader, validation) = training.load(), loaders(options)
    for epoch in epochs:
        training.epoch(epoch, loader, validation, skip=training.step * options.accumulate - epoch * len(loader))
    return ending(training.net)


def saves_its_loader(options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    training = Training(options).wrapped()
    loader, validation = loaders(options, make=StatefulDataLoader)
    training.parts["loader"] = loader
    return training.fit(training.load(), loader, validation)


def validates_at_the_end(options):
    training = Training(options).wrapped()
    epochs, (loader, validation) = training.load(), loaders(options)
    training.fit(epochs, loader, validation)
    validate(training.model, validation)
    return ending(training.net)


def repeats_the_saved_epoch(options):
    training = Training(options).wrapped()
    return training.fit(range(max(training.load().start - 1, 0), options.epochs), *loaders(options))


def never_loads(options):
    return Training(options).wrapped().fit(range(options.epochs), *loaders(options))


def loaderless_set_up():
    net, data = scripts.Net(), scripts.Points(64).points
    scripts.seed(100 + rank())
    optimizer, first = torch.optim.AdamW(net.parameters()), 0
    if os.path.exists("last.pt"):
        state = torch.load("last.pt")
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        first = state["step"]
    model = torch.nn.parallel.DistributedDataParallel(net) if scripts.size() > 1 else net
    return net, model, optimizer, lambda: data[torch.randint(64, (scripts.BATCH,))], first


def loaderless_update(options, net, optimizer, loss, step):
    optimizer.param_groups[0]["lr"] = 0.01 / step
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    options.passed(step)
    if step % options.every == 0 and rank() == 0:
        scripts.write({"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step})


def draws_its_batches(options):
    net, model, optimizer, draw, first = loaderless_set_up()
    for step in range(first + 1, options.epochs * options.batches + 1):
        loaderless_update(options, net, optimizer, model(draw())["loss"], step)
    return ending(net)


def fetches_ahead(options):
    """As nanoGPT does."""
    net, model, optimizer, draw, first = loaderless_set_up()
    batch = draw()
    for step in range(first + 1, options.epochs * options.batches + 1):
        loss, batch = model(batch)["loss"], draw()
        loaderless_update(options, net, optimizer, loss, step)
    return ending(net)


EPOCH_END = {
    "one process": (plain, Options(dies=10), 1),
    "three ranks, validation and persistent workers": (
        plain,
        Options(dies=10, validate=True, workers=1, persistent=True),
        3,
    ),
    "workers and a generator that both loaders share": (
        shares_a_generator,
        Options(dies=16, validate=True, workers=2),
        1,
    ),
    "wrapped in DDP after the load": (wraps_after_the_load, Options(dies=10), 3),
    "rank 0 alone validates": (validates_on_rank_0, Options(dies=10), 2),
    "saved before the validation": (saves_before_validating, Options(dies=10), 2),
    "a validation and a draw before the loop": (draws_and_validates_first, Options(dies=10), 1),
    "a draw at the top of each epoch": (draws_each_epoch, Options(dies=10, validate=True), 2),
    "a seed at the top of each epoch": (
        lambda each: seeds_each_epoch(each, lambda: torch.rand(1)),
        Options(dies=10),
        1,
    ),
    "new loaders in each epoch": (makes_loaders_each_epoch, Options(dies=10, validate=True), 1),
    "accumulation": (plain, Options(dies=5, accumulate=2), 2),
}
WITHIN = {
    "one process": (Options(dies=11, every=4), 1),
    "workers and validation": (Options(dies=11, every=4, workers=2, persistent=True, validate=True), 1),
    "three ranks": (Options(dies=11, every=4), 3),
    "two ranks with workers, in the first epoch": (Options(dies=7, every=4, workers=1), 2),
    "on the last batch": (Options(dies=10, every=6, validate=True), 2),
    "accumulation": (Options(dies=7, every=4, accumulate=2), 2),
}


def _every_other_is_full(names):
    return [pytest.param(name, marks=[pytest.mark.full] * (number % 2)) for number, name in enumerate(names)]


@pytest.mark.parametrize("name", _every_other_is_full(EPOCH_END))
def test_a_save_at_an_epochs_end_is_exact(name):
    starts.assert_exact(*EPOCH_END[name])


def test_so_is_one_of_weights_alone_in_the_same_job():
    """A new job that loads only weights is fine-tuning."""
    starts.assert_exact(scripts.weights_only, Options(dies=10), 2, again=starts.killed_and_resumed)


@pytest.mark.parametrize("name", _every_other_is_full(WITHIN))
def test_a_save_within_an_epoch_is_exact_if_the_script_skips_the_used_batches(name):
    starts.assert_exact(skips_used_batches, *WITHIN[name])


@pytest.mark.needs("torchdata")
@pytest.mark.parametrize(("size", "every", "workers"), [(1, 4, 0), (1, 4, 2), (2, 4, 0), (1, 0, 0), (1, 6, 0)])
@pytest.mark.full
def test_or_if_it_loads_a_stateful_loader(size, every, workers):
    starts.assert_exact(saves_its_loader, Options(dies=11, every=every, workers=workers), size)


@pytest.mark.parametrize(
    ("script", "size", "dies"),
    [(plain, 3, -6), (draws_each_epoch, 2, -12), (seeds_each_epoch, 1, -6), (seeds_each_epoch, 1, -12)],
)
@pytest.mark.full
def test_a_kill_right_after_the_save_is_exact_too(script, size, dies):
    starts.assert_exact(script, Options(dies=dies, validate=True, workers=1, persistent=True), size, "unchecked")


@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.full
def test_a_loop_without_a_loader_is_exact(size):
    starts.assert_exact(draws_its_batches, Options(dies=14, every=8), size)


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.full
def test_a_finished_run_can_be_taken_further(size):
    short, long = (Options(epochs=epochs, validate=True) for epochs in (1, 3))
    starts.start(validates_at_the_end, short, size)
    further = starts.start(validates_at_the_end, long, size, job=8)
    assert further.endings == starts.whole(validates_at_the_end, long, size).endings


@pytest.mark.parametrize(("script", "size", "every"), [(plain, 3, 0), (skips_used_batches, 2, 2)])
@pytest.mark.full
def test_so_is_a_resume_of_a_resume(script, size, every):
    said = []
    for job, dies in enumerate((9, 12 if every else 16, None), 7):
        options = Options(dies=dies, every=every, validate=True, workers=1, persistent=True)
        last = starts.start(script, options, size, job=job)
        said += last.said
    assert last.endings == starts.whole(script, options, size).endings
    assert starts.verdict(last) and not [each for each in said if "not exact" in each]


@pytest.mark.parametrize(
    ("function", "size", "options", "words"),
    [
        (plain, 2, Options(dies=11, every=4), ["after batch 2 of", "rngckpt.pytorch.track(model, loader)"]),
        (plain, 1, Options(dies=-8, every=4), ["[epoch-restarted]", "rngckpt.restore(path)"]),
        (fetches_ahead, 1, Options(dies=14, every=8), ["step 9, rank 0", "track("]),
        (repeats_the_saved_epoch, 1, Options(dies=16), ["[other-epoch]"]),
        (saves_before_validating, 1, Options(dies=-12), ["[after-save]"]),
    ],
)
def test_a_resume_that_cannot_be_exact_says_so(function, size, options, words):
    resumed = starts.killed_and_submitted_again(function, options, size)
    assert resumed.endings != starts.whole(function, options, size).endings
    assert all(word in starts.verdict(resumed) for word in [": not exact: ", *words]), resumed.said


RATES = torch.optim.lr_scheduler
STEP = functools.partial(RATES.StepLR, step_size=2)
PLATEAU = functools.partial(RATES.ReduceLROnPlateau, patience=0)
EXPONENTIAL = functools.partial(RATES.ExponentialLR, gamma=0.5)
RESTARTS = functools.partial(RATES.CosineAnnealingWarmRestarts, T_0=5)


def with_companions(make_scheduler, forgets, options):
    """The part that it `forgets` first matters an epoch after the repeated steps. `spare` is random, and never used."""
    net = scripts.Net()
    torch.seed()
    spare = torch.nn.Linear(2, 2)
    scripts.seed(1)
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    scheduler = make_scheduler(optimizer)
    average, first = torch.optim.swa_utils.AveragedModel(net), 0
    parts = {"model": net, "optimizer": optimizer, "scheduler": scheduler, "average": average}
    parts = {name: each for name, each in parts.items() if name != forgets}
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
            if make_scheduler is RESTARTS:
                scheduler.step(epoch + index / len(loader))
            options.passed(epoch * len(loader) + index + 1)
        if make_scheduler is PLATEAU:
            scheduler.step(metrics=1.0)
        elif make_scheduler is not RESTARTS:
            scheduler.step()
        scripts.write({name: each.state_dict() for name, each in parts.items()} | {"epoch": epoch + 1})
    return scripts.ending(average), spare.in_features


@pytest.mark.parametrize(
    ("scheduler", "forgets"), [(STEP, None), (PLATEAU, None), (EXPONENTIAL, "scheduler"), (RESTARTS, "scheduler")]
)
@pytest.mark.full
def test_a_scheduler_and_an_average_that_go_on_as_they_would_raise_no_alarm(scheduler, forgets):
    starts.assert_exact(functools.partial(with_companions, scheduler, forgets), Options(dies=11))


@pytest.mark.parametrize(("scheduler", "forgets"), [(STEP, "scheduler"), (PLATEAU, "scheduler"), (STEP, "average")])
def test_one_that_the_script_forgets_comes_back(scheduler, forgets):
    starts.assert_exact(functools.partial(with_companions, scheduler, forgets), Options(dies=11))


def test_a_checkpoint_from_a_job_without_the_flag_resumes_as_it_would_and_is_not_exact():
    for directory in ("flag", "none"):
        starts.start(plain, Options(dies=10), 2, False, directory)
    resumed = starts.start(plain, Options(), 2, True, "flag")
    assert resumed.endings == starts.start(plain, Options(), 2, False, "none").endings
    assert "not exact" in starts.verdict(resumed) and "[no-states]" in starts.verdict(resumed)


@pytest.mark.full
def test_so_does_one_from_another_number_of_ranks():
    starts.start(plain, Options(dies=10), 2)
    assert "saved by 2 ranks, but this job has 3" in starts.verdict(starts.start(plain, Options(), 3, job=8))


def test_a_script_that_starts_afresh_after_a_requeue_is_told_at_its_first_step():
    starts.start(never_loads, Options(dies=10), 2)
    (line,) = starts.start(never_loads, Options(dies=1), 2, restart=1).said
    assert line.startswith("this job was requeued and is starting from nothing")


def test_strict_ends_every_rank():
    starts.start(plain, Options(dies=11, every=4), 2)
    with pytest.raises(AssertionError, match="RNGCKPT_STRICT is set"):
        starts.start(plain, Options(every=4), 2, job=8, RNGCKPT_STRICT="1")


def _saves_often(_options):
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    os.makedirs("out/best", exist_ok=True)
    loader = torch.utils.data.DataLoader(torch.ones(2, 2))
    for epoch in range(60):
        for batch in loader:
            model(batch).sum().backward()
            optimizer.step()
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, "out/last.pt")
        if epoch == 2:
            os.rename("out/last.pt", "out/best/model.pt")
    return 0


@pytest.mark.full
def test_the_states_of_overwritten_checkpoints_are_removed_and_those_of_a_renamed_one_stay():
    assert starts.start(_saves_often, Options()) == ([0], [])
    saves = {name.partition(".")[0] for name in os.listdir("job/default.states") if name.endswith(".json")}
    numbers = {int(save.rpartition("-")[2]) for save in saves}
    assert {3, 59} <= numbers
    assert len(numbers) <= 16
