"""The library's files and folders depend on each other in one direction."""

import collections
import graphlib
import re
from pathlib import Path

import pytest

LIB = Path(__file__).resolve().parents[2] / "lib"
SOURCES = {
    path.relative_to(LIB): re.sub(r"/\*.*?\*/", "", path.read_text(), flags=re.DOTALL)
    for path in sorted(LIB.rglob("*.[ch]"))
    if path.parent.name != "include"
}
DEFINITION = re.compile(r"^(?!static|typedef)\w[^;(){}#\n]*?(\w+)\([^;{}]*\)\n\{", re.MULTILINE)


def uses():
    """Pairs of files: the first includes the second, or calls one of its functions."""
    homes = {name: path for path, text in SOURCES.items() for name in DEFINITION.findall(text)}
    assert homes["rngckpt_open"] == Path("open.c")
    for path, text in SOURCES.items():
        own = set(re.findall(r"^(?:static )?\w[^;(){}#\n]*?(\w+)\([^;{}]*\)\n\{", text, re.MULTILINE))
        calls = set(re.findall(r"(?<![.>\w])(\w+)\(", text)) if path.suffix == ".c" else set()
        yield from ((path, homes[name]) for name in calls & homes.keys() - own)
        yield from ((path, Path(name)) for name in re.findall(r'#include "(.*)"', text) if Path(name) in SOURCES)


def file_of(path):
    return str(path.with_suffix(""))


def folder_of(path):
    return path.parts[0] if len(path.parts) > 1 else "."


@pytest.mark.parametrize("unit_of", [file_of, folder_of])
def test_there_is_no_circle(unit_of):
    graph = collections.defaultdict(set)
    for user, used in uses():
        graph[unit_of(user)] |= {unit_of(used)} - {unit_of(user)}
    graphlib.TopologicalSorter(graph).prepare()
