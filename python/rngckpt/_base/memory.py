"""How much memory this process may still take."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from pathlib import Path

# By controller: where it is mounted, the files with the limit and the use, and the statistic for cache that can go.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", "memory.current", "inactive_file"),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def _figure(path: Path, name: str) -> int:
    words = path.read_text().split()
    return int(words[words.index(name) + 1])


def _rooms(root: Path) -> Iterator[int]:
    yield _figure(root / "proc/meminfo", "MemAvailable:") << 10
    for line in (root / "proc/self/cgroup").read_text().splitlines():
        _, controller, group = line.split(":", 2)
        if controller not in _CGROUPS:
            continue
        mount, limit, use, cache = _CGROUPS[controller]
        for folder in (root / mount / each.relative_to("/") for each in (Path(group), *Path(group).parents)):
            with contextlib.suppress(OSError, ValueError):  # it has no limit
                room = int((folder / limit).read_text()) - int((folder / use).read_text())
                yield room + _figure(folder / "memory.stat", cache)


def available(root: Path = Path("/")) -> int:
    """The least that the node and the job's cgroups allow, in bytes, or 0 if that is unknown."""
    with contextlib.suppress(OSError, ValueError):
        return min(_rooms(root))
    return 0
