"""A script that worked without the flag works with it, and gives the same bits."""

import copy
import gc
import io
import os
import pickle
import threading
import weakref
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import rngckpt.pytorch
import scripts
import starts
from scripts import Net, Options, Points

pytestmark = pytest.mark.usefixtures("without_snapshots")


def train(model, optimizer, loader=None):
    for batch in loader or DataLoader(Points(12), 4, shuffle=True):
        optimizer.zero_grad()
        model(**batch)["loss"].backward()
        optimizer.step()


def trained():
    net = Net()
    scripts.seed(1)
    train(net, optimizer := torch.optim.Adam(net.parameters()))
    return net, optimizer


def frees_its_models_and_loaders(_):
    net = Net()
    optimizer, loader = (
        torch.optim.Adam(net.parameters()),
        DataLoader(Points(12), 4, num_workers=1, persistent_workers=True),
    )
    train(net, optimizer, loader)
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
    train(net, optimizer, loader)
    references = [weakref.ref(each) for each in (net, net.first.weight, optimizer, loader, loader.dataset)]
    del net, optimizer, loader
    gc.collect()
    gc.collect()
    return [each() is None for each in references]


def has_lazy_layers(_):
    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.LazyLinear(3), torch.nn.LazyBatchNorm1d())
    optimizer = torch.optim.SGD(net.parameters(), lr=0.1)
    for _ in range(3):
        net(torch.rand(4, 2)).pow(3).sum().backward()
        optimizer.step()
        torch.save([net.state_dict(), optimizer.state_dict()], "last.pt")
    return scripts.ending(net)


def compiles_its_step(_):
    net, optimizer = trained()
    step = torch.compile(lambda: optimizer.step(), backend="eager")
    model = torch.compile(net.last, backend="eager", fullgraph=True)
    for _ in range(3):
        model(torch.rand(2, 34)).sum().backward()
        step()
        torch.save([net.state_dict(), optimizer.state_dict()], "last.pt")
    return scripts.ending(net)


def copies_and_pickles(_):
    net, optimizer = trained()
    loader = DataLoader(Points(12), 4)
    batches = iter(loader)
    twin = copy.deepcopy(net)
    torch.save(net, buffer := io.BytesIO())
    sizes = len(batches), len(next(batches)["x"]), len(list(batches))
    return scripts.ending(twin), sizes, b"rngckpt" in buffer.getvalue() + pickle.dumps([net, optimizer, loader])


def reads_back_what_it_saved(_):
    net, optimizer = trained()
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
    torch.save(net.state_dict(), "old.pt", _use_new_zipfile_serialization=False)
    state = torch.load("last.pt", weights_only=True, mmap=True)
    return list(state), list(state["optimizer"]), list(state["model"]), list(torch.load("old.pt"))


def goes_back_to_its_best_epoch(_):
    net, optimizer = trained()
    torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, "best.pt")
    train(net, optimizer)
    best = torch.load("best.pt")
    net.load_state_dict(best["model"])
    optimizer.load_state_dict(best["optimizer"])
    train(net, optimizer)
    optimizer = torch.optim.Adam(net.parameters())
    optimizer.load_state_dict(best["optimizer"])
    train(net, optimizer)
    return scripts.ending(net)


def optimizes_its_inputs(_):
    net, optimizer = trained()
    for batch in DataLoader(Points(400), 4):
        noise = torch.zeros(4, 8, requires_grad=True)
        attack = torch.optim.SGD([noise], lr=0.1)
        net(batch["x"] + noise)["loss"].backward()
        attack.step()
        train(net, optimizer, [{"x": batch["x"] + noise.detach()}])
    return scripts.ending(net)


def uses_a_closure(_):
    net = Net().eval()
    scripts.seed(1)
    optimizer, points = torch.optim.LBFGS(net.parameters(), max_iter=3), Points(8).points

    def closure():
        optimizer.zero_grad()
        (loss := net(points)["loss"]).backward()
        return loss

    for _ in range(3):
        optimizer.step(closure)
        torch.save([net.state_dict(), optimizer.state_dict()], "last.pt")
    return scripts.ending(net)


def saves_from_a_thread(_):
    net, optimizer = trained()
    state = copy.deepcopy([net.state_dict(), optimizer.state_dict()])
    (thread := threading.Thread(target=torch.save, args=(state, "last.pt"))).start()
    train(net, optimizer)
    thread.join()
    return scripts.ending(net), len(torch.load("last.pt"))


@pytest.mark.parametrize(
    "script",
    [
        frees_its_models_and_loaders,
        has_lazy_layers,
        compiles_its_step,
        copies_and_pickles,
        reads_back_what_it_saved,
        goes_back_to_its_best_epoch,
        optimizes_its_inputs,
        uses_a_closure,
        saves_from_a_thread,
    ],
)
def test_a_script_that(script):
    assert starts.whole(script, Options(), flag=True) == starts.whole(script, Options())


def test_ranks_that_train_apart_and_unequally_never_wait_for_each_other():
    def script(_):
        net, optimizer = trained()
        for _ in range(scripts.rank() * 2):
            train(net, optimizer)
            torch.save([net.state_dict(), optimizer.state_dict()], f"rank-{scripts.rank()}.pt")
        return scripts.ending(net)

    assert starts.whole(script, Options(), 3, flag=True) == starts.whole(script, Options(), 3)


@pytest.mark.parametrize(
    ("script", "size"),
    [
        (scripts.plain, 3),
        pytest.param(scripts.accelerate, 2, marks=pytest.mark.needs("accelerate")),
        pytest.param(scripts.fabric, 2, marks=pytest.mark.needs("lightning")),
        pytest.param(scripts.sharded, 2, marks=pytest.mark.needs("fsdp2")),
        pytest.param(scripts.lightning, 2, marks=pytest.mark.needs("lightning", "fsdp2")),
    ],
)
@pytest.mark.full
def test_a_run_that_is_never_stopped(script, size):
    options = Options(every=4, validate=True, workers=1, persistent=True)
    assert starts.whole(script, options, size, flag=True) == starts.whole(script, options, size)


def test_a_directory_that_cannot_be_written_costs_a_warning():
    Path("job").write_text("a file")
    flagged = starts.start(scripts.plain, Options(), 2)
    assert flagged.endings == starts.whole(scripts.plain, Options(), 2).endings
    assert flagged.said and all("not exact" in each for each in flagged.said)


def test_fine_tuning_from_weights_keeps_the_scripts_own_seed():
    def script(_):
        net = Net()
        net.load_state_dict(torch.load(Path("../last.pt"))["model"])
        scripts.seed(7)
        train(net, torch.optim.Adam(net.parameters()))
        return scripts.ending(net)

    starts.start(scripts.weights_only, Options())
    assert starts.whole(script, Options(), flag=True) == starts.whole(script, Options())


def test_under_a_sites_default_another_seed_stays_another_run():
    def script(_):
        net = Net()
        scripts.seed(int(os.environ["SLURM_JOB_ID"]))
        optimizer = torch.optim.Adam(net.parameters())
        if os.path.exists("last.pt"):
            for each, state in zip((net, optimizer), torch.load("last.pt")):
                each.load_state_dict(state)
        train(net, optimizer)
        if not os.path.exists("last.pt"):
            torch.save([net.state_dict(), optimizer.state_dict()], "last.pt")
        return scripts.ending(net)

    def ending(job, flag=True):
        return starts.start(script, Options(), flag=flag, SLURM_JOB_ID=job, RNGCKPT_SITE_DEFAULT="1").endings

    ending("1")
    assert ending("2") == ending("2", flag=False) != ending("3") and ending("1") != ending("1", flag=False)


def tracks_itself(options):
    net = Net()
    scripts.seed(scripts.rank())
    optimizer, step = torch.optim.Adam(net.parameters()), 0
    model = torch.nn.parallel.DistributedDataParallel(net) if scripts.size() > 1 else net
    model, loader = rngckpt.pytorch.track(model, scripts.loaders(options)[0])
    if os.path.exists("last.pt"):
        state = torch.load("last.pt")
        net.load_state_dict(state["model"])
        optimizer.load_state_dict(state["optimizer"])
        rngckpt.restore("last.pt", step := state["step"])
    for epoch in range(step // options.batches, options.epochs):
        loader.set_epoch(epoch)
        for batch in loader:
            train(model, optimizer, [batch])
            options.passed(step := step + 1)
            if step % options.every == 0:
                rngckpt.save("last.pt", step)
                if scripts.rank() == 0:
                    scripts.write({"model": net.state_dict(), "optimizer": optimizer.state_dict(), "step": step})
                if scripts.size() > 1:
                    dist.barrier()
    return scripts.ending(net)


def test_the_flag_and_track_together_do_it_once():
    starts.assert_exact(tracks_itself, Options(dies=11, every=4), 2, control=False, again=starts.killed_and_resumed)
    assert not Path("job/job/default.states").exists()


@pytest.mark.parametrize("size", [1, 2])
def test_a_script_that_has_been_given_the_advised_lines_goes_on_from_its_earlier_checkpoint(size):
    starts.start(scripts.plain, Options(dies=11, every=4), size)
    resumed = starts.start(tracks_itself, Options(every=4), size, job=8)
    assert None not in resumed.endings and "not exact" in " ".join(resumed.said)
