"""Python imports this as it starts. It must parse on every Python, and then runs the sitecustomize that it hides."""

import os
import sys

if sys.version_info >= (3, 9):  # noqa: UP036
    import rngckpt_start

    rngckpt_start.watch()

_here = os.path.dirname(os.path.abspath(__file__))
_places = [(index, entry) for index, entry in enumerate(sys.path) if os.path.abspath(entry) == _here]
_this = sys.modules.pop(__name__)
for _index, _entry in reversed(_places):
    del sys.path[_index]
try:
    __import__(__name__)
except ImportError as _error:
    if getattr(_error, "name", __name__) != __name__:
        raise
finally:
    sys.modules.setdefault(__name__, _this)
    for _index, _entry in _places:
        sys.path.insert(_index, _entry)
