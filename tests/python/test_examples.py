"""The examples of examples/pytorch on three ranks, and the guide that quotes them."""

import contextlib
import importlib
import io
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

import cases
import loops
import ranks
from conftest import OLDEST

ROOT = Path(__file__).resolve().parents[2]
EXAMPLES = ROOT / "examples" / "pytorch"

loops.preload(newest=not OLDEST)
if not OLDEST:
    for module in ("lightning.fabric", "torch.distributed.checkpoint.state_dict", "torch.distributed.fsdp"):
        importlib.import_module(module)


def run(script, *arguments):
    """Each rank's line of result, and rng-ckpt's warnings."""

    def on_rank(_rank):
        sys.path.insert(0, str(EXAMPLES))
        sys.argv = [script, *arguments]
        with ranks.heard() as heard, contextlib.redirect_stdout(io.StringIO()) as output:
            runpy.run_path(str(EXAMPLES / script))["main"]()
        return re.search(r"result (\w+)", output.getvalue())[1], heard

    environment = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "1"}  # unused: the ranks have met already
    results, heard = zip(*ranks.run(3, on_rank, environment=environment))
    return results, [text for texts in heard for text in texts]


def forget_manifest(checkpoint):
    import torch

    if checkpoint.endswith(".ckpt"):
        ranks.alone(
            lambda: torch.save({k: v for k, v in torch.load(checkpoint).items() if k != "rng_ckpt"}, checkpoint)
        )
    else:
        os.remove(f"{checkpoint}/rng.json" if os.path.isdir(checkpoint) else f"{checkpoint}.rng.json")


@pytest.mark.parametrize(
    ("script", "checkpoint"),
    [
        ("train.py", "step-6.pt"),
        pytest.param("sharded.py", "step-6", marks=pytest.mark.newest),
        pytest.param("with_fabric.py", "step-6.ckpt", marks=pytest.mark.newest),
        pytest.param("with_accelerate.py", "step-6", marks=pytest.mark.newest),
        pytest.param("with_trainer.py", "checkpoint-6", marks=pytest.mark.newest),
    ],
)
@pytest.mark.full
def test_an_example_resumes_exactly_within_an_epoch(script, checkpoint):
    checkpoint = f"checkpoints/{checkpoint}"
    whole, heard = run(script)
    assert (len(set(whole)), heard) == (3, [])
    assert run(script, checkpoint) == (whole, [])
    forget_manifest(checkpoint)
    results, heard = run(script, checkpoint)
    assert set(results).isdisjoint(whole)
    assert "not exact" in heard[0]


def test_the_guide_quotes_the_examples_as_they_are():
    lines = {line.strip() for path in EXAMPLES.glob("*.py") for line in path.read_text().splitlines()}
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "pytorch.md").read_text(), re.DOTALL)
    blocks = [block for block in blocks if "rngckpt" in block]
    quoted = {line.strip() for block in blocks for line in block.splitlines()} - {"..."}
    assert blocks
    assert quoted - lines == set()


@pytest.mark.newest
@pytest.mark.full
def test_the_table_of_exactness_has_the_rows_that_its_command_prints():
    command = [sys.executable, ROOT / "bench" / "exactness.py", "--only", "the loader's own generator"]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    rows = [line for line in output.splitlines() if line.startswith("| ")]
    table = (ROOT / "docs" / "exactness.md").read_text().splitlines()
    assert len(rows) == 4
    # How often the others are exact depends on their releases.
    assert {re.sub(r"no \d+", "no", row) for row in rows} <= {re.sub(r"no \d+", "no", row) for row in table}
    assert {row.split(" | ")[0][2:] for row in table} >= {*cases.NAMED, *loops.NAMED}
