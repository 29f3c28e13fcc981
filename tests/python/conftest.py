"""The test process imports the frameworks and computes nothing with them, so that it can fork ranks."""

import importlib
import os
import sys

import pytest

# The oldest supported Python is tested with torch and pytorch_lightning only, and so are the newest.
OLDEST = sys.version_info[:2] < (3, 10) or bool(os.environ.get("RNGCKPT_TEST_ABSENT"))

for variable in [name for name in os.environ if name.startswith("RNGCKPT_")]:
    if variable != "RNGCKPT_LIBRARY" and not variable.startswith("RNGCKPT_TEST_"):
        del os.environ[variable]

for module in ["pytorch_lightning", "torchmetrics", "torch._dynamo", "rngckpt.lightning"]:
    importlib.import_module(module)
if not OLDEST:
    importlib.import_module("torchdata.stateful_dataloader")


def pytest_configure(config):
    config.addinivalue_line("markers", "newest: needs a package that only the tested Python's environment has")
    config.addinivalue_line("filterwarnings", "ignore:.*use of fork:DeprecationWarning")
    config.addinivalue_line("markers", "full: exhaustive or slow, so only `./dev test full` runs it")


def pytest_collection_modifyitems(config, items):
    if OLDEST:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("newest")])
        items[:] = [item for item in items if not item.get_closest_marker("newest")]


@pytest.fixture(autouse=True)
def _in_a_directory_of_its_own(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
