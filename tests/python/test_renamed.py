"""Each private name that we use is renamed in turn. The job goes on unchanged, and a resume is exact or says why not.

Renaming it in our source has the effect of a release that renames it in the framework's.
"""

import importlib
import importlib.machinery
import re
import sys
from pathlib import Path

import pytest

import cases
import loops
import ranks
from conftest import OLDEST
from test_layout import PACKAGE, private_names

loops.preload(newest=not OLDEST)

CASE = cases.Case(saves=("steps", "on_train_batch_start", "validation"), validate=2, scheduler="summed", epochs=1)
LINKED = cases.Case(workers=1, persistent=True, early_stopping=True, validate=1.0, saves=("steps",), epochs=2)


def with_lightning(case):
    def train(ours, directory, checkpoint=None):
        def callbacks(pl):
            linked = pl.callbacks.ModelCheckpoint(directory / "linked", save_last="link", every_n_train_steps=2)
            return [linked] + [importlib.import_module("rngckpt.lightning").RNGCheckpoint()] * ours

        return cases.train(case, callbacks, directory, checkpoint)

    return train


def with_loop(framework, **options):
    return lambda *arguments: loops.train(framework, loops.Job(epochs=1, **options), *arguments)


JOBS = {
    "lightning/_compat.py": [with_lightning(CASE)],
    "_torch/compat.py": [with_lightning(LINKED), with_loop("PyTorch", workers=1)],
    "fabric/_compat.py": [with_loop("Fabric")],
    "transformers/_compat.py": [with_loop("Trainer")],
}


def rename(module, name):
    """Import the package anew, with the name changed in that module."""
    loader, path = importlib.machinery.SourceFileLoader, str(PACKAGE / module)
    code, get_code = (
        compile(re.sub(rf"\b{name}\b", f"{name}_old", Path(path).read_text()), path, "exec"),
        loader.get_code,
    )
    loader.get_code = lambda self, full: code if self.path == path else get_code(self, full)
    for each in [each for each in sys.modules if each.partition(".")[0] == "rngckpt"]:
        del sys.modules[each]
    loops.Plain.expects_position = False
    loops.rngckpt = ranks.rngckpt = importlib.import_module("rngckpt")


def check(module, train, names, directory):
    plain = ranks.alone(train, False, directory / "plain")
    ranks.alone(train, True, directory / "saved")
    checkpoints = sorted((directory / "saved").glob("*.ckpt"))
    checkpoints = checkpoints[:2] + [path for path in checkpoints if "validation" in path.name][:1]

    def renamed(name):
        rename(module, name)
        whole = train(True, directory / name)
        return whole, [train(True, directory / name / "resumed", path) for path in checkpoints]

    noticed = 0
    for name in names:
        whole, resumes = ranks.alone(renamed, name)
        assert (whole.digest, whole.losses) == (plain.digest, plain.losses), name
        for result in (whole, *resumes):
            assert ["[internal]" in text and "not exact" in text for text in result.warnings] in ([], [True]), name
            assert result.warnings or cases.same(result, plain), name
        noticed += any(result.warnings for result in (whole, *resumes))
    return noticed


@pytest.mark.full
@pytest.mark.parametrize(
    "module", [pytest.param(each, marks=[pytest.mark.newest] * ("transf" in each)) for each in JOBS]
)
def test_a_private_name_that_is_gone_costs_one_warning(module, tmp_path):
    names = sorted(private_names(module))
    assert sum(check(module, train, names, tmp_path / str(index)) for index, train in enumerate(JOBS[module]))
