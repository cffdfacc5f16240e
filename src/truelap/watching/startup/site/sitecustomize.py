"""`truelap run` puts this folder on PYTHONPATH, so that Python runs this before the program."""

import os
import sys
from importlib import import_module


def _start() -> None:
    folder = os.path.dirname(__file__)
    sys.path[:] = [entry for entry in sys.path if entry != folder]
    ours = sys.modules.pop("sitecustomize")
    try:
        import_module("sitecustomize")  # the user's own, which this file shadows
    except ModuleNotFoundError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
    # The program may start a Python that has no truelap of its own.
    sys.path.append(folder.rsplit(os.sep, 4)[0])
    try:
        if sys.version_info[:2] >= (3, 10):  # noqa: UP036
            import_module("truelap.watching.startup.boot").watch_on_import()
    finally:
        sys.path.pop()


_start()
