"""The shim, and launchers other than Slurm's, with a script that never mentions rng-ckpt."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import rngckpt

PACKAGE = Path(rngckpt.__file__).parent
SHIM = Path(__file__).parents[2] / "python" / "shim"
JOB = str(Path(__file__).with_name("unedited_job.py"))
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-conf=store_type=file", "--rdzv-endpoint=rendezvous"]


@pytest.fixture
def site(tmp_path):
    """The layout of an installation, and the variables that the plugin sets."""
    shutil.copytree(SHIM, tmp_path / "site" / "shim")
    (tmp_path / "site" / "python").mkdir()
    (tmp_path / "site" / "python" / "rngckpt").symlink_to(PACKAGE)
    return {"PYTHONPATH": str(tmp_path / "site" / "shim"), "RNGCKPT_DIR": str(tmp_path / "job")}


def python(*arguments, cwd=".", **variables):
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM_", "PYTHONPATH"))}
    environment |= {"OMP_NUM_THREADS": "1", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1", **variables}
    os.makedirs(cwd, exist_ok=True)
    done = subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.newest
@pytest.mark.full
def test_a_checkpoint_goes_from_launcher_to_launcher(site):
    python(JOB, "--devices=2", "--start-method=fork", cwd="whole", LAUNCH="whole")
    legs = {
        "subprocesses": [JOB, "--devices=2", "--steps=10"],
        "torchrun": [*TORCHRUN, JOB, "--devices=2", "--steps=20"],
        "spawn": [JOB, "--devices=2", "--start-method=spawn"],
    }
    for name, command in legs.items():
        if name == "spawn":
            shutil.copytree("legs", "control")
        assert "not exact" not in python(*command, cwd="legs", LAUNCH=name, **site).stderr
    python(JOB, "--devices=2", "--start-method=fork", cwd="control", LAUNCH="control", RNGCKPT_DISABLE="1", **site)
    assert Path("legs/result").read_text() == Path("whole/result").read_text() != Path("control/result").read_text()


@pytest.mark.full
def test_the_shim_adds_one_callback_to_a_trainer_of_each_package(site):
    packages = ["pytorch_lightning"] + ["lightning.pytorch"] * (sys.version_info >= (3, 10))
    code = f"""if 1:
        import importlib, os
        def count(pl):
            ours = [each for each in pl.Trainer().callbacks if type(each).__name__ == "RNGCheckpoint"]
            return sum(isinstance(each, pl.Callback) for each in ours)
        for name in {packages}:
            pl = importlib.import_module(name)
            print(count(pl), end="")
        os.environ["RNGCKPT_DISABLE"] = "1"
        print(count(pl), end="")
        del os.environ["RNGCKPT_DISABLE"], os.environ["RNGCKPT_DIR"]
        print(count(pl), end="")"""
    assert python("-c", code, **site).stdout == "1" * len(packages) + "00"


def _own_package(body):
    Path("own/rngckpt").mkdir(parents=True)
    Path("own/rngckpt/__init__.py").touch()
    Path("own/rngckpt/lightning.py").write_text(body)


def test_the_shim_prefers_the_users_own_package(site):
    _own_package("def RNGCheckpoint(): return 'own'")
    assert python("-c", "import rngckpt_shim as s; print(s.callbacks())", cwd="own", **site).stdout == "['own']\n"


def test_the_shim_warns_once_and_adds_nothing_if_it_cannot(site):
    _own_package("raise OSError('broken')")
    done = python("-c", "import rngckpt_shim as s; print(s.callbacks(), s.callbacks())", cwd="own", **site)
    assert (done.stdout, done.stderr.count("neither saved nor restored: broken")) == ("[] []\n", 1)
