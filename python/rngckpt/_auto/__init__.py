"""Getting in with no edit. The shim calls `imported` as the import of a framework's module ends."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Mapping

from .._base.errors import Error
from .._runs import launch
from .._script import home
from .._torch import children, determinism
from . import frameworks, hooks

_INSTALLERS = {
    "torch": hooks.install,
    "state_dict_loader": frameworks.install_sharded_load,
    "state_dict_saver": frameworks.install_sharded_save,
    "stateful_dataloader": frameworks.install_stateful_loader,
    "data_loader": frameworks.install_accelerate_loaders,
    "accelerator": frameworks.install_accelerator,
    "fabric": frameworks.install_fabric,
    "trainer": frameworks.install_trainer,
}


def imported(name: str, at_import: Mapping[str, object]) -> None:
    """`at_import` has the states with which the global generators began."""
    if name == "torch":
        with contextlib.suppress(Error):  # a script that trains meets it again, and reports it
            launch.begin(at_import)
            children.install()
            home.begin()
        determinism.install()
    _INSTALLERS[name.rpartition(".")[2]](sys.modules[name])
