"""`tune_loader`: find the DataLoader settings that give the most steps a second."""

import sys
import tempfile
from collections.abc import Callable, Iterable
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import Any

from truelap.core.checks import require_amount, require_name, require_plain_callable
from truelap.features.loaders.result import Tuning
from truelap.features.loaders.tuner import MOST_WORKERS, run
from truelap.introspect import portable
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
    context = loader.multiprocessing_context
    start = context.get_start_method() if context else None
    try:
        return portable.packed_unless_forkable((loader, step), step, file, start)
    except TypeError as error:
        raise TypeError(
            f"the loader or its step cannot be copied ({error}). Trials run in a new process, so "
            "that yours stays as it is. Put a function that returns (loader, step) in a file, and "
            "run `truelap loader FILE.py:FUNCTION`."
        ) from None
