"""A signal to a whole task reaches the processes that it has started. Each start here is a new interpreter."""

import multiprocessing
import multiprocessing.util
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ranks
from rngckpt._native import signals
from rngckpt._torch import children

SCRIPT = """
import os, signal, sys, pytorch_lightning as pl, torch
method = sys.argv[1]
class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    def on_fit_start(self):
        torch.manual_seed(self.global_rank)
    def training_step(self, batch, _):
        if os.path.islink("sent") and self.global_step == 2 and self.global_rank == 0:
            number, whom = os.readlink("sent").split()
            os.unlink("sent")
            os.kill({"group": 0, "parent": os.getppid(), "rank": os.getpid()}[whom], int(number))
            __import__("time").sleep(0.3)
        return self.net(batch).pow(2).mean()
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
if __name__ == "__main__":
    torch.manual_seed(0)
    workers = {"num_workers": 1, "multiprocessing_context": method} if method == "forkserver" else {}
    ranks = {} if workers else {"devices": 2, "strategy": method}
    model, loader = Model(), torch.utils.data.DataLoader(torch.rand(16, 4), **workers)
    pl.Trainer(max_epochs=1, logger=False, enable_checkpointing=False, accelerator="cpu", **ranks).fit(model, loader)
    print("the rest:", model.net[1].weight.tolist())
"""


def start(method, directory="job"):
    shim = Path(children.__file__).parents[2] / "shim"
    environment = {"RNGCKPT_DIR": directory, "RNGCKPT_STOP_INTERVAL": "0.000001", "SLURM_JOB_ID": ""}
    environment |= {"PYTHONPATH": f"{shim}:{shim.parent}", "GLOO_SOCKET_IFNAME": "lo", "MASTER_ADDR": "127.0.0.1"}
    Path("train.py").write_text(SCRIPT)
    command = [sys.executable, "train.py", method]
    done = subprocess.run(
        command, env=os.environ | environment, capture_output=True, text=True, start_new_session=True, timeout=200
    )
    return done.returncode, done.stdout.partition("the rest:")[2], done.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("method", "number", "whom", "status"),
    [
        ("ddp_spawn", signal.SIGUSR1, "parent", 0),
        ("ddp_fork", signal.SIGTERM, "group", 143),
        ("ddp_fork", signal.SIGUSR1, "rank", 0),
        ("forkserver", signal.SIGTERM, "group", 143),
    ],
)
def test_the_ranks_save_and_the_rest_of_the_script_does_not_run(method, number, whom, status):
    os.symlink(f"{number:d} {whom}", "sent")
    stopped = start(method)
    assert stopped[:2] == (status, "") and "Traceback" not in stopped[2], stopped[2]
    resumed = start(method)
    assert re.search(r"resumed from step \d: verified", resumed[2]), re.findall("rng-ckpt: .*", resumed[2])
    assert resumed[:2] == start(method, "")[:2] != (0, "")


def _rank(rank, ending):
    if ending == "saves":
        signals.listen(signal.SIGUSR1)
        signal.raise_signal(signal.SIGUSR1)
        Path(f"saved-{rank}").touch()
    if ending != "returns":
        sys.exit(3)


@pytest.mark.parametrize(
    ("ending", "outcome"), [("returns", None), ("saves", "SystemExit"), ("fails", "ProcessExitedException")]
)
def test_only_a_stop_changes_how_a_parent_ends(ending, outcome):
    def parent():
        multiprocessing.current_process().daemon = False
        children.install()
        try:
            return torch.multiprocessing.start_processes(_rank, (ending,), 2, start_method="fork")
        except BaseException as error:
            return type(error).__name__

    assert ranks.alone(parent, environment={"RNGCKPT_DIR": "job"}) == outcome
    assert len(list(Path().glob("saved-*"))) == 2 * (ending == "saves")


@pytest.mark.parametrize("at_exit", [False, True])
def test_a_shielded_worker_outlives_sigterm_to_its_group_and_is_still_ended_by_its_owner(at_exit):
    def work(owner, ready):
        signals.shield(owner)
        ready.set()
        while True:
            signal.pause()

    def owner():
        multiprocessing.current_process().daemon = False
        signal.signal(signal.SIGTERM, lambda *_: None)
        signals.process.this().postpones, context = True, multiprocessing.get_context("fork")
        worker = context.Process(target=work, args=(signals.worker_shield(), ready := context.Event()), daemon=True)
        with signals.shielded(True):
            worker.start()
        ready.wait()
        os.killpg(0, signal.SIGTERM)
        worker.join(0.2)
        before = worker.exitcode
        signal.alarm(10)
        multiprocessing.util._exit_function() if at_exit else worker.terminate()
        worker.join(10)
        return before, worker.exitcode

    assert ranks.alone(owner) == (None, 0)
