"""`tune_loader`: find the DataLoader settings that give the most steps a second."""

import multiprocessing
import sys
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from truelap.backends import pytorch
from truelap.core.checks import require_amount, require_name, require_plain_callable
from truelap.features.loaders import portable
from truelap.features.loaders.result import Tuning
from truelap.features.loaders.tuner import MOST_WORKERS, run
from truelap.introspect.objects import arrays_in
from truelap.system.children import ChildError


def tune_loader(
    loader: Any,
    step: Callable[[Any], object] | None = None,
    budget: float = 60,
    *,
    workers: Iterable[int] | None = None,
    name: str | None = None,
) -> Tuning:
    """Try settings of `loader` with `step(batch)` as the consumer, for up to `budget` seconds.

    With `workers`, only those numbers of workers are tried, and no other setting varies. Trials run
    in another process, so the loader, the model and the random state stay as they are.
    """
    require_loader_and_step(loader, step)
    require_name(name)
    counts = checked_counts(budget, workers)
    name = name or type(loader.dataset).__name__
    try:
        with tempfile.TemporaryDirectory(prefix="truelap-") as folder:
            if _packed_for_a_new_process(loader, step, file := Path(folder, "subject")):
                return run(partial(portable.unpack, file), budget, counts, name)
        return run(lambda: (loader, step), budget, counts, name, fork=True)
    except ChildError as error:
        raise RuntimeError(f"the loader or its step failed: {error}") from None


def require_loader_and_step(loader: object, step: object) -> None:
    data = sys.modules.get("torch.utils.data")
    if not (data and isinstance(loader, data.DataLoader)):
        raise TypeError(f"loader must be a torch DataLoader, not {type(loader).__name__}")
    if step is not None:
        require_plain_callable(step, "step")


def checked_counts(budget: float, workers: Iterable[int] | None) -> list[int] | None:
    """Check that such a tuning can run here, and return the distinct numbers of workers to try."""
    if sys.platform == "win32":  # nothing there would end the trials if this process were killed
        raise ValueError("a loader cannot be tuned on Windows; use Linux, as under WSL")
    require_amount("budget", budget, "seconds", positive=True)
    if workers is None:
        return None
    counts = list(workers) if isinstance(workers, Iterable) else [workers]
    whole = all(isinstance(n, Integral) and not isinstance(n, bool) for n in counts)
    if not counts or not whole or not all(0 <= n <= MOST_WORKERS for n in counts):
        raise ValueError(f"workers must list counts from 0 to {MOST_WORKERS}, not {workers!r}")
    return list(dict.fromkeys(map(int, counts)))


def _packed_for_a_new_process(loader: Any, step: object, file: Path) -> bool:
    """Copy the loader and its step to `file`, unless trials are to run in a fork."""
    can_fork = _can_fork(loader, step)
    if can_fork and (step is None or not _matmuls_can_crash_in_a_fork()):
        return False
    try:
        portable.pack(loader, step, file)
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


def _can_fork(loader: Any, step: object) -> bool:
    """Whether trials can run in a fork, which avoids pickling but cannot use a GPU."""
    torch = sys.modules["torch"]
    context = loader.multiprocessing_context
    method = context.get_start_method() if context else multiprocessing.get_start_method(True)
    # In a fork, the step would change the caller's own tensors if they are in shared memory.
    shared = any(isinstance(a, torch.Tensor) and a.is_shared() for a in arrays_in(step))
    forks = (method or multiprocessing.get_all_start_methods()[0]) == "fork"
    forks = forks and not multiprocessing.current_process().daemon
    return forks and not shared and not pytorch.usable_accelerator()
