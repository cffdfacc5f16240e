"""Bringing users' objects into a child process: by a fork, or pickled through a file."""

import multiprocessing
import pickle
import pkgutil
import sys
from contextlib import ExitStack, suppress
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from types import FunctionType, ModuleType, SimpleNamespace
from typing import Any

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints, modes
from truelap.introspect.objects import arrays_in
from truelap.introspect.patching import Function, Patches
from truelap.introspect.source_lines import USER, owner_of


def packed_unless_forkable(value: object, step: object, file: Path, start: str | None) -> bool:
    """Pack `value` into `file`, unless a fork can use it.

    `step` is the part of it that computes, if any, and `start` its own way to start processes.
    """
    can_fork = _can_fork(step, start)
    if can_fork and (step is None or not _matmuls_can_crash_in_a_fork()):
        return False
    try:
        pack(value, file)
    except TypeError:
        if can_fork:  # the only way left, and a step with only small matmuls survives it
            return False
        raise
    return True


def _matmuls_can_crash_in_a_fork() -> bool:
    """OpenBLAS keeps locks of LLVM's OpenMP that a fork breaks. conda-forge pairs the two."""
    with suppress(OSError):
        libraries = Path("/proc/self/maps").read_bytes()
        return b"/libopenblas" in libraries and b"/libomp." in libraries
    return False


def _can_fork(step: object, start: str | None) -> bool:
    """Whether a fork will do, which avoids pickling but cannot use a GPU."""
    method = start or multiprocessing.get_start_method(True)
    forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    forks = forks and not multiprocessing.current_process().daemon
    # In a fork, the step would change the caller's own tensors if they are in shared memory.
    shared = any(pytorch.is_tensor(array) and array.is_shared() for array in arrays_in(step))
    return forks and not shared and not pytorch.usable_accelerator()


def pack(value: object, file: Path) -> None:
    """Raises TypeError, with the pickler's reason, if `value` cannot be copied."""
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
            if _is_users_function(value) and any(map(pytorch.is_tensor, arrays_in(value))):
                # Importing its module anew would give it other tensors than it has now.
                return _by_value(value, super().reducer_override)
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
        sys.modules["torch"].save((value, modes.global_flags()), file, pickling)
    except (pickle.PickleError, TypeError, AttributeError, RuntimeError, ValueError) as error:
        raise TypeError(str(error)) from None


def _is_users_function(value: object) -> bool:
    is_function = isinstance(value, FunctionType) and value.__module__ in sys.modules
    return is_function and owner_of(value.__code__.co_filename) == USER  # type: ignore[attr-defined]


def _by_value(function: FunctionType, reduce: Function) -> Any:
    import cloudpickle

    module = sys.modules[function.__module__]
    with ExitStack() as undo:
        if function.__module__ not in cloudpickle.list_registry_pickle_by_value():
            cloudpickle.register_pickle_by_value(module)
            undo.callback(cloudpickle.unregister_pickle_by_value, module)
        return reduce(function)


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


def unpack(file: Path) -> Any:
    import cloudpickle
    import torch

    def by_value(pickler: object, value: object) -> Any:
        """Pickle the script's classes and functions whole: spawned workers cannot import them."""
        if isinstance(value, (type, FunctionType)) and value.__module__ == "__main__":
            return pickle.loads, (cloudpickle.dumps(value),)
        return NotImplemented

    Patches().attribute(ForkingPickler, "reducer_override", by_value)
    value, flags = torch.load(file, weights_only=False)
    modes.set_global_flags(flags)
    return value
