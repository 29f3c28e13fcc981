"""Rules about the source that a reviewer would otherwise have to remember."""

import ast
import functools
import importlib.util
import re
from pathlib import Path

import pytest

import rngckpt
from rngckpt._base.risks import Reason

PACKAGE = Path(rngckpt.__file__).parent
DOCS = Path(__file__).resolve().parents[2] / "docs"
SOURCES = [str(path.relative_to(PACKAGE)) for path in sorted(PACKAGE.rglob("*.py"))]
LAYERS = ["_base", "_native", "_generators", "_state", "_session", "_runs", "_torch"]
COLLECTIVE = {"all", "broadcast", "save", "save_memory", "fetch", "fetch_memory", "latest", "should_stop", "poll"}
# Documented, in named tuples, os, sys and sparse tensors.
PUBLIC = {
    "_make",
    "_replace",
    "_fields",
    "_exit",
    "_getframe",
    "_current_frames",
    "_is_immortal",
    "_indices",
    "_values",
}


@functools.cache
def _tree(name):
    """It is in no global, since the walks of other tests enter this module too."""
    return ast.parse((PACKAGE / name).read_text())


def _nodes(name, kind):
    return [node for node in ast.walk(_tree(name)) if isinstance(node, kind)]


def _imports(name):
    package = ".".join(["rngckpt", *Path(name).parent.parts])
    for node in _nodes(name, ast.Import):
        yield from (alias.name for alias in node.names)
    for node in _nodes(name, ast.ImportFrom):
        module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
        yield from (f"{module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("name", [name for name in SOURCES if name != "__init__.py"])
def test_imports_point_one_way(name):
    own = Path(name).parts[0].removesuffix(".py")
    allowed = LAYERS[: LAYERS.index(own) + 1] if own in LAYERS else [*LAYERS, own]
    allowed += ["_state"] * (own == "_generators")  # the search is a walk, and the walk reads generators
    allowed += {"transformers": ["accelerate"], "_auto": ["_script", "_logs"], "_logs": ["_script"]}.get(own, [])
    imported = [module.split(".") for module in _imports(name)]
    assert {parts[1] for parts in imported if parts[0] == "rngckpt"} <= set(allowed)
    at_once = {alias.name for node in _tree(name).body if isinstance(node, ast.Import) for alias in node.names}
    assert own not in LAYERS[: LAYERS.index("_torch")] or "torch" not in at_once


def test_only_the_session_makes_collective_calls():
    def calls(name):
        return any(n.attr in COLLECTIVE and "context" in ast.unparse(n.value) for n in _nodes(name, ast.Attribute))

    assert [name for name in SOURCES if calls(name)] == ["_session/session.py", "_session/stores.py"]


def private_names(name):
    """Those that a module uses on other objects than self, as attributes or in strings, and does not define."""
    attributes = _nodes(name, ast.Attribute)
    own = {node.attr for node in attributes if ast.unparse(node.value) == "self"}
    own |= {node.name for node in _nodes(name, ast.FunctionDef)}
    used = {node.attr for node in attributes}
    if "compat" in name:
        used |= {node.arg for node in _nodes(name, ast.keyword) if node.arg}
        texts = [node.value for node in _nodes(name, ast.Constant) if isinstance(node.value, str)]
        used |= {word for text in texts for word in re.findall(r"\w+", text)}
    return {each for each in used if re.fullmatch(r"_[a-zA-Z]\w*", each)} - own - PUBLIC


def test_private_parts_of_a_framework_are_used_only_in_its_compat_module():
    users = [name for name in SOURCES if private_names(name)]
    assert users == [
        "_logs/lightning_compat.py",
        "_state/_compat.py",
        "_torch/compat.py",
        "fabric/_compat.py",
        "lightning/_compat.py",
        "transformers/_compat.py",
    ]


def test_the_docs_list_every_reason_as_the_code_has_it():
    rows = re.findall(r"^\| `([a-z-]+)` \| (.*) \| (.*) \|$", (DOCS / "messages.md").read_text(), re.MULTILINE)
    assert [(code, remedy) for code, _, remedy in rows] == [(each.code, each.value[1]) for each in Reason]
    for (_, cause, _), reason in zip(rows, Reason):
        assert re.fullmatch(".+".join(map(re.escape, reason.value[0].split("{}"))), cause)


def test_every_reason_is_given_somewhere():
    given = {n.attr for name in SOURCES for n in _nodes(name, ast.Attribute) if ast.unparse(n.value) == "Reason"}
    assert given == set(Reason.__members__)
