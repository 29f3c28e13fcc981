"""Runs a function on several ranks. They are forked, so torch and Lightning are imported once for all tests."""

import contextlib
import ctypes
import gc
import inspect
import json
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import torch
import torch.distributed as dist

import rngckpt
from rngckpt._state.borders import Borders

PR_SET_PDEATHSIG = 1
LIMIT = float(os.environ.get("RNGCKPT_TEST_LIMIT", "900"))  # seconds; it only ends a hang


class Killed(BaseException):
    """Raised where a rank is to die. Lightning's clean-up then writes no checkpoint."""


@contextlib.contextmanager
def inside(directory):
    before = os.getcwd()
    os.chdir(directory)
    try:
        yield
    finally:
        os.chdir(before)


@contextlib.contextmanager
def heard():
    """The texts of rng-ckpt's warnings in the block, once it has ended."""
    texts = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("ignore")
        try:
            yield texts
        finally:
            texts += [str(each.message) for each in caught if each.category is rngckpt.ResumeWarning]


CHECKED = {"RNGCKPT_DIR": "job", "RNGCKPT_RESUME": "never"}  # an environment in which repeated steps are compared


def resumes(directory="job"):
    done = subprocess.run(["rng-ckpt", "status", "--json", directory], capture_output=True, check=False)
    found = json.loads(done.stdout)["resumes"]
    assert done.returncode == any(each["verdict"] == "not exact" for each in found)
    return found


def _rank_main(rank, size, directory, function, args, environment):
    os.setpgid(0, 0)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    for name in [name for name in os.environ if name.startswith(("SLURM_", "PMIX_"))]:
        del os.environ[name]
    os.environ.update(GLOO_SOCKET_IFNAME="lo", **environment)
    torch.set_num_threads(1)
    this_test = Path(os.environ.get("PYTEST_CURRENT_TEST", "").partition("::")[0]).stem
    imported = getattr(sys.modules.get(this_test), "__dict__", {}).values()
    used = {this_test, *(each.__name__ for each in map(inspect.getmodule, imported) if each)}
    for name in [each for each in sys.modules if each.startswith("test_") and each not in used]:
        del sys.modules[name]  # they would count as the script's, and be walked at each save
    try:
        if size > 1:
            os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(size))
            dist.init_process_group("gloo", f"file://{directory}/store", rank=rank, world_size=size)
        outcome = True, function(rank, *args)
    except BaseException:
        outcome = False, traceback.format_exc()
    Path(directory, f"{rank}.tmp").write_bytes(pickle.dumps(outcome))
    os.rename(Path(directory, f"{rank}.tmp"), Path(directory, f"{rank}.result"))
    time.sleep(LIMIT)  # other ranks may still be reading what this one sent


def run(size, function, *args, environment=None):
    """Return `function(rank, *args)` of every rank. With more than one, torch.distributed has been started."""
    Borders(())  # each child would go through the libraries' globals anew
    gc.freeze()  # or a collection in each child copies the whole heap
    with tempfile.TemporaryDirectory() as directory:
        processes = [
            multiprocessing.get_context("fork").Process(
                target=_rank_main, args=(rank, size, directory, function, args, environment or {})
            )
            for rank in range(size)
        ]
        for process in processes:
            process.start()
        try:
            return _collect(processes, directory)
        finally:
            for process in processes:
                with contextlib.suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)
                process.kill()
                process.join()


def _collect(processes, directory):
    results, deadline = {}, time.monotonic() + LIMIT
    while len(results) < len(processes):
        for rank, process in enumerate(processes):
            alive, path = process.is_alive(), Path(directory, f"{rank}.result")
            if rank not in results and path.exists():
                succeeded, results[rank] = pickle.loads(path.read_bytes())
                assert succeeded, f"rank {rank} failed:\n{results[rank]}"
            assert alive or rank in results, f"rank {rank} ended with status {process.exitcode}"
        assert time.monotonic() < deadline, f"only ranks {sorted(results)} finished"
        time.sleep(0.005)
    return [results[rank] for rank in range(len(processes))]


def alone(function, *args, environment=None):
    """Return `function(*args)` from a process of its own."""
    return run(1, lambda _rank: function(*args), environment=environment)[0]
