"""Makes a GPU run choose the same kernels in every process, so that a restart can give the same bits.

It begins once the script has both an optimizer and a parameter on a GPU, so a run on a CPU and a script that only
predicts keep their bits. torch's strict mode would raise errors that the script does not have without us. Its lenient
mode raises none, but leaves attention's backward pass as it is. So the mode is lenient, and strict within that pass.
"""

from __future__ import annotations

import functools
import os
import re
import sys
import warnings
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, cast

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from .._base import tensors
from .._base.errors import say
from .._base.patches import Function, wrap_class
from . import compat, compiling
from .ranks import Ranks

if TYPE_CHECKING:
    from types import FrameType

_SWITCH = "RNGCKPT_DETERMINISTIC"
_ALERT = re.compile(
    r"(.+?) (?:does not have a deterministic implementation|defaults to a non-deterministic algorithm)"
    r"|Deterministic behavior was enabled .* it uses (CuBLAS)"
)


class _Alerts:
    """Stands for the pattern in a filter of warnings. It hides torch's alerts, and names each operation once."""

    pattern = _ALERT.pattern

    def __init__(self) -> None:
        self._named: set[str] = set()

    def match(self, text: str) -> bool:
        found = _ALERT.match(text) if _run.is_ours else None
        if found and (name := found[1] or found[2]) not in self._named:
            self._named.add(name)
            _say(f"{name} has no deterministic form, so a resume may not give the same bits")
        return bool(found)

    def __reduce__(self) -> tuple[object, ...]:  # scikit-learn sends the filters to its workers
        return re.compile, (self.pattern,)


class _Run:
    def __init__(self) -> None:
        self.has_optimizer = self.has_gpu = self.has_rnn_dropout = False
        self.is_on = False
        self.chosen: bool | None = None  # what the script itself has said about deterministic algorithms
        self.wants_benchmark = False
        self.devices: set[object] = set()  # those that have run attention
        self.undo: list[Callable[[], object]] = []
        self.kept: list[object] = []

    @property
    def is_ours(self) -> bool:
        """Whether torch's mode is on because we have turned it on."""
        return self.is_on and self.chosen is None


_run = _Run()


def _say(text: str) -> None:
    if Ranks().is_first():
        say(text)


def install() -> None:
    wrap_class(torch.optim.Optimizer, "__init__", _optimizer_made)
    wrap_class(torch.nn.RNNBase, "__init__", _rnn_made)
    for name in "use_deterministic_algorithms", "set_deterministic_debug_mode":
        wrap_class(torch, name, _mode_set)
    compat.wrap_moves(_module_moved)


def reseeds_rnn_dropout() -> bool:
    """Whether the state of cuDNN's RNN dropout follows from the device's generator after each step."""
    return _run.is_on and _run.has_rnn_dropout


def _optimizer_made(original: Function, optimizer: torch.optim.Optimizer, *args: object, **kwargs: object) -> None:
    original(optimizer, *args, **kwargs)
    compiling.watch()
    _run.has_optimizer = True
    _consider(each for group in getattr(optimizer, "param_groups", ()) for each in group["params"])


def _module_moved(original: Function, module: torch.nn.Module, *args: object, **kwargs: object) -> object:
    result = original(module, *args, **kwargs)
    _consider(compat.tables(module)[2].values())
    return result


def _rnn_made(original: Function, layer: torch.nn.RNNBase, *args: object, **kwargs: object) -> None:
    original(layer, *args, **kwargs)
    _run.has_rnn_dropout |= bool(layer.dropout and layer.num_layers > 1)
    if reseeds_rnn_dropout():
        _reseed_after_steps()


def _consider(parameters: Iterable[object]) -> None:
    _run.has_gpu = _run.has_gpu or any(getattr(each, "is_cuda", False) for each in parameters)
    if _run.has_gpu and _run.has_optimizer and not _run.is_on and _run.chosen is not False and _is_wanted():
        turn_on()


@functools.cache
def _is_wanted() -> bool:
    value = os.environ.get(_SWITCH, "")
    if value not in ("", "0", "1"):
        _say(f'{_SWITCH} must be 0 or 1, not "{value}"; going on with 1')
    return value != "0"


def turn_on() -> None:
    _run.is_on = True
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")  # older releases of torch ask for it
    _run.wants_benchmark = torch.backends.cudnn.benchmark
    compat.wrap_benchmark_setter(_benchmark_set)
    torch.backends.cudnn.benchmark = _run.wants_benchmark
    done = ["cudnn.benchmark is off"]
    if _run.is_ours:
        torch.use_deterministic_algorithms(True, warn_only=True)
        _set_with_undo(torch.utils.deterministic, "fill_uninitialized_memory", False)
        cast("list[object]", warnings.filters).insert(0, ("ignore", _Alerts(), UserWarning, None, 0))
        _choose_attention()
        done.insert(0, "deterministic algorithms are on")
    if _run.has_rnn_dropout:
        _reseed_after_steps()
        done.append("RNN dropout is seeded at each step")
    _say(f"so that a resume gives the same bits on a GPU, {', '.join(done)}; {_SWITCH}=0 leaves this to the script")


def _set_with_undo(owner: object, name: str, value: object) -> None:
    _run.undo.append(functools.partial(setattr, owner, name, getattr(owner, name)))
    setattr(owner, name, value)


def _benchmark_set(original: Callable[[bool], None], value: bool) -> None:
    """cuDNN keeps what it has timed, so turning this off at the first step would be too late."""
    _run.wants_benchmark = value
    original(value and not _run.is_on)


def _is_the_scripts_call() -> bool:
    """torch.compile sets the mode again after each compilation."""
    frame: FrameType | None = sys._getframe()
    while frame and (package := str(frame.f_globals.get("__name__")).partition(".")[0]) == "rngckpt":
        if frame.f_code is turn_on.__code__:
            return False
        frame = frame.f_back
    return package != "torch"


def _mode_set(original: Function, *args: object, **kwargs: object) -> None:
    original(*args, **kwargs)
    if _is_the_scripts_call():
        _run.chosen = torch.are_deterministic_algorithms_enabled()
        while _run.undo:
            _run.undo.pop()()
        if _run.is_on and not _run.chosen:
            _run.is_on = False
            torch.backends.cudnn.benchmark = _run.wants_benchmark


def _choose_attention() -> None:
    """cuDNN's attention has no deterministic backward pass, and torch's strict mode passes it over too."""
    backends = torch.backends.cuda
    if backends.cudnn_sdp_enabled() and backends.math_sdp_enabled():
        backends.enable_cudnn_sdp(False)
        _run.undo.append(lambda: backends.enable_cudnn_sdp(True))
    _run.devices = {torch.device("cuda", index) for index in tensors.cuda_devices()}
    if not _run.kept:
        _run.kept.append(compat.wrap_attention_backward(_strictly))


def _strictly(backward: Callable[[], object], device: torch.device) -> object:
    """The mode is the whole process's, so another device's thread could meet it in an operation that then raises."""
    _run.devices.add(device)
    if not _run.is_ours or len(_run.devices) > 1:
        return backward()
    with compat.strictly_deterministic():
        return backward()


@functools.cache
def _reseed_after_steps() -> None:
    """cuDNN hides that state, but torch makes it anew from the device's generator whenever the generator is set."""

    def reseed(*_: object) -> None:
        if _run.is_on and torch.cuda.is_initialized() and not tensors.is_capturing():
            for generator in torch.cuda.default_generators:
                generator.set_state(generator.get_state())

    register_optimizer_step_post_hook(torch.compiler.disable(reseed))
