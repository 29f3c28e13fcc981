"""The shim is let in before the frameworks are imported, as in a job. Every start of a script is then a fork."""

import importlib
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
sys.path += [str(ROOT / "python" / "shim"), str(ROOT / "tests" / "python")]

for variable in [name for name in os.environ if name.startswith("RNGCKPT_")]:
    if variable != "RNGCKPT_LIBRARY" and not variable.startswith("RNGCKPT_TEST_"):
        del os.environ[variable]

# Each environment has some of these. A test that needs one is marked with its name.
PACKAGES = {
    "accelerate": ["accelerate"],
    "transformers": ["transformers.trainer", "rngckpt.transformers"],
    "lightning": ["lightning.pytorch", "lightning.fabric"],
    "torchdata": ["torchdata.stateful_dataloader"],
}
pytest.register_assert_rewrite("starts")
ABSENT = os.environ.get("RNGCKPT_TEST_ABSENT", "").split()

with tempfile.TemporaryDirectory() as directory:
    os.environ["RNGCKPT_DIR"] = directory
    importlib.import_module("rngckpt_start").watch()
    modules = [module for package in PACKAGES if package not in ABSENT for module in PACKAGES[package]]
    for module in ["torch._dynamo", "torch.distributed.checkpoint", "rngckpt._auto.loop", *modules]:
        importlib.import_module(module)
    del os.environ["RNGCKPT_DIR"], os.environ["RNGCKPT_LAUNCH"]


def pytest_configure(config):
    config.addinivalue_line("markers", "needs(package): left out where RNGCKPT_TEST_ABSENT lists the package")
    config.addinivalue_line("markers", "full: exhaustive or slow, so only `./dev test full` runs it")
    config.addinivalue_line("filterwarnings", "ignore:.*use of fork:DeprecationWarning")


def pytest_collection_modifyitems(config, items):
    left_out = [item for item in items if any(set(mark.args) & set(ABSENT) for mark in item.iter_markers("needs"))]
    config.hook.pytest_deselected(items=left_out)
    items[:] = [item for item in items if item not in left_out]


@pytest.fixture(autouse=True)
def _in_a_directory_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def without_snapshots(monkeypatch):
    """For a loop that is to go on from its own checkpoint. tests/snapshots has the others."""
    monkeypatch.setenv("RNGCKPT_RESUME", "never")
