"""Runs as Python starts, and waits for torch to be imported. The script then gets the same start as in earlier runs.

Every Python of a job loads this file, so it imports nothing until then, loads on any Python 3, and never raises.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_STATE_GETTERS = {"random": "getstate", "numpy.random": "get_state"}

_at_import: "dict[str, object]" = {}  # the states with which those modules began
_watching = False


def is_wanted() -> bool:
    return bool(os.environ.get("RNGCKPT_DIR")) and os.environ.get("RNGCKPT_DISABLE", "0") in ("", "0")


def load(name: str) -> "Any":
    """The user's own rngckpt comes first. The site's goes on sys.path, where spawned workers will find it too."""
    import importlib.util

    if "rngckpt" not in sys.modules:
        spec = importlib.util.find_spec("rngckpt")
        if spec is None or spec.origin is None:  # a directory that merely has the name has no origin
            sys.path.append(os.path.join(os.path.dirname(os.path.dirname(os.path.abspath(__file__))), "python"))
    return importlib.import_module(name)


def _imported(name: str) -> None:
    try:
        if name == "torch":
            load("rngckpt._runs.launch").begin(_at_import)
        else:
            _at_import.setdefault(name, getattr(sys.modules[name], _STATE_GETTERS[name])())
    except Exception:  # a fit meets the same fault, and reports it
        pass


class _Finder:
    """Finds nothing itself, but learns when a module has been run."""

    def find_spec(self, name: str, path: "Any" = None, target: "Any" = None) -> "Any":
        if name != "torch" and name not in _STATE_GETTERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (each.find_spec(name, path, target) for each in later if hasattr(each, "find_spec"))
        spec: Any = next(filter(None, specs), None)
        if spec is None or getattr(spec.loader, "name", None) != name:  # that loader serves other modules too
            return spec

        def exec_module(module: "Any") -> None:
            del spec.loader.exec_module
            spec.loader.exec_module(module)
            _imported(name)
            if name == "torch" and self in sys.meta_path:
                sys.meta_path.remove(self)

        spec.loader.exec_module = exec_module
        return spec


def _is_asked() -> bool:
    """The library decides; this only spares the jobs of a site's default."""
    given = os.environ.get("RNGCKPT_SITE_DEFAULT") and os.environ.get("SLURM_RNGCKPT_GIVEN_RNGCKPT_DIR")
    return is_wanted() and given != os.environ["RNGCKPT_DIR"] and sys.version_info >= (3, 9)


def watch() -> None:
    global _watching
    if _watching or not _is_asked():
        return
    _watching = True
    if not os.path.isabs(os.environ["RNGCKPT_DIR"]):  # the script may change directory
        os.environ["RNGCKPT_DIR"] = os.path.abspath(os.environ["RNGCKPT_DIR"])
    for name in _STATE_GETTERS.keys() & sys.modules.keys():
        _imported(name)
    sys.meta_path.insert(0, _Finder())


def as_torch_backend() -> None:
    """torch calls this as its import ends. It serves where another sitecustomize has hidden ours."""
    if not _watching and _is_asked():
        _imported("torch")
