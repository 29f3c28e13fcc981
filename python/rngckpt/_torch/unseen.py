"""Whether steps past the checkpoint of a stop would show, judged by the names in the user's code for a step."""

from __future__ import annotations

import contextlib
import inspect
import re
import types
from collections.abc import Iterator
from typing import Any

from .._base import plain
from .._base.patches import unpatched
from .._generators import search

STEPS = 2
MOST_SECONDS = 5.0  # for one step; the requeue waits for them

_WRITES = re.compile(
    r"print|pprint|open|write.*|save.*|dump.*|to_(csv|json|parquet|netcdf|pickle)|tofile|imwrite|imsave|touch|mkdir|"
    r"makedirs|remove|unlink|rename|replace|rmtree|system|Popen|subprocess|post|send|info|warning|error|debug|"
    r"experiment|loggers?|wandb|mlflow|add_(scalars?|images?|histogram|text|figure)|log_(?!dict$|softmax$|prob$).*|"
    r"report|exit|_exit"
)
_OF_A_STEP = re.compile(
    r"training_step|forward|backward|manual_backward|optimizer_(step|zero_grad)|lr_scheduler_step|"
    r"configure_gradient_clipping|transfer_batch_to_device|on_train_batch_.*|on_(before|after)_(?!.*valid).*|"
    r"compute_loss|on_((sub|(pre_)?optimizer_)?step|step_begin|step_end|substep_end)|on_exception|__call__|__getitems?__"
)


def _names(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names(constant)


def may_write(owners: list[Any]) -> bool:
    """Follows names through the user's methods and functions. A callback from a package is taken to write."""
    own = [each for cls in set(map(type, owners)) for each in search.methods(cls)]
    own += [
        unpatched(each)
        for owner in owners
        for name, each in plain.attributes(owner).items()
        if _OF_A_STEP.fullmatch(name)
    ]
    functions = [inspect.unwrap(each) for each in own if isinstance(each, types.FunctionType)]
    todo = [
        each
        for each in functions
        if _OF_A_STEP.fullmatch(each.__name__) or "." not in each.__qualname__ or each.__name__ == "<lambda>"
    ]
    seen = set(todo)
    for function in todo:
        names = set(_names(function.__code__))
        is_hook = function.__name__.startswith(("on_", "training")) and not function.__module__.startswith(
            "transformers."
        )
        if plain.is_installed(function.__module__) and not is_hook:
            continue
        if any(map(_WRITES.fullmatch, names)):
            return True
        scope = [function.__globals__.get(name) for name in names]
        with contextlib.suppress(ValueError):  # an empty cell
            scope += [cell.cell_contents for cell in function.__closure__ or ()]
        modules = [each for each in scope if type(each) is types.ModuleType and not plain.is_installed(each.__name__)]
        scope += [vars(module).get(name) for module in modules for name in names]
        called = [each for each in (*scope, *(f for f in functions if f.__name__ in names)) if inspect.isfunction(each)]
        todo += set(called) - seen
        seen.update(called)
    return False
