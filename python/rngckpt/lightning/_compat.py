"""Every use of a private part of Lightning, under both of its package names."""

from __future__ import annotations

import contextlib
import functools
import importlib
import os
import signal
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import TYPE_CHECKING, Any, TypedDict

from .._base.guard import Guard, theirs
from .._base.patches import Function, Patches, assign_item, wrap_class
from .._base.versions import Tested
from .._native.signals import Handler

if TYPE_CHECKING:
    from lightning.pytorch import Callback, Trainer
    from lightning.pytorch.callbacks import ModelCheckpoint
    from lightning.pytorch.trainer.connectors.checkpoint_connector import _CheckpointConnector
    from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _ResultMetric
    from lightning.pytorch.utilities import CombinedLoader
    from torch import Tensor

# The names that a resume assigns to, or uses when it can no longer hand the loop back. Others fail where they are read.
_NEEDED = """
    _run_sanity_check _signal_connector._slurm_sigusr_handler_fn _checkpoint_connector.hpc_save_path
    _logger_connector._callback_metrics _logger_connector._logged_metrics _logger_connector._progress_bar_metrics
    _logger_connector._first_loop_iter _logger_connector._current_fx _logger_connector.on_batch_start
    fit_loop._combined_loader fit_loop._data_fetcher fit_loop._load_combined_loader_states fit_loop._restarting
    fit_loop._combined_loader_states_to_load fit_loop._last_train_dl_reload_epoch fit_loop.setup_data
    fit_loop.on_run_start fit_loop.on_advance_start fit_loop.on_advance_end fit_loop.on_run_end fit_loop.epoch_progress
    fit_loop.epoch_loop._results fit_loop.epoch_loop._should_accumulate fit_loop.epoch_loop._num_ready_batches_reached
    fit_loop.epoch_loop._on_before_fetch fit_loop.epoch_loop._on_after_fetch fit_loop.epoch_loop.on_advance_end
    fit_loop.epoch_loop.val_loop._results fit_loop.epoch_loop.val_loop._combined_loader
    fit_loop.epoch_loop.val_loop._has_run fit_loop.epoch_loop.val_loop._last_val_dl_reload_epoch
    fit_loop.epoch_loop.val_loop._module_mode.mode fit_loop.epoch_loop.val_loop._on_evaluation_end
    fit_loop.epoch_loop.val_loop._on_evaluation_model_eval fit_loop.epoch_loop.val_loop._on_evaluation_model_train
    fit_loop.epoch_loop._should_check_val_fx _logger_connector.on_batch_end _logger_connector.update_train_step_metrics
    lightning_module._on_before_batch_transfer _accelerator_connector.cluster_environment
    _checkpoint_connector._select_ckpt_path _checkpoint_connector._user_managed _checkpoint_connector._ckpt_path
    _checkpoint_connector._CheckpointConnector__max_ckpt_version_in_folder _checkpoint_connector.dump_checkpoint
    _signal_connector._original_handlers _signal_connector.received_sigterm
"""
_METRIC_TABLES = ("_callback_metrics", "_logged_metrics", "_progress_bar_metrics")
_META = ("fx", "name", "prog_bar", "logger", "on_step", "on_epoch", "enable_graph", "add_dataloader_idx")
_META += ("dataloader_idx", "metric_attribute")  # type: ignore[assignment]
_SUMS = ("value", "cumulated_batch_size", "has_reset", "_update_count", "_forward_cache", "_computed")


class Fetcher(TypedDict):
    fetched: int
    done: bool
    waiting: int  # batches fetched ahead
    index: int
    cycled: list[bool]


def package_of(trainer: Trainer) -> ModuleType:
    """`lightning.pytorch` or `pytorch_lightning`."""
    return importlib.import_module(type(trainer.fit_loop).__module__.partition(".loops")[0])


def wrap_choice_of_checkpoint(package: str, wrapper: Function) -> None:
    """`wrapper` gets the original, the connector, the stage and the script's `ckpt_path`, before any hook runs."""
    module = importlib.import_module(f"{package}.trainer.connectors.checkpoint_connector")
    wrap_class(module._CheckpointConnector, "_select_ckpt_path", wrapper)


def assigned_path(connector: _CheckpointConnector) -> Any:
    """What the script has assigned to `trainer.ckpt_path`."""
    return connector._ckpt_path if connector._user_managed else None


@contextlib.contextmanager
def hpc_checkpoints_hidden(connector: _CheckpointConnector) -> Iterator[None]:
    with Patches(Guard()) as patches:
        patches.skip(connector, "_CheckpointConnector__max_ckpt_version_in_folder")
        yield


class Loops:
    """One trainer's loops."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self.package = package_of(trainer)
        self.tested = Tested(self.package.__name__.partition(".")[0])
        self.tested.require(trainer, _NEEDED)
        self.fit = trainer.fit_loop
        self.epoch = self.fit.epoch_loop
        self.validation = self.epoch.val_loop
        self._logs = trainer._logger_connector
        self._call = self._module("trainer.call")
        self.tested.require(self._call, "_call_callback_hooks _call_lightning_module_hook")

    def _module(self, name: str) -> ModuleType:
        return importlib.import_module(f"{self.package.__name__}.{name}")

    # ---- Where we are.

    def accumulating(self) -> bool:
        automatic = self.trainer.lightning_module.automatic_optimization
        return bool(automatic and self.epoch._should_accumulate())

    def on_last_batch(self) -> bool:
        return bool(self.epoch._num_ready_batches_reached())

    def validates_by_time(self) -> bool:
        return getattr(self.trainer, "_val_check_time_interval", None) is not None

    def will_reuse_gradients(self) -> bool:
        """SWA adds an epoch for BatchNorm, at whose end Lightning steps once more on the last real gradients."""
        stock, trainer = self.package.callbacks.StochasticWeightAveraging, self.trainer
        averaging = (each for each in trainer.callbacks if isinstance(each, stock))
        return any(each._model_contains_batch_norm and trainer.current_epoch >= each.swa_end for each in averaging)

    def lottery_tickets(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Each weight that ModelPruning rewinds, and its first value. The first rewind leaves them in one storage."""
        for each in self.trainer.callbacks:
            layers = each._original_layers if isinstance(each, self.package.callbacks.ModelPruning) else None
            for layer in (layers or {}).values():
                for index, name in layer["names"]:
                    live = each._parameters_to_prune[index][0]
                    yield getattr(live, f"{name}_orig", getattr(live, name)), getattr(layer["data"], name)

    def modes_before_validation(self) -> dict[str, bool]:
        return dict(self.validation._module_mode.mode)

    # ---- Hooks that Lightning lacks.

    def skip_sanity_check(self, patches: Patches) -> None:
        patches.skip(self.trainer, "_run_sanity_check")

    def before_first_iterator(self, patches: Patches, wrapper: Function) -> None:
        """The original loads rank 0's state into every rank's stateful loaders."""
        patches.wrap(self.fit, "_load_combined_loader_states", wrapper)

    def around_early_stopping(self, patches: Patches, callback: Callback, wrapper: Function) -> None:
        patches.wrap(callback, "_run_early_stopping_check", wrapper)

    def keep_last_linked(self, patches: Patches, point: Callable[[str, str], bool]) -> None:
        """Lightning removes the old target of save_last="link", then the link, and only then makes the new link.

        Have `point(link, target)` move it, and first.
        """

        def link(original: Callable[..., None], trainer: Trainer, filepath: str, linkpath: str) -> None:
            if trainer.is_global_zero and point(linkpath, filepath):
                trainer.strategy.barrier()  # the other ranks are at the original's
            else:
                original(trainer, filepath, linkpath)

        def remove(owner: ModelCheckpoint, original: Callable[..., None], trainer: Trainer, filepath: str) -> None:
            last = owner.last_model_path
            if trainer.is_global_zero and os.path.islink(last) and os.path.realpath(last) == os.path.realpath(filepath):
                point(last, owner._last_checkpoint_saved)
            original(trainer, filepath)

        stock = self.package.callbacks.ModelCheckpoint
        for callback in self.trainer.checkpoint_callbacks:
            if getattr(callback, "save_last", None) == "link" and callback._link_checkpoint is stock._link_checkpoint:
                patches.wrap(callback, "_link_checkpoint", link, subject=self.trainer)
                patches.wrap(callback, "_remove_checkpoint", functools.partial(remove, callback))

    def around_loading(self, patches: Patches, wrapper: Function) -> None:
        """It gets the path of the checkpoint, once the model and the data have been set up."""
        patches.wrap(self.trainer._checkpoint_connector, "resume_start", wrapper)

    def around_restoring(self, patches: Patches, wrapper: Function) -> None:
        """The original loads the module, the data module and the callbacks, if there is a checkpoint."""
        patches.wrap(self.trainer._checkpoint_connector, "_restore_modules_and_callbacks", wrapper)

    def keep_files(self, patches: Patches) -> None:
        """Have no ModelCheckpoint remove or link a file."""
        for callback in self.trainer.checkpoint_callbacks:
            if isinstance(callback, self.package.callbacks.ModelCheckpoint):
                patches.skip(callback, "_remove_checkpoint")
                patches.wrap(callback, "_link_checkpoint", lambda *_: None, subject=self.trainer)

    def let_rotate_resumed(self, patches: Patches, callback: Callback) -> None:
        """Have a ModelCheckpoint rotate out the file that was resumed from, which Lightning would spare."""

        def should_remove(original: Function, *arguments: object) -> object:
            with contextlib.ExitStack() as undo:
                assign_item(vars(self.trainer._checkpoint_connector), "_ckpt_path", None, undo)
                return original(*arguments)

        patches.wrap(callback, "_should_remove_checkpoint", should_remove)

    def data_sources(self) -> dict[str, object]:
        """What `fit` was given: loaders, or the module or data module that makes them."""
        return {stage: self.loop(stage)._data_source.instance for stage in ("train", "validation")}

    def saves_directories(self) -> bool:
        """Whether a checkpoint is a directory, to which every rank writes."""
        strategy, stock = self.trainer.strategy, self.package.strategies
        if isinstance(strategy, stock.FSDPStrategy):
            return bool(strategy._state_dict_type == "sharded")
        if hasattr(stock, "ModelParallelStrategy") and isinstance(strategy, stock.ModelParallelStrategy):
            return bool(strategy._save_distributed_checkpoint)
        return isinstance(strategy, stock.DeepSpeedStrategy)

    def dump(self) -> dict[str, object]:
        checkpoint: dict[str, object] = theirs(self.trainer._checkpoint_connector.dump_checkpoint, False)
        return checkpoint

    # ---- Signals.

    def is_lightnings(self, handler: Handler) -> bool:
        return bool(type(handler).__module__ == type(self.trainer._signal_connector).__module__)

    def handler_before_fit(self, number: int) -> Handler:
        handler: Handler = self.trainer._signal_connector._original_handlers.get(number)
        return handler

    def terminated(self) -> SystemExit:
        """The exception by which Lightning ends on SIGTERM, but with a shell's status for that in place of 0."""
        ending: SystemExit = self._module("utilities.exceptions").SIGTERMException(128 + signal.SIGTERM)
        return ending

    def requeue_signals(self) -> list[int]:
        environment = self.trainer._accelerator_connector.cluster_environment
        return [int(environment.requeue_signal)] if getattr(environment, "auto_requeue", False) else []

    @contextlib.contextmanager
    def noting_sigterm(self) -> Iterator[None]:
        """A script may ask `trainer.received_sigterm` on its way out. Set earlier, that would end the loop."""
        try:
            yield
        except self._module("utilities.exceptions").SIGTERMException:
            self.trainer._signal_connector.received_sigterm = True
            raise

    def requeue_path(self) -> str:
        return str(self.trainer._checkpoint_connector.hpc_save_path(self.trainer.default_root_dir))

    def save_and_requeue(self, number: int) -> None:
        self.trainer._signal_connector._slurm_sigusr_handler_fn(number, None)

    # ---- Progress.

    def progress(self) -> dict[str, Any]:
        combined, self.fit._combined_loader = self.fit._combined_loader, None  # its state is not wanted here
        try:
            return {"counters": self.fit.state_dict(), "validated": self.validation._has_run}
        finally:
            self.fit._combined_loader = combined

    def set_progress(self, progress: dict[str, object]) -> None:
        """Set the counters as they were, and keep Lightning from guessing what a restart should change in them."""
        self.fit.load_state_dict(progress["counters"])
        self.validation._has_run = progress["validated"]
        for loop in (self.fit, self.epoch, self.validation):
            getattr(loop, "on_iteration_done", lambda: None)()  # from 2.5
            loop._restarting = False

    def restart_as_lightning_would(self, counters: dict[str, object]) -> None:
        """Take back a resume of ours. `counters` are the fit loop's in the checkpoint."""
        self.fit.load_state_dict(counters)
        self.fit._combined_loader = self.validation._combined_loader = None

    @contextlib.contextmanager
    def in_epoch(self, epoch: int) -> Iterator[None]:
        current = self.fit.epoch_progress.current
        before = current.completed, current.processed
        current.completed = current.processed = epoch
        try:
            yield
        finally:
            current.completed, current.processed = before

    def step_last_saved(self, callback: Callback) -> int | None:
        """A ModelCheckpoint saves once for each step, but keeps no record of that in the checkpoint."""
        return (
            callback._last_global_step_saved if isinstance(callback, self.package.callbacks.ModelCheckpoint) else None
        )

    def set_step_last_saved(self, callback: Callback, step: int) -> None:
        self.tested.assign(callback, _last_global_step_saved=step)

    def file_last_saved(self, callback: Callback) -> str:
        """That is not in the checkpoint either. Without it, last.ckpt is written once more as training ends."""
        return str(callback._last_checkpoint_saved)

    def set_file_last_saved(self, callback: Callback, path: str) -> None:
        self.tested.assign(callback, _last_checkpoint_saved=path)

    # ---- Loaders. A stage is "train" or "validation".

    def loop(self, stage: str) -> Any:
        return self.fit if stage == "train" else self.validation

    def combined(self, stage: str) -> CombinedLoader:
        return self.loop(stage)._combined_loader

    def set_up_data(self, stage: str) -> None:
        theirs(self.loop(stage).setup_data)

    def forget_loaders(self, stage: str) -> None:
        self.loop(stage)._combined_loader = None

    def will_load(self, stage: str) -> bool:
        due = self.fit._should_reload_train_dl if stage == "train" else self.validation._should_reload_val_dl
        return self.combined(stage) is None or bool(due)

    @staticmethod
    def _load_epoch_name(stage: str) -> str:
        return "_last_train_dl_reload_epoch" if stage == "train" else "_last_val_dl_reload_epoch"

    def load_epoch(self, stage: str) -> float:
        return getattr(self.loop(stage), self._load_epoch_name(stage))  # type: ignore[no-any-return]

    def set_load_epoch(self, stage: str, epoch: float) -> None:
        setattr(self.loop(stage), self._load_epoch_name(stage), epoch)

    @staticmethod
    def divert(
        patches: Patches, combined: CombinedLoader, iterables: Callable[[], object], states: Callable[[], object]
    ) -> None:
        """Have a CombinedLoader iterate `iterables()`, while all else sees the loaders that it was given."""

        def iterate(original: Function) -> object:
            loaders, combined._flattened = combined._flattened, iterables()
            try:
                return original()
            finally:
                combined._flattened = loaders

        patches.wrap(combined, "__iter__", iterate)
        patches.wrap(combined, "_state_dicts", lambda _: states())

    def fetcher_state(self) -> Fetcher:
        fetcher, mode = self.fit._data_fetcher, self.fit._combined_loader._iterator
        return {
            "fetched": fetcher.fetched,
            "done": fetcher.done,
            "waiting": len(getattr(fetcher, "batches", ())),
            "index": mode._idx,
            "cycled": list(mode._consumed) if self._cycles() else [],
        }

    def _cycles(self) -> bool:
        return bool(self.fit._combined_loader._mode == "max_size_cycle")

    def set_fetcher(
        self, state: Fetcher, iterables: list[object], iterators: list[Iterator[object]], waiting: list[list[object]]
    ) -> None:
        fetcher, mode, assign = self.fit._data_fetcher, self.fit._combined_loader._iterator, self.tested.assign
        assign(mode, iterables=iterables, iterators=iterators, _idx=state["index"])
        if self._cycles():
            assign(mode, _consumed=list(state["cycled"]))
        if hasattr(fetcher, "batches"):
            fetcher.batches = [(self.combine(parts), state["index"] - 1, 0) for parts in waiting]
        assign(fetcher, fetched=state["fetched"], done=state["done"])
        assign(fetcher, _start_profiler=self.epoch._on_before_fetch, _stop_profiler=self.epoch._on_after_fetch)

    def combine(self, parts: list[object]) -> object:
        return self._module("utilities.combined_loader").tree_unflatten(parts, self.fit._combined_loader._spec)

    def restart_fetcher(self) -> None:
        theirs(iter, self.fit._data_fetcher)

    def set_sampler_epochs(self) -> None:
        for loader in self.fit._combined_loader.flattened:
            theirs(self._module("loops.fit_loop")._set_sampler_epoch, loader, self.trainer.current_epoch)

    # ---- What Lightning does after each place from which a checkpoint can be saved.

    def call_hooks(self, hook: str, *arguments: object) -> None:
        theirs(self._call._call_callback_hooks, self.trainer, hook, *arguments)
        theirs(self._call._call_lightning_module_hook, self.trainer, hook, *arguments)

    def finish_epoch_start(self) -> None:
        self.call_hooks("on_train_epoch_start")
        self.fit.epoch_progress.increment_started()

    def run_batch(self, batch: object, guard: Guard) -> None:
        """Run a batch that had been fetched, moved to the device and counted as ready."""
        progress = self.epoch.batch_progress
        progress.total.ready -= 1
        progress.current.ready -= 1
        self.epoch._results.batch = batch
        with Patches(guard) as patches:
            patches.wrap(self.trainer.precision_plugin, "convert_input", lambda _, same: same)
            patches.wrap(self.trainer.lightning_module, "_on_before_batch_transfer", lambda _, same, **__: same)
            patches.wrap(self.trainer.strategy, "batch_to_device", lambda _, same, **__: same)
            patches.observe(progress, "increment_ready", after=patches.close)  # the step itself uses them again
            with Patches(guard) as logging:
                logging.wrap(self._logs, "on_batch_start", lambda *_, **__: logging.close())
                self.epoch.advance(_OneBatch(batch, self.fit._data_fetcher.done))

    def finish_batch(self, outputs: object, batch: object) -> None:
        self.call_hooks("on_train_batch_end", outputs, batch, self.epoch.batch_idx)
        self._logs.on_batch_end()
        self.epoch.batch_progress.increment_completed()
        self._logs.update_train_step_metrics()

    def enter_validation(self) -> None:
        self.trainer.validating = True
        theirs(self.validation._on_evaluation_model_eval)

    def finish_validation(self, from_epoch_end: bool) -> None:
        if from_epoch_end:
            self.validation.on_run_end()
        else:
            self.validation._on_evaluation_end()
            self.validation._on_evaluation_model_train()
        self.trainer.training = True
        self._logs._first_loop_iter = self.epoch.batch_progress.current.ready == 1

    def after_batch(self) -> None:
        self.epoch.on_advance_end(self.fit._data_fetcher)

    def skip_validation(self, patches: Patches) -> None:
        patches.skip(self.epoch, "_should_check_val_fx", False)

    def next_batch(self) -> None:
        self.epoch.advance(self.fit._data_fetcher)

    def remaining_batches(self) -> None:
        while not self.epoch.done:
            self.next_batch()
            self.after_batch()

    def finish_epoch_end(self) -> None:
        self.fit.epoch_progress.total.processed -= 1
        self.fit.epoch_progress.current.processed -= 1
        self.fit.on_advance_end()

    # ---- What `self.log` has summed so far.

    def owners_of_settings(self) -> dict[str, tuple[object, tuple[str, ...]]]:
        """Each with those of its public attributes that are no settings."""
        return {
            "trainer": (self.trainer, ("should_stop", "callbacks", "datamodule")),
            "trainer.fit_loop": (self.fit, ("trainer", "max_batches")),
            "trainer.fit_loop.epoch_loop": (self.epoch, ("trainer",)),
        }

    def reporter_classes(self) -> tuple[type, ...]:
        """Lightning's callbacks that leave training as it is. Not every release has all."""
        names = """Checkpoint ProgressBar Timer ModelSummary LearningRateMonitor DeviceStatsMonitor ThroughputMonitor
            BasePredictionWriter LearningRateFinder BatchSizeFinder"""
        return tuple(filter(None, (getattr(self.package.callbacks, name, None) for name in names.split())))

    def batch_being_logged(self) -> object:
        return self.epoch._results.batch

    def logged(self, batch_size: int | None) -> dict[str, object]:
        """Reads the tables directly: the public properties compute, and may wait for other ranks."""
        return {
            "tables": [dict(getattr(self._logs, name)) for name in _METRIC_TABLES],
            "first": self._logs._first_loop_iter,
            "hook": self._logs._current_fx,
            "batch_size": self.epoch._results.batch_size or batch_size,
            "sums": [{key: _sum_state(item) for key, item in loop._results.items()} for loop in self._logging_loops()],
        }

    def _logging_loops(self) -> tuple[Any, Any]:
        return self.epoch, self.validation

    def set_logged(self, state: dict[str, Any]) -> list[str]:
        """Return the keys that could not be set."""
        for name, table in zip(_METRIC_TABLES, state["tables"]):
            setattr(self._logs, name, dict(table))
        self._logs._first_loop_iter, self._logs._current_fx = state["first"], state["hook"]
        self.epoch._results.batch_size = state["batch_size"]
        lost = []
        for loop, sums in zip(self._logging_loops(), state["sums"]):
            loop._results.clear()
            for key, saved in sums.items():
                if (item := self._new_sum(saved)) is not None:
                    loop._results[key] = item
                elif saved["meta"]["on_epoch"] and not saved["sums"]["has_reset"]:
                    lost.append(key)
        return lost

    def let_logging_change(self, patches: Patches) -> None:
        """Lightning refuses a key that is logged with other arguments than before. A restored one gives way."""
        refusal = self._module("utilities.exceptions").MisconfigurationException

        def log(
            results: _ResultCollection,
            restored: set[str],
            original: Function,
            fx: str,
            name: str,
            *args: object,
            **kw: object,
        ) -> object:
            try:
                return original(fx, name, *args, **kw)
            except refusal:
                stale = {key for key in restored & results.keys() if key.startswith(f"{fx}.{name}")}
                if not stale:
                    raise
            restored -= stale
            for key in stale:
                del results[key]
            return original(fx, name, *args, **kw)

        for results in (loop._results for loop in self._logging_loops() if loop._results):
            patches.wrap(results, "log", functools.partial(log, results, set(results)))

    def _new_sum(self, saved: dict[str, Any]) -> _ResultMetric | None:
        result = self._module("trainer.connectors.logger_connector.result")
        sums = dict(saved["sums"])
        if "value" not in sums:
            metrics = dict(self.trainer.lightning_module.named_modules())
            sums["value"] = metrics.get(saved["meta"]["metric_attribute"])
        if sums["value"] is None or saved["own_group"]:
            return None
        meta = result._Metadata(**saved["meta"], reduce_fx=saved["reduce"])
        meta.sync = result._Sync(self.trainer.strategy.reduce, saved["sync"], saved["rank_zero_only"])
        item = result._ResultMetric(meta, "value" in saved["sums"]).to(self.trainer.strategy.root_device)
        self.tested.require(item, " ".join(name for name in sums if name.startswith("_")))
        vars(item).update(sums)
        return item


class _OneBatch:
    """Stands in for the data fetcher."""

    def __init__(self, batch: object, done: bool) -> None:
        self._batch, self.done = batch, done

    def __next__(self) -> tuple[object, int, int]:
        return self._batch, 0, 0


def _sum_state(item: _ResultMetric) -> dict[str, Any]:
    sync = item.meta.sync
    return {
        "meta": {name: getattr(item.meta, name) for name in _META},
        "reduce": item.meta.reduce_fx.__name__,
        "sync": sync.should,
        "rank_zero_only": sync.rank_zero_only,
        "own_group": sync.group is not None,
        "sums": {
            name: getattr(item, name)
            for name in _SUMS
            if name.startswith("_") or name in vars(item)
            if item.is_tensor or name != "value"
        },
    }
