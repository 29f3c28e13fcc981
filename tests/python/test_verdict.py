"""Every resume is checked: whatever is spoilt is reported with its rank, and what is harmless is not."""

import contextlib
import io
import json
import os
import random
import signal
import socket
import subprocess
import sys
import time
import uuid
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import datasets_that_draw as data
import loops
import ranks
import rngckpt
import test_resume as resume
from conftest import OLDEST
from rngckpt._base import sums
from rngckpt._session.session import Session

loops.preload(newest=not OLDEST)

JOB = loops.Job(ranks=2, epochs=1, batches=5, scheduler=True)


def train(framework, into, checkpoint=None, prepare=lambda rank: None, job=JOB, **environment):
    """Rank 0's lines, and each rank's warnings or error."""

    def on_rank(rank):
        prepare(rank)
        with contextlib.redirect_stderr(io.StringIO()) as output:
            try:
                outcome = loops.train(framework, job, True, Path(into).absolute(), checkpoint).warnings
            except rngckpt.Error as error:
                outcome = str(error)
        return [line for line in output.getvalue().splitlines() if "rng-ckpt" in line], outcome

    lines, outcomes = zip(*ranks.run(job.ranks, on_rank, environment=ranks.CHECKED | environment))
    assert not any(lines[1:])
    return lines[0], outcomes


def first_checkpoint(framework, job=JOB):
    train(framework, "whole", job=job)
    return min(Path("whole").absolute().glob("*.ckpt"))


def _flip(tensor, rng):
    tensor.detach().view(-1).view(torch.int32)[rng.randrange(tensor.numel())] ^= 1


def _spoil(what, session, rng):
    (model,), (optimizer,) = session.checks._models(), session.checks.optimizers()
    parameter = rng.choice(list(model.module.parameters()))
    if what == "weights":
        _flip(parameter, rng)
    elif what == "optimizer state":
        _flip(optimizer.state[parameter][rng.choice(["exp_avg", "exp_avg_sq"])], rng)
    elif what == "learning rate":
        optimizer.param_groups[0]["lr"] *= 1 + 1e-12
    elif what == "generators":
        rng.choice([random.seed, np.random.seed, torch.manual_seed])(1)
    else:
        get = data.Noisy.__getitem__
        data.Noisy.__getitem__ = lambda self, index: get(self, index).nextafter(torch.tensor(9.0))


def spoiling(what, culprit, seed, when):
    """On one rank, "before" or "after" the state is compared."""

    def prepare(rank):
        check, digests = Session._check, Session._digests

        def spoilt_digests(session, transaction):
            session.checks.find_optimizers()
            if when == "before":
                _spoil(what, session, random.Random(seed))
            return digests(session, transaction)

        def spoilt_check(session, *arguments):
            check(session, *arguments)
            if when == "after":
                _spoil(what, session, random.Random(seed))
                session.restored = None
            spoil_once.append(True)

        spoil_once = []
        if what == "generators":  # the next draw of the batch would be blamed otherwise
            forward = loops.Net.odd_part

            def odd_part(net):
                if spoil_once and spoil_once.pop():
                    random.Random(seed).choice([random.seed, np.random.seed, torch.manual_seed])(1)
                return forward(net)

            if rank == culprit:
                loops.Net.odd_part = odd_part
                Session._check = lambda *arguments: (check(*arguments), spoil_once.append(True))
        elif rank == culprit:
            Session._check, Session._digests = spoilt_check, spoilt_digests

    return prepare


def _marks(framework):
    return [pytest.mark.newest] * (framework in ("Accelerate", "Trainer"))


everywhere = pytest.mark.parametrize(
    "framework", [pytest.param(each, marks=_marks(each)) for each in loops.INTEGRATIONS]
)


@everywhere
@pytest.mark.full
def test_whatever_is_spoilt_on_one_rank_is_reported_with_that_rank(framework):
    path, rng = first_checkpoint(framework), random.Random(framework)
    (line,), warnings = train(framework, "sound", path)
    verified = "verified (the state matches, and 4 repeated steps are identical on 2 ranks)"
    assert (line, warnings) == (f"rng-ckpt: resumed from step 1: {verified}", ([], []))
    for what in ("weights", "optimizer state", "learning rate", "generators", "batch"):
        culprit, when = rng.randrange(JOB.ranks), rng.choice(["before", "after"])
        (line,), warnings = train(framework, what, path, spoiling(what, culprit, rng.random(), when))
        first = ranks.resumes()[-1]["first_difference"]
        assert (first["rank"], first["what"]) == (culprit, what), line
        assert line.startswith(f"rng-ckpt: resumed from step 1: not exact: step {first['step']}, rank {culprit}: the ")
        assert warnings == ([line], [])


@pytest.mark.parametrize("framework", ["Lightning", "PyTorch"])
def test_the_state_is_compared_without_any_log_and_strict_fails_every_rank(framework):
    path = first_checkpoint(framework)
    os.rename("job", "gone")
    (line,), _ = train(framework, "sound", path, RNGCKPT_STRICT="1")
    assert line == "rng-ckpt: resumed from step 1: unchecked (the state matches; no step was repeated)"
    (line,), errors = train(framework, "spoilt", path, spoiling("weights", 1, 0, "before"), RNGCKPT_STRICT="1")
    assert "not exact: step 1, rank 1: the weights differ (" in line
    assert all("RNGCKPT_STRICT" in each and "rank 1" in each for each in errors)


def test_equal_inputs_with_another_loss_point_to_kernels():
    def prepare(_rank):
        loops.Net.odd_part = lambda _: 1e-3

    (line,), _ = train("Lightning", "resumed", first_checkpoint("Lightning"), prepare)
    assert "step 2, rank 0: the loss differs" in line
    assert "use_deterministic_algorithms" in line


def test_a_clock_a_host_and_a_path_do_not_cry_wolf():
    def prepare(_rank):
        make, forward = loops.Net.__init__, loops.Net.odd_part

        def init(net, *arguments):
            make(net, *arguments)
            net.began, net.t0, net.pid = time.time(), time.perf_counter(), os.getpid()
            net.where, net.out, net.run = socket.gethostname(), f"out/{uuid.uuid4()}", os.urandom(8).hex() + "1"
            net.busy, net.log = 0.0, open(os.devnull, "w")  # noqa: SIM115

        def odd_part(net):
            net.busy, net.t0 = net.busy + time.perf_counter() - net.t0, time.perf_counter()
            return forward(net)

        loops.Net.__init__, loops.Net.odd_part = init, odd_part

    job = loops.Job(epochs=1)
    assert train("Lightning", "whole", None, prepare, job) == ([], ([],))
    (line,), _ = train("Lightning", "resumed", min(Path("whole").absolute().glob("*.ckpt")), prepare, job)
    assert line.endswith("2 repeated steps are identical on 1 rank)")


def test_a_program_may_load_its_model_after_the_restore_but_must_load_it():
    class Late(loops.Plain):
        loads = ("model", "optimizer", "scheduler")

        def load(self, path):
            rngckpt.restore(path)
            for name in self.loads:
                self.parts()[name].load_state_dict(torch.load(path)[name])

    job = loops.Job(epochs=1, buffers=True, scheduler=True)
    path = first_checkpoint(Late, job)
    os.rename("job", "gone")
    assert "unchecked (the state matches" in train(Late, "late", path, job=job)[0][0]
    Late.loads = ("model",)
    assert "step 1, rank 0: the optimizer state differs" in train(Late, "forgotten", path, job=job)[0][0]


def test_a_checkpoint_of_the_first_release_is_unchecked(capfd, monkeypatch):
    import golden_jobs

    monkeypatch.setattr("rngckpt._session.environment._settings", dict)  # another machine has saved it
    golden_jobs.run("pytorch", True, golden_jobs.GOLDEN / "0.1.0-pytorch.ckpt")
    (line,) = [each for each in capfd.readouterr().err.splitlines() if "resumed from" in each]
    assert "unchecked (the checkpoint has no digests of its state)" in line


def test_diff_tells_checkpoints_with_other_weights_apart():
    def save(path, weight):
        data.seed_all(0)
        model = rngckpt.pytorch.track(torch.nn.Linear(1, 1))
        model.weight.data.fill_(weight)
        rngckpt.save(path, 1)

    for path, weight in (("a", 1), ("b", 1), ("c", 2)):
        ranks.alone(save, path, weight)
    assert subprocess.run(["rng-ckpt", "diff", "a.rng.json", "b.rng.json"], check=False).returncode == 0
    done = subprocess.run(["rng-ckpt", "diff", "--json", "a.rng.json", "c.rng.json"], capture_output=True, check=False)
    assert [each["state"] for each in json.loads(done.stdout)["differences"]] == ["weights: weight"]


def test_diff_finds_two_fits_equal_that_wrote_to_other_folders():
    def fit(folder):
        data.seed_all(0)
        script = UNEDITED.format("0").replace("10**6", "1").replace('"out"', repr(folder))
        exec("import rngckpt.lightning" + script.replace("[saver]", "[saver, rngckpt.lightning.RNGCheckpoint()]"), {})

    for folder in ("a", "b"):
        ranks.alone(fit, folder)
    assert subprocess.run(["rng-ckpt", "diff", "a/last.ckpt", "b/last.ckpt"], check=False).returncode == 0


def test_a_simulation_in_python_is_checked_by_its_fingerprints():
    def simulate(drift):
        np.random.seed(0)
        found = rngckpt.latest()
        for step in range(rngckpt.restore(None) + 1 if found else 1, 9):
            rngckpt.fingerprint(step, "field", {"x": np.random.rand(3) + drift * (step > 3)})
            if step == 2:
                rngckpt.save(None, step)

    for drift in (0, 0, 1e-12):
        ranks.alone(simulate, drift, environment=ranks.CHECKED)
    sound, spoilt = ranks.resumes()
    assert "5 repeated steps" in sound["text"]
    assert [spoilt["first_difference"][key] for key in ("step", "what")] == [4, "field"]


def test_a_tensors_checksum_sees_any_bit_and_the_order():
    def job():
        rng = random.Random(0)
        for dtype in (torch.float32, torch.float64, torch.bfloat16, torch.uint8):
            for size in (1, 7, 3000, 2042 * 8, 300_001):
                tensor = (torch.rand(size + 1) * 100).to(dtype)[1:]
                flipped = tensor.clone()
                flipped.view(torch.uint8)[rng.randrange(tensor.nbytes)] ^= 1 << rng.randrange(8)
                others = [flipped, tensor.flip(0), tensor.roll(8), -tensor] if size > 7 else [flipped]
                same, again, *rest = sums.read([sums.of_tensors([each]) for each in (tensor, tensor.clone(), *others)])
                assert same == again not in rest

    ranks.alone(job)


# ---- Stopping.


def stopped(**options):
    def script():
        os.environ.update(SLURM_JOB_ID="")
        return resume.seen(resume.fit(folder="out", **options))

    return script


@pytest.mark.parametrize(
    ("number", "step", "beyond", "options"),
    [
        (signal.SIGUSR1, 5, 2, {}),
        (signal.SIGTERM, 3, 1, {}),  # a validation is next
        (signal.SIGTERM, 4, 2, {}),  # the epoch's last batch, and its checkpoint is due
        (signal.SIGUSR1, 4, 2, {"val_check_interval": 3}),
    ],
)
def test_a_stop_goes_on_for_steps_to_compare_and_these_write_no_checkpoint(number, step, beyond, options):
    first = resume.start(stopped(**options), step, number)
    assert (first.steps, first.status) == (step + beyond, 143 * (number == signal.SIGTERM))
    assert all(torch.load(path)["global_step"] <= step for path in Path().rglob("*.ckpt"))
    assert resume.start(stopped(**options))[:2] == (resume.uninterrupted(stopped(**options)), resume.STEPS - step)
    assert [each["verdict"] for each in ranks.resumes()] == ["verified"]


class SavingOnException(pl.Callback):
    def on_exception(self, trainer, *_):
        trainer.save_checkpoint(f"sigterm-{trainer.received_sigterm}.ckpt")


def test_a_save_on_the_way_out_of_a_stop_is_of_the_stops_step():
    assert resume.start(stopped(callbacks=[SavingOnException()]), 5, signal.SIGTERM).steps == 7
    assert torch.load("sigterm-True.ckpt")["global_step"] == 5


# ---- Rehearsing.

UNEDITED = """
import itertools, pytorch_lightning as pl, torch
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, torch.count = torch.nn.Linear(4, 1), itertools.count()  # a library's globals are not saved
    def training_step(self, batch, _):
        return self.net(batch + {}).pow(2).mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
saver = pl.callbacks.ModelCheckpoint("out", every_n_train_steps=1, save_last=True)
loader = torch.utils.data.DataLoader(torch.rand(4, 4))
pl.Trainer(max_epochs=10**6, logger=False, callbacks=[saver]).fit(Model(), loader)
"""


@pytest.mark.parametrize(
    ("term", "status", "text"),
    [
        ("torch.rand(1)", 0, "exact: both"),
        pytest.param("next(torch.count)", 1, "state is lost", marks=pytest.mark.full),
    ],
)
@pytest.mark.full
def test_rehearse_answers_for_an_unedited_script_and_leaves_no_checkpoint(term, status, text):
    Path("train.py").write_text(UNEDITED.format(term))
    command = ["rng-ckpt", "rehearse", "--", sys.executable, "train.py"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert (done.returncode, text in done.stdout) == (status, True), done.stdout
    assert os.listdir() == ["train.py"]
