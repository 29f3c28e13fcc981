"""Every use of a private part of torch and torchdata."""

from __future__ import annotations

import contextlib
import functools
import importlib
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from types import CodeType
from typing import TYPE_CHECKING, Any

import torch

from .._base.patches import wrap_class
from .._base.versions import Tested

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup
    from torch.nn import Module
    from torch.nn.parallel import DistributedDataParallel
    from torch.utils.data import DataLoader, Dataset

TORCH = Tested("torch")


# ---- torch.distributed


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def group_timeout(group: ProcessGroup) -> float:
    """How many seconds the group waits for a rank. Not every backend tells, so torch's default is the least."""
    timeouts = [torch.distributed.default_pg_timeout]
    with contextlib.suppress(AttributeError, RuntimeError):
        timeouts += [group._get_backend(device).options._timeout for device in group._device_types]
    return float(max(timeouts).total_seconds())


def check_reducer(ddp: DistributedDataParallel) -> None:
    TORCH.require(ddp, "reducer._rebuild_buckets reducer.prepare_for_forward reducer.prepare_for_backward")


@contextlib.contextmanager
def first_reduction(ddp: DistributedDataParallel) -> Iterator[None]:
    """Have DDP take the block's backward passes for its first step, and lay its buckets out by them."""
    ddp.reducer.prepare_for_forward()
    ddp.reducer.prepare_for_backward([])
    yield
    ddp.reducer._rebuild_buckets()


def holds_unreduced_gradient(layer: Module) -> bool:
    """As after a backward pass under FSDP's set_requires_gradient_sync(False)."""
    state = layer._get_fsdp_state() if hasattr(type(layer), "_get_fsdp_state") else None
    groups = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    for each in (each for group in groups for each in getattr(group, "fsdp_params", ())):
        whole = getattr(each, "_unsharded_param", None)
        if each.unsharded_accumulated_grad is not None or (whole is not None and whole.grad is not None):
            return True
    return False


def comm_hook_states(ddp: DistributedDataParallel) -> list[object]:
    return [state for _, state in ddp._comm_hooks]


# ---- torch.save


def wrap_archives(save: Callable[..., object], load: Callable[..., object]) -> None:
    """`save` gets the original, the object and the open archive, and `load` the original and the archive."""
    wrap_class(torch.serialization, "_save", save)
    wrap_class(torch.serialization, "_load", load)


def saving_into() -> str | None:
    """Within torch.save: the folder of the file that it writes, if it writes to one."""
    frame = inspect.currentframe()
    while frame and not (frame.f_globals is vars(torch.serialization) and "f" in frame.f_locals):
        frame = frame.f_back
    target = frame and frame.f_locals["f"]
    path = target if isinstance(target, (str, os.PathLike)) else getattr(target, "name", None)
    return os.path.dirname(os.path.realpath(path)) if isinstance(path, (str, os.PathLike)) else None


# ---- Layers and tensors


def inner_module(layer: Module) -> object:
    """What DDP, FSDP, torch.compile or Fabric has wrapped, or None if the layer is no such wrapper."""
    if str(type(layer).__module__).partition(".")[0] not in ("torch", "lightning", "lightning_fabric"):
        return None
    names = ("module", "_orig_mod", "_original_module", "_fsdp_wrapped_module")
    return next((layer._modules[name] for name in names if name in layer._modules), None)


def is_made(layer: Module) -> bool:
    """Whether its `__init__` has run."""
    return "_modules" in vars(layer) and "_parameters" in vars(layer)


def tables(layer: Module) -> tuple[dict[str, Any], ...]:
    """Its own layers, buffers and parameters."""
    return layer._modules, layer._buffers, layer._parameters


def persistent_buffers(layer: Module) -> dict[str, Any]:
    transient = layer._non_persistent_buffers_set
    return {name: each for name, each in layer._buffers.items() if each is not None and name not in transient}


def checkpointed(layer: Module) -> list[object]:
    """Its own tensors that are in a `state_dict`."""
    return [each for each in (*layer._parameters.values(), *persistent_buffers(layer).values()) if each is not None]


def version(tensor: Tensor) -> int:
    """How often it has been written in place."""
    return int(tensor._version)


def wrap_moves(wrapper: Callable[..., object]) -> None:
    """`wrapper` gets each layer whose tensors `to` or `cuda` converts."""
    wrap_class(torch.nn.Module, "_apply", wrapper)


# ---- torch.compile


@functools.cache
def shape_guide() -> Any:
    """The module that decides which shapes are dynamic, or None before torch 2.6."""
    with contextlib.suppress(ImportError):
        return importlib.import_module("torch._dynamo.pgo")
    return None


def turns_dynamic() -> bool:
    """Whether the compilation that is under way heeds the shapes of earlier ones."""
    return bool(torch._dynamo.config.automatic_dynamic_shapes)


def compilation() -> object:
    """Tells the compilation that is under way from all others."""
    return torch._guards.CompileContext.current_compile_id()


def forget_compiled(code: CodeType) -> None:
    torch._dynamo.eval_frame.remove_from_cache(code)


# ---- Deterministic kernels

_ATTENTION_BACKWARD = (
    "_scaled_dot_product_flash_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_flash_attention_backward",
    "_efficient_attention_backward",
)


def wrap_attention_backward(wrapper: Callable[..., object], names: tuple[str, ...] = _ATTENTION_BACKWARD) -> object:
    """`wrapper` gets a function that runs the kernel, and the device. It lasts while the result is kept.

    It is in torch's dispatcher, just above the device's kernels, so compiled and scripted code meet it too.
    """
    library, key = torch.library.Library("aten", "IMPL"), torch._C.DispatchKey.BackendSelect

    def kernel(operator: Any, gradient: object, query: Any, *args: object, **kwargs: object) -> object:
        below = (torch._C._dispatch_keys(query) & torch._C._dispatch_keyset_full_after(key)).highestPriorityTypeId()
        run = functools.partial(operator._op_dk, below, gradient, query, *args, **kwargs)
        return run() if query.is_meta else wrapper(run, query.device)

    TORCH.require(torch._C, "_dispatch_keys _dispatch_keyset_full_after _set_deterministic_algorithms")
    for name in names:
        operator = getattr(torch.ops.aten, name).default
        TORCH.require(operator, "_op_dk")
        library.impl(name, functools.partial(kernel, operator), key.name)
    return library


@contextlib.contextmanager
def strictly_deterministic() -> Iterator[None]:
    """Only if the lenient mode is on. The public call would also change Inductor's settings."""
    mode, lenient = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    torch._C._set_deterministic_algorithms(mode, warn_only=False)
    try:
        yield
    finally:
        torch._C._set_deterministic_algorithms(mode, warn_only=lenient)


def wrap_benchmark_setter(wrapper: Callable[..., None]) -> None:
    """`wrapper` gets the original and the value, whenever torch.backends.cudnn.benchmark is assigned."""
    setting = vars(type(torch.backends.cudnn))["benchmark"]
    setting.setter = functools.partial(wrapper, torch._C._set_cudnn_benchmark)


def machinery_keys(layer: torch.nn.Module) -> tuple[str, ...]:
    """The attributes of DDP or of a compiled module that each process makes for itself."""
    if isinstance(layer, torch.nn.parallel.DistributedDataParallel):
        return "reducer", "logger", "_has_rebuilt_buckets", "_lazy_init_ran", "_static_graph_delay_allreduce_enqueued"
    is_compiled = isinstance(layer, getattr(sys.modules.get("torch._dynamo.eval_frame"), "OptimizedModule", ()))
    return ("forward", "_forward", "dynamo_ctx") if is_compiled else ()


def composed_keys(layer: torch.nn.Module) -> tuple[str, ...]:
    """The attributes in which fully_shard and its kin keep their machinery. Each process names them anew."""
    contract = sys.modules.get("torch.distributed._composable.contract")
    return tuple(key for key in (contract.STATE_KEY, contract.REGISTRY_KEY) if key in vars(layer)) if contract else ()


def sharding_hook_keys(layer: torch.nn.Module) -> tuple[str, ...]:
    """Where fully_shard puts hooks at its first step, under numbers that differ between processes."""
    hooks = getattr(layer, "_state_dict_pre_hooks", {}).values()
    is_sharded = any(str(getattr(each, "__module__", "")).startswith("torch.distributed.fsdp") for each in hooks)
    return ("_state_dict_pre_hooks", "_load_state_dict_pre_hooks") if is_sharded else ()


def call_count_keys(optimizer: torch.optim.Optimizer) -> tuple[str, ...]:
    """Before torch 2.3, a scheduler counts its optimizer's steps there, only to warn of calls in the wrong order."""
    return ("_step_count",) if hasattr(vars(optimizer).get("step"), "_with_counter") else ()


def streams_positions() -> dict[type, tuple[str, ...]]:
    """The classes of a stream of `datasets`, and the attributes that each iteration of it makes anew."""
    module = sys.modules.get("datasets.iterable_dataset")
    classes = (getattr(module, name, None) for name in ("IterableDataset", "_BaseExamplesIterable"))
    return {each: ("_state_dict",) for each in classes if each}


def hook_steps(optimizer: torch.optim.Optimizer) -> None:
    """Only `__init__` has an optimizer's class call the hooks around a step."""
    optimizer._patch_step_function()


def awaits_backward(value: object) -> bool:
    """Whether it is a tensor whose graph still holds what a backward pass would free."""
    node = getattr(value, "grad_fn", None) if type(value) is torch.Tensor else None
    while node:
        try:
            if any(torch.is_tensor(getattr(node, name)) for name in dir(node) if name.startswith("_saved")):
                return True
        except RuntimeError:
            return False
        node = next((each for each, _ in node.next_functions if each), None)
    return False


def autocast_depth() -> int:
    torch.autocast_increment_nesting()
    return int(torch.autocast_decrement_nesting())


def set_autocast_depth(depth: int) -> None:
    while (now := autocast_depth()) != depth:
        (torch.autocast_increment_nesting if now < depth else torch.autocast_decrement_nesting)()


def autocast_accessors(device: str) -> tuple[Callable[..., object], ...]:
    """To get and set whether it is on, and then its type. They take the device from 2.4."""
    if hasattr(torch, "get_autocast_dtype"):
        found = (
            torch.is_autocast_enabled,
            torch.set_autocast_enabled,
            torch.get_autocast_dtype,
            torch.set_autocast_dtype,
        )
        return tuple(functools.partial(each, device) for each in found)
    on, of = ("_cpu", "cpu") if device == "cpu" else ("", "gpu")
    names = f"is_autocast{on}_enabled set_autocast{on}_enabled get_autocast_{of}_dtype set_autocast_{of}_dtype"
    return tuple(getattr(torch, name) for name in names.split())


# ---- torchmetrics


def metric_state(metric: Module) -> dict[str, Any]:
    """The sums inside a Metric, which its `state_dict` leaves out."""
    return {name: getattr(metric, name) for name in (*metric._defaults, "_update_count", "_forward_cache")}


def fits_metric(metric: Module, state: dict[str, Any]) -> bool:
    """A sum that starts as a scalar may take any shape."""
    shaped = {name: each for name, each in metric._defaults.items() if torch.is_tensor(each) and each.ndim}
    same = all(getattr(state.get(name), "shape", None) == each.shape for name, each in shaped.items())
    return same and state.keys() == metric_state(metric).keys()


def set_metric_state(metric: Module, state: dict[str, Any]) -> None:
    TORCH.assign(metric, **state, _computed=None)


# ---- DataLoader


ITERATOR_KEYS = ("_iterator", "next_iter_state", "_initial_iter_for_state_dict")


def is_stateful_loader(loader: DataLoader) -> bool:
    """Whether it iterates as torchdata's StatefulDataLoader does."""
    iterate = getattr(type(loader), "__iter__", None)
    return str(getattr(iterate, "__module__", "")).startswith("torchdata.stateful_dataloader")


def is_standard_loader(loader: DataLoader) -> bool:
    """Whether it is a DataLoader whose way of iterating we know."""
    base, cls = torch.utils.data.DataLoader, type(loader)
    if not isinstance(loader, base):
        return False
    TORCH.require(loader, "_iterator")
    TORCH.require(torch.utils.data, "_DatasetKind.create_fetcher")
    return (cls.__iter__ is base.__iter__ and cls._get_iterator is base._get_iterator) or is_stateful_loader(loader)


@contextlib.contextmanager
def substituted(loader: DataLoader, **attributes: object) -> Iterator[None]:
    """An iterator keeps what the loader had when it was made, so the loader itself need not stay changed."""
    before = {name: vars(loader)[name] for name in attributes}
    vars(loader).update(attributes)  # DataLoader.__setattr__ refuses samplers
    try:
        yield
    finally:
        vars(loader).update(before)


def own_iter(loader: DataLoader) -> Any:
    """The `__iter__` that makes a loader's real iterator, whatever a subclass or a patch has put around it."""
    cls = type(loader) if is_stateful_loader(loader) else torch.utils.data.DataLoader
    return inspect.unwrap(cls.__iter__)


def has_iterator(loader: DataLoader) -> bool:
    return loader._iterator is not None


def drop_iterator(loader: DataLoader) -> None:
    if loader.persistent_workers and has_iterator(loader):
        loader._iterator._shutdown_workers()
    loader._iterator = None
    if is_stateful_loader(loader):
        TORCH.assign(loader, next_iter_state=None, _initial_iter_for_state_dict=False)


def has_own_iterator_class(loader: DataLoader) -> bool:
    return type(loader)._get_iterator is not torch.utils.data.DataLoader._get_iterator and not is_stateful_loader(
        loader
    )


def mark_early_iterator(loader: DataLoader) -> None:
    TORCH.assign(loader, _initial_iter_for_state_dict=True)


def take_early_iterator(loader: DataLoader) -> bool:
    """Whether the iterator that a StatefulDataLoader made for its state is still the next."""
    is_next, loader._initial_iter_for_state_dict = loader._initial_iter_for_state_dict, False
    return bool(is_next)


def is_within_epoch(loader_state: Any) -> bool:
    """Of a StatefulDataLoader."""
    return bool(loader_state) and not loader_state.get("_iterator_finished")


def iterator_class() -> Any:
    return torch.utils.data.dataloader._BaseDataLoaderIter


def dataset_in_use(iterator: Any) -> object:
    """The dataset of a loader's iterator that has given a batch, or None."""
    return iterator._dataset if getattr(iterator, "_num_yielded", 0) else None


def wrap_fetchers(dataset: Dataset, wrap: Callable[[Callable[[], object]], object]) -> None:
    """In a worker: at the start of each epoch, call `wrap` with the function that makes the epoch's fetcher."""
    kind = torch.utils.data._DatasetKind
    create = kind.create_fetcher

    def create_fetcher(*args: object) -> object:
        # A dataset may iterate a DataLoader of its own, which must get a plain fetcher.
        return wrap(lambda: create(*args)) if args[1] is dataset else create(*args)

    kind.create_fetcher = staticmethod(create_fetcher)


def last_worker(iterator: Any) -> int:
    """Which worker of a StatefulDataLoader made the last batch."""
    return int(iterator._last_yielded_worker_id)


def holds_dataset_state(state: object) -> bool:
    """Whether a StatefulDataLoader's state has anything from the dataset or its iterator."""
    if not isinstance(state, dict):
        return False
    own = any(state.get(key) is not None for key in ("dataset_state", "dataset_iter_state"))
    return own or any(holds_dataset_state(value) for value in state.values())
