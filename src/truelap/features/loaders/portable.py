"""Pickling a loader and its step to a file, and loading them in a new process."""

import pickle
import pkgutil
import sys
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints, modes
from truelap.introspect.patching import Patches

_REMEDY = (
    "Trials run in a new process, so that yours stays as it is. Put a function that returns "
    "(loader, step) in a file, and run `truelap loader FILE.py:FUNCTION`."
)


def pack(loader: Any, step: object, file: Path) -> None:
    import cloudpickle

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, value: Any) -> Any:
            if isinstance(value, sys.modules["torch"].utils.data.DataLoader):
                bare = SimpleNamespace(**vars(value))
                hookpoints.forget_iterator(bare)
                return object.__new__, (type(value),), vars(bare)
            if pytorch.is_optimizer(value):  # its own pickle drops what a subclass has added
                state = {name: part for name, part in vars(value).items() if name != "step"}
                return object.__new__, (type(value),), state
            if path := _path_of_settings(value):
                return pkgutil.resolve_name, (path,)
            if _is_whole_memory_map(value):
                order = "C" if value.flags.c_contiguous else "F"
                arguments = value.filename, value.dtype, "c", value.offset, value.shape, order
                return type(value), arguments
            return super().reducer_override(value)

    pickling = SimpleNamespace(__name__="cloudpickle", Pickler=Pickler)
    try:
        # Unlike pickle, torch.save keeps views of one storage together, and streams to the file.
        sys.modules["torch"].save((loader, step, modes.global_flags()), file, pickling)
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise TypeError(f"the loader or its step cannot be copied ({error}). {_REMEDY}") from None


def _path_of_settings(value: object) -> str | None:
    """The import path of an object that holds global settings, such as `torch.backends.cudnn`.

    Cloudpickle refers to plain modules by name, but not to these modules of special classes.
    """
    if isinstance(value, ModuleType) and type(value) is not ModuleType:
        return next((name for name, known in list(sys.modules.items()) if known is value), None)
    return "torch.backends.cuda:matmul" if value is pytorch.loaded().backends.cuda.matmul else None


def _is_whole_memory_map(value: Any) -> bool:
    numpy = sys.modules.get("numpy")
    mapped = numpy and type(value) is numpy.memmap and type(value.base).__name__ == "mmap"
    return bool(mapped and value.filename and value.mode != "c")


def unpack(file: Path) -> tuple[Any, Callable[[Any], object] | None]:
    import cloudpickle
    import torch

    def by_value(pickler: object, value: object) -> Any:
        """Pickle the script's classes and functions whole: spawned workers cannot import them."""
        if isinstance(value, (type, FunctionType)) and value.__module__ == "__main__":
            return pickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented

    Patches().attribute(ForkingPickler, "reducer_override", by_value)
    loader, step, flags = torch.load(file, weights_only=False)
    modes.set_global_flags(flags)
    return loader, step
