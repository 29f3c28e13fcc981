"""Rules about the source that a reviewer would otherwise have to remember."""

import ast
from pathlib import Path

import pytest

import rngckpt
from rngckpt import _torch_private

PACKAGE = Path(rngckpt.__file__).parent
PUBLIC = {"_replace", "_asdict", "_exit"}  # of named tuples and os


def _private_attributes(path):
    """Those that it uses on other objects than self and its own modules, and does not define."""
    nodes = [node for node in ast.walk(ast.parse(path.read_text())) if isinstance(node, ast.Attribute)]
    own = {node.attr for node in nodes if isinstance(node.value, ast.Name) and node.value.id == "self"}
    return {node.attr for node in nodes if node.attr.startswith("_") and not node.attr.endswith("__")} - own - PUBLIC


def test_private_parts_of_a_framework_are_used_only_in_its_private_module():
    users = {path.name for path in PACKAGE.rglob("*.py") if _private_attributes(path)}
    assert "_torch_private.py" in users
    assert {name for name in users if not name.endswith("_private.py")} == set()


def test_a_private_part_of_torch_that_is_gone_is_named():
    with pytest.raises(rngckpt.Error, match=r"has no object\._last_yielded_worker_id.*upgrade rng-ckpt"):
        _torch_private.last_worker(object())
