"""Every use of a private part of torch and torchdata. Checked against torch 2.3 and 2.13, and torchdata 0.11."""

from __future__ import annotations

import contextlib
import datetime
from collections.abc import Callable, Iterator
from typing import Any

import torch

from ._messages import Code, Error


def _get(owner: Any, path: str) -> Any:
    for name in path.split("."):
        if not hasattr(owner, name):
            what = getattr(owner, "__name__", type(owner).__name__)
            raise Error(
                f"torch {torch.__version__} has no {what}.{name}, which rng-ckpt relies on; upgrade rng-ckpt",
                Code.VERSION,
            )
        owner = getattr(owner, name)
    return owner


def sparse_parts(tensor: Any) -> tuple[Any, Any]:
    """Indices and values as they are: coalescing would change the order of later sums."""
    return _get(tensor, "_indices")(), _get(tensor, "_values")()


# ---- torch.distributed


def default_store() -> Any:
    return _get(torch.distributed, "distributed_c10d._get_default_store")()


def gloo_group(store: Any, rank: int, size: int, timeout: datetime.timedelta) -> Any:
    return _get(torch.distributed, "ProcessGroupGloo")(store, rank, size, timeout)


@contextlib.contextmanager
def first_reduction(ddp: Any) -> Iterator[None]:
    """Have DDP take the block's backward passes for its first step, and lay its buckets out by them."""
    reducer = _get(ddp, "reducer")
    rebuild = _get(reducer, "_rebuild_buckets")
    _get(reducer, "prepare_for_forward")()
    _get(reducer, "prepare_for_backward")([])
    yield
    rebuild()


def stateful_comm_hooks(ddp: Any) -> list[str]:
    hooks = getattr(ddp, "_comm_hooks", ())
    return [type(state).__name__ for _, state in hooks if hasattr(state, "__dict__") and not hasattr(state, "rank")]


# ---- DataLoader


def is_stateful_loader(loader: Any) -> bool:
    """Whether it iterates as torchdata's StatefulDataLoader does."""
    iterate = getattr(type(loader), "__iter__", None)
    return str(getattr(iterate, "__module__", "")).startswith("torchdata.stateful_dataloader")


def is_standard_loader(loader: Any) -> bool:
    """Whether it is a DataLoader whose way of iterating we know."""
    base = torch.utils.data.DataLoader
    if not isinstance(loader, base):
        return False
    unchanged = all(getattr(type(loader), name) is _get(base, name) for name in ("__iter__", "_get_iterator"))
    return unchanged or is_stateful_loader(loader)


@contextlib.contextmanager
def substituted(loader: Any, **attributes: Any) -> Iterator[None]:
    """An iterator keeps what the loader had when it was made, so the loader itself need not stay changed."""
    before = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)  # DataLoader.__setattr__ refuses samplers
    try:
        yield
    finally:
        vars(loader).update(before)


def has_live_workers(loader: Any) -> bool:
    return bool(loader.persistent_workers) and _get(loader, "_iterator") is not None


def has_iterator(loader: Any) -> bool:
    return _get(loader, "_iterator") is not None


def drop_iterator(loader: Any) -> None:
    if has_live_workers(loader):
        _get(loader, "_iterator._shutdown_workers")()
    loader._iterator = None
    if is_stateful_loader(loader):
        loader.next_iter_state, loader._initial_iter_for_state_dict = None, False


def iterator_class() -> Any:
    return _get(torch.utils.data, "dataloader._BaseDataLoaderIter")


def dataset_in_use(iterator: Any) -> Any:
    """The dataset of a loader's iterator that has given a batch, or None."""
    return getattr(iterator, "_dataset", None) if getattr(iterator, "_num_yielded", 0) else None


def check_fetchers() -> None:
    _get(torch.utils.data, "_DatasetKind.create_fetcher")


def wrap_fetchers(wrap: Callable[[Callable[[], Any]], Any]) -> None:
    """In a worker: at the start of each pass, call `wrap` with the function that makes the pass's fetcher."""
    kind = _get(torch.utils.data, "_DatasetKind")
    create = _get(kind, "create_fetcher")

    def create_once(*args: Any) -> Any:
        # A dataset may iterate a DataLoader of its own, which must get a plain fetcher.
        if args[1] is not info.dataset:
            return create(*args)
        return wrap(lambda: create(*args))

    info: Any = torch.utils.data.get_worker_info()
    kind.create_fetcher = staticmethod(create_once)


def last_worker(iterator: Any) -> int:
    """Which worker of a StatefulDataLoader made the last batch."""
    return int(_get(iterator, "_last_yielded_worker_id"))


def holds_dataset_state(state: Any) -> bool:
    """Whether a StatefulDataLoader's state has anything from the dataset or its iterator."""
    if not isinstance(state, dict):
        return False
    own = any(state.get(key) is not None for key in ("dataset_state", "dataset_iter_state"))
    return own or any(holds_dataset_state(value) for value in state.values())
