"""What a script draws before it trains is the same at every start of its job. Each start is a new interpreter."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from test_launchers import python, site  # noqa: F401

DRAW = "print(json.dumps([random.random(), numpy.random.rand(), torch.rand(1).item()]))"
UNSEEDED = f"import json, random; random.random(); import numpy, torch; {DRAW}"
SEEDED = f"import json, random, numpy; random.seed(1); numpy.random.seed(1); import torch; torch.manual_seed(1); {DRAW}"


@pytest.fixture
def draws(site):  # noqa: F811
    return lambda code=UNSEEDED, **variables: json.loads(python("-c", code, **{**site, **variables}).stdout)


def all_differ(*lists):
    return all(len(set(column)) == len(lists) for column in zip(*lists))


@pytest.mark.full
def test_a_requeued_job_draws_the_same_in_each_of_its_steps_and_nobody_else_does(draws):
    first = [draws(SLURM_JOB_ID="7"), draws(SLURM_JOB_ID="7"), draws(SLURM_JOB_ID="7", SLURM_PROCID="1")]
    requeued = {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": "1"}
    assert [draws(**requeued), draws(**requeued), draws(**requeued, SLURM_PROCID="1")] == first
    assert all_differ(*first, draws(SLURM_JOB_ID="8", RNGCKPT_DIR="another"))


def test_a_script_that_seeds_itself_is_unchanged(draws):
    assert draws(SEEDED) == draws(SEEDED, RNGCKPT_DIR="")


@pytest.mark.full
@pytest.mark.parametrize("variable", ["RNGCKPT_DISABLE", "RNGCKPT_SITE_DEFAULT"])
def test_it_is_off_unless_asked_for(draws, variable):
    assert all_differ(draws(**{variable: "1"}), draws(**{variable: "1"}))
    assert not Path("job").exists()


def test_a_python_without_torch_is_left_alone_and_the_users_sitecustomize_runs(site):  # noqa: F811
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("print('own')")
    code = "import random, sys, sitecustomize; print(sitecustomize.__file__, 'rngckpt' in sys.modules, *sys.path[1:3])"
    paths = [site["PYTHONPATH"], str(Path("own").absolute())]
    said = python("-c", code, **{**site, "PYTHONPATH": ":".join(paths)}).stdout.split()
    assert said == ["own", f"{paths[1]}/sitecustomize.py", "False", *paths]
    assert not Path("job").exists()
    assert subprocess.run([sys.executable, "-c", "pass"], env=site, capture_output=True).stderr == b""


@pytest.mark.newest
@pytest.mark.full
def test_behind_the_users_sitecustomize_torch_and_numpy_still_start_alike(site, draws):  # noqa: F811
    Path("own").mkdir()
    Path("own/sitecustomize.py").touch()
    hidden = {"PYTHONPATH": f"own:{site['PYTHONPATH']}"}
    assert draws(**hidden)[1:] == draws(**hidden)[1:]
