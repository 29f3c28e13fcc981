"""What tracking does about programs and checkpoints that it cannot resume exactly, and about bad arguments."""

import json
import multiprocessing
import os
import random
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import datasets_that_draw as data
import loops
import ranks
import rngckpt
from conftest import OLDEST
from rngckpt._session.stores import Beside

loops.preload(newest=not OLDEST)

newest = pytest.mark.newest


def tracked(sampler=False, **options):
    order = {"sampler": DistributedSampler(range(8), 1, 0)} if sampler else {"shuffle": True}
    return rngckpt.pytorch.track(DataLoader(data.Noisy(8), 2, **order, **options))


def listed(loader):
    return [batch.tolist() for batch in loader]


def heard(function, *args):
    """What `function` returns in a process of its own, and the warnings."""

    def job():
        with ranks.heard() as warnings:
            result = function(*args)
        return result, warnings

    return ranks.alone(job)


# ---- A plain loop.


def _two_epochs(sampler, tell, stop_after, leave, resumed_epoch):
    """Whether the resumed program sees what the saving one went on to see."""

    def begin(loader, epoch):
        if tell:
            (loader.sampler if tell == "sampler" else loader).set_epoch(epoch)

    loader, after = tracked(sampler), []
    begin(loader, 1)
    batches = iter(loader)
    for _ in range(stop_after):
        next(batches)
    if leave:
        batches = ()
    rngckpt.save("c", 1)
    after += listed(batches)
    begin(loader, 2)
    after += listed(loader)

    loader, resumed = tracked(sampler), []
    rngckpt.restore("c")
    for epoch in range(resumed_epoch, 3):
        begin(loader, epoch)
        resumed += listed(loader)
    return resumed == after


@pytest.mark.parametrize(
    ("sampler", "tell", "stop_after", "leave", "resumed_epoch", "exact", "warning"),
    [
        (False, "loader", 0, False, 1, True, None),
        (False, "loader", 4, False, 1, True, None),
        (False, "loader", 4, False, 2, True, None),
        (True, "sampler", 4, False, 1, True, None),
        (True, "sampler", 4, False, 2, True, None),
        (True, "sampler", 2, True, 2, True, None),
        (False, None, 2, False, 1, True, None),
        (False, None, 4, False, 1, True, "its last batch"),
        (False, None, 4, False, 2, False, "its last batch"),
        (False, None, 2, True, 2, True, "had been left at batch 2"),
        (False, "loader", 2, False, 2, False, "go on with that epoch"),
    ],
)
def test_the_epoch_that_the_program_goes_on_with(sampler, tell, stop_after, leave, resumed_epoch, exact, warning):
    same, warnings = heard(_two_epochs, sampler, tell, stop_after, leave, resumed_epoch)
    assert same == exact
    assert [warning in text for text in warnings] == [True] * bool(warning)


def test_a_loop_that_is_left_on_the_stop_signal_goes_on():
    def job():
        data.seed_all(1)
        whole = listed(tracked())
        data.seed_all(1)
        loader, seen = tracked(), []
        rngckpt.should_stop()
        for batch in loader:
            seen.append(batch.tolist())
            os.kill(os.getpid(), signal.SIGUSR1)
            if rngckpt.should_stop():
                break
        rngckpt.save("c", 1)
        loader = tracked()
        rngckpt.restore("c")
        return loader.position, seen + listed(loader) == whole

    assert heard(job) == ((1, True), [])


def test_workers_outlive_the_stop_signal():
    def job():
        batches = iter(tracked(num_workers=1, prefetch_factor=1))
        next(batches)
        (worker,) = multiprocessing.active_children()
        os.kill(worker.pid, signal.SIGUSR1)
        return len(listed(batches)), signal.pthread_sigmask(signal.SIG_BLOCK, [])

    assert ranks.alone(job) == (3, set())


def test_an_untracked_loader_is_named_at_the_save_and_again_at_the_resume():
    def job():
        for _ in DataLoader(data.Noisy(8), 2):
            rngckpt.save("c", 1)
        rngckpt.restore("c")

    _, warnings = heard(job)
    assert ["DataLoader of Noisy" in text and "rngckpt.pytorch.track" in text for text in warnings] == [True] * 2


@pytest.mark.parametrize(("size", "expected"), [(2, 0), (3, 1)])
def test_an_untracked_model_is_named_from_three_ranks_on(size, expected):
    def job(_rank):
        model = DistributedDataParallel(torch.nn.Linear(2, 2))
        with ranks.heard() as warnings:
            rngckpt.save("c", 1)
        return model.training and warnings

    assert ["DistributedDataParallel" in text for text in ranks.run(size, job)[0]] == [True] * expected


def test_gradients_that_are_too_large_to_keep_are_named_only_before_their_step():
    def job():
        Beside.room = 8
        model = rngckpt.pytorch.track(torch.nn.Linear(4, 4))
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        said = []
        for step in (True, False):
            model(torch.ones(4)).sum().backward()
            if step:
                optimizer.step()
            with ranks.heard() as warnings:
                rngckpt.save("c", 1)
            said.append(warnings)
        return said

    after, (before,) = ranks.alone(job)
    assert after == []
    assert "save right after the optimizer's step" in before


def test_a_loader_that_one_rank_lacks_fails_every_rank_and_changes_no_generator():
    def job(rank):
        next(iter(tracked()))
        rngckpt.save("c", 1)
        data.seed_all(rank)
        tracked() if rank == 0 else rngckpt.pytorch.track()
        before = random.getstate(), torch.get_rng_state().tolist()
        with pytest.raises(rngckpt.Error, match=r"call rngckpt\.pytorch\.track before restoring"):
            rngckpt.restore("c")
        return before == (random.getstate(), torch.get_rng_state().tolist())

    assert ranks.run(2, job) == [True, True]


def test_a_resized_job_begins_its_epoch_again():
    def save(_rank):
        batches = iter(tracked())
        next(batches)
        rngckpt.save("c", 1)

    def resume(_rank):
        _, loader = rngckpt.pytorch.track(torch.nn.Linear(1, 1), DataLoader(data.Noisy(8), 2))
        return rngckpt.restore("c"), listed(loader)

    ranks.run(1, save)
    (step, first), (_, second) = ranks.run(2, resume, environment={"RNGCKPT_RESIZE": "1"})
    assert (step, len(first), len(second)) == (1, 4, 4)
    assert first != second


def test_a_loader_that_a_later_call_replaced_says_so():
    def job():
        loader = tracked()
        rngckpt.pytorch.track(torch.nn.Linear(1, 1))
        return len(listed(loader))

    count, (warning,) = heard(job)
    assert count == 4
    assert "one call" in warning


@pytest.mark.parametrize(
    ("call", "text"),
    [
        (lambda: rngckpt.pytorch.track(3), "not a int"),
        (lambda: rngckpt.pytorch.track("data"), "not a str"),
        (lambda: rngckpt.pytorch.track(*[[1]] * 2), "twice"),
        (lambda: rngckpt.fabric.track([1]), "the Fabric first"),
        (lambda: rngckpt.fabric.track(loops.Fabric(loops.Job(), False).fabric, [1]), "setup_dataloaders"),
        (lambda: rngckpt.accelerate.track([1]), "the Accelerator first"),
        pytest.param(
            lambda: rngckpt.accelerate.track(loops.Accelerate(loops.Job(), False).accelerator, [1]),
            "accelerator.prepare",
            marks=newest,
        ),
        pytest.param(lambda: rngckpt.transformers.track([1]), "transformers.Trainer", marks=newest),
    ],
)
def test_a_bad_argument_is_refused(call, text):
    def job():
        with pytest.raises(rngckpt.Error) as caught:
            call()
        return str(caught.value)

    assert text in ranks.alone(job)


# ---- The frameworks.


def _first_checkpoint(framework, job, ours, directory):
    whole = loops.train(framework, job, ours, directory / "whole")
    return whole, min((directory / "whole").glob("*.ckpt"))


@pytest.mark.parametrize("framework", ["Fabric", *(pytest.param(n, marks=newest) for n in ("Accelerate", "Trainer"))])
def test_a_checkpoint_made_without_us_loads_with_one_warning_and_later_ones_are_exact(framework, tmp_path):
    def job():
        job = loops.Job(saves="epochs", epochs=3)
        _, path = _first_checkpoint(framework, job, False, tmp_path)
        second = loops.train(framework, job, True, tmp_path / "second", path)
        third = loops.train(framework, job, True, tmp_path / "third", min((tmp_path / "second").glob("*.ckpt")))
        return second.warnings, third.warnings, third.digest == second.digest

    (warning,), later, exact = ranks.alone(job)
    assert "not exact" in warning
    assert (later, exact) == ([], True)


@pytest.mark.parametrize("framework", [pytest.param(name, marks=newest) for name in ("Accelerate", "Trainer")])
def test_a_damaged_manifest_stops_the_resume(framework, tmp_path):
    def job():
        _, path = _first_checkpoint(framework, loops.Job(epochs=1), True, tmp_path)
        manifest = json.loads((path / "rng.json").read_text())
        manifest["ranks"][0]["sha256"] = "0" * 64
        (path / "rng.json").write_text(json.dumps(manifest))
        with pytest.raises(rngckpt.Error) as caught:
            loops.train(framework, loops.Job(epochs=1), True, tmp_path / "second", path)
        return str(caught.value)

    assert "damaged" in ranks.alone(job)


def test_fabric_keeps_the_manifest_in_the_file_and_restores_nothing_with_weights_alone(tmp_path):
    def job():
        _, path = _first_checkpoint("Fabric", loops.Job(epochs=1), True, tmp_path)
        loop = loops.Fabric(loops.Job(), True)
        before = random.getstate()
        loop.fabric.load(path, {"model": loop.model})
        return before == random.getstate(), rngckpt.latest()

    unchanged, latest = ranks.alone(job, environment={"RNGCKPT_DIR": str(tmp_path / "dir")})
    assert unchanged
    assert (Path(latest.checkpoint).name, latest.step) == ("00-003-0003.ckpt", 3)
    assert sorted(path.suffix for path in (tmp_path / "whole").iterdir()) == [".ckpt"] * 3
    subprocess.run(["rng-ckpt", "verify", latest.checkpoint], check=True)


@newest
@pytest.mark.full
def test_fabric_a_sharded_checkpoint_gets_the_manifest_in_its_directory():
    def job(rank, ours, resume):
        from lightning_fabric import Fabric, strategies
        from torch.distributed.fsdp import fully_shard

        strategy = strategies.ModelParallelStrategy(
            lambda net, mesh: fully_shard(net, mesh=mesh["data_parallel"]), 2, 1
        )
        fabric, losses = Fabric(accelerator="cpu", devices=2, strategy=strategy), []
        fabric.launch()
        data.seed_all(0)
        model = fabric.setup(loops.Net(loops.Job(), rank, losses))
        optimizer = fabric.setup_optimizers(torch.optim.Adam(model.parameters()))
        data.seed_all(rank)
        loader = fabric.setup_dataloaders(DataLoader(data.Noisy(12), 2, shuffle=True))
        if ours:
            model, loader = rngckpt.fabric.track(fabric, model, loader)
        if resume:
            fabric.load("c", {"model": model, "optimizer": optimizer})
        for batch in loader:
            fabric.backward(model(batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if len(losses) == 1 and not resume:
                fabric.save("c", {"model": model, "optimizer": optimizer})
        return losses[-2:]

    whole = ranks.run(2, job, True, False)
    assert Path("c/rng.json").exists()
    assert ranks.run(2, job, True, True) == whole != ranks.run(2, job, False, True)


def test_a_state_that_cannot_be_saved_costs_no_checkpoint():
    class Broken:
        def state_dict(self):
            return object()

        def load_state_dict(self, state):
            pass

    def job():
        loop = loops.Fabric(loops.Job(), True)
        rngckpt.register("broken", Broken())
        loop.save("c.ckpt", 0)
        return sorted(torch.load("c.ckpt"))

    keys, (warning,) = heard(job)
    assert keys == ["model", "optimizer", "scheduler"]
    assert "has no random states" in warning


@newest
def test_accelerate_a_manifest_left_from_an_earlier_save_is_refused(tmp_path):
    def job():
        _first_checkpoint("Accelerate", loops.Job(epochs=1), True, tmp_path)
        first, second, _ = sorted((tmp_path / "whole").iterdir())
        for ours in first.glob("rng[.-]*"):
            shutil.copy(ours, second)
        with pytest.raises(rngckpt.Error) as caught:
            loops.train("Accelerate", loops.Job(epochs=1), True, tmp_path / "second", second)
        return str(caught.value)

    assert "from two saves" in ranks.alone(job)


@newest
def test_accelerate_skipping_batches_as_well_is_named(tmp_path):
    def job():
        _, path = _first_checkpoint("Accelerate", loops.Job(epochs=1), True, tmp_path)
        loop = loops.Accelerate(loops.Job(), True)
        loop.load(path)
        for index, batch in enumerate(loop.accelerator.skip_first_batches(loop.loader, 1)):
            loop.learn(batch, index)
        return len(listed(loop.loader))

    next_epoch, (warning,) = heard(job)
    assert next_epoch == 3
    assert "remove skip_first_batches" in warning


@newest
def test_accelerate_a_last_batch_that_is_filled_up_is_named():
    def job(_rank):
        import accelerate

        def prepared():
            accelerator = accelerate.Accelerator(cpu=True)
            return accelerator, rngckpt.accelerate.track(
                accelerator, accelerator.prepare(DataLoader(data.Stream(9), 2))
            )

        accelerator, loader = prepared()
        batches = iter(loader)
        next(batches)
        accelerator.save_state("c")
        listed(batches)
        accelerator, loader = prepared()
        accelerator.load_state("c")
        with ranks.heard() as warnings:
            listed(loader)
        return warnings

    (warning,) = ranks.run(2, job, environment={"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"})[0]
    assert "drop_last=True" in warning


@newest
def test_accelerate_a_stateful_loader_is_refused():
    def job():
        import accelerate

        settings = accelerate.DataLoaderConfiguration(use_stateful_dataloader=True)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
        with pytest.raises(rngckpt.Error) as caught:
            rngckpt.accelerate.track(accelerator, accelerator.prepare(DataLoader(range(4))))
        return str(caught.value)

    assert "use_stateful_dataloader=False" in ranks.alone(job)


def _trainer(make_callback=None, **options):
    def make(job, ours):
        loop = loops.Trainer(job, ours, **options)
        loop.callbacks += [make_callback(loop)] if make_callback else []
        return loop

    return make


def _callback(**hooks):
    import transformers

    return type("Own", (transformers.TrainerCallback,), {**hooks, "__module__": __name__})()


@newest
def test_trainer_callbacks_that_draw_and_the_logged_losses_are_exact(tmp_path):
    def callback(loop):
        def note(_self, _args, _state, _control, logs, **_):
            loop.losses += [logs[key] for key in ("loss", "train_loss") if key in logs]

        return _callback(
            on_epoch_begin=lambda *_, **__: setattr(loop.net, "scale", random.random()),
            on_epoch_end=lambda *_, **__: loop.losses.append(data.noise()),
            on_log=note,
        )

    _, outcomes = ranks.alone(loops.check_here, _trainer(callback), loops.Job(), True, tmp_path)
    assert [outcome[1:] for outcome in outcomes] == [(True, [])] * 7


@newest
def test_trainer_stopped_within_an_epoch_goes_on_from_there(tmp_path):
    def stop(_self, _args, state, control, **_):
        control.should_training_stop = state.global_step == 2

    def job():
        job = loops.Job(saves="epochs", validate="epochs")
        whole = loops.train("Trainer", job, True, tmp_path / "unbroken")
        _, path = _first_checkpoint(_trainer(lambda _: _callback(on_step_end=stop)), job, True, tmp_path)
        resumed = loops.train("Trainer", job, True, tmp_path / "resumed", path)
        return path.stem[:3], resumed.digest == whole.digest, resumed.warnings

    assert ranks.alone(job) == ("002", True, [])


def _early_stopping(_loop):
    import transformers

    return transformers.EarlyStoppingCallback(1, 100)


@newest
@pytest.mark.parametrize("restores", [True, False])
def test_trainer_stops_early_where_it_did(restores, tmp_path):
    make = _trainer(_early_stopping, metric_for_best_model="loss", restore_callback_states_from_checkpoint=restores)
    whole, outcomes = ranks.alone(loops.check_here, make, loops.Job(validate="steps", epochs=3), True, tmp_path)
    assert len(whole.losses) == 4 + 2 * 2
    assert [outcome[1:] for outcome in outcomes] == [(True, [])] * 5


@newest
@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (_trainer(ignore_data_skip=True), "ignore_data_skip"),
        (_trainer(lambda _: _callback(on_save=lambda *_, **__: data.seed_all(random.getrandbits(9)))), "in on_save"),
    ],
)
def test_trainer_what_cannot_be_exact_is_named(make, cause, tmp_path):
    def job():
        job = loops.Job(validate="steps", epochs=1)
        _, path = _first_checkpoint(make, job, True, tmp_path)
        return loops.train(make, job, True, tmp_path / "second", path).warnings

    assert cause in ranks.alone(job)[0]
