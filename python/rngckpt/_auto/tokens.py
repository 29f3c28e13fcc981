"""What ties a script's own checkpoint to our states.

A token is a manifest, or a reference to the ranks' shares. It is one more member of the archive that torch.save writes,
so the script loads just what it saved. Loading a file is no resume yet; loading an optimizer from it is.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

MEMBER = "rng_ckpt"

_DEPTH, _WIDTH = 4, 64
_REMEMBERED = 64


class Token(NamedTuple):
    text: bytes
    directory: str | None = None  # the checkpoint, if it is one


class _Loads:
    by_groups: dict[int, Token | None] = {}  # noqa: RUF012
    with_optimizer: Token | None = None  # of the last file that had an optimizer's state
    of_weights: Token | None = None  # of the last file, if it had none
    used_weights: Token | None = None


def parts_of(thing: object, depth: int = 0) -> Iterator[Any]:
    """It, and what lies near the top of it."""
    yield thing
    if isinstance(thing, (dict, list, tuple)) and depth < _DEPTH and not is_optimizers(thing):
        for item in itertools.islice(dict.values(thing) if isinstance(thing, dict) else thing, _WIDTH >> depth):
            yield from parts_of(item, depth + 1)


def is_optimizers(thing: object) -> bool:
    """Whether it is an optimizer's `state_dict`."""
    return isinstance(thing, dict) and "param_groups" in thing and "state" in thing


def note(thing: Any, token: Token | None, has_optimizer: bool = False) -> None:
    """The script has read `thing` from a checkpoint."""
    found = {id(each["param_groups"]): token for each in parts_of(thing) if is_optimizers(each)}
    _Loads.by_groups = dict(list((_Loads.by_groups | found).items())[-_REMEMBERED:])
    if found or has_optimizer:
        _Loads.with_optimizer, _Loads.of_weights = token, None
    elif token:
        _Loads.of_weights = token


def loaded() -> bool:
    return bool(_Loads.with_optimizer or _Loads.of_weights or _Loads.used_weights or any(_Loads.by_groups.values()))


def of_optimizer(state: Any) -> Token | None:
    """The script may have copied or converted the state since it was read."""
    if not is_optimizers(state):
        return None
    return _Loads.by_groups.get(id(state["param_groups"]), _Loads.with_optimizer if state["state"] else None)


def weights_loaded() -> None:
    _Loads.used_weights, _Loads.of_weights = _Loads.of_weights or _Loads.used_weights, None


def take_of_weights() -> Token | None:
    """Of a file without an optimizer's state, after which a module was loaded."""
    token, _Loads.used_weights = _Loads.used_weights, None
    return token
