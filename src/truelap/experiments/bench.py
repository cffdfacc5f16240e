"""`bench`: one callable on four clocks."""

from collections.abc import Callable
from functools import partial
from typing import Any

from truelap.analysis.timing import conclude
from truelap.backends import devices
from truelap.experiments.options import Options
from truelap.measure.callables import name_of, require_plain_callable
from truelap.measure.inputs import NamedInputs, inputs_of, require_on_host
from truelap.measure.job import Job, Setup
from truelap.measure.passes import Progress, run_passes, silent
from truelap.measure.randomness import random_state_kept
from truelap.results.timing import Timing


def bench(
    fn: Callable[..., object],
    /,
    *args: Any,
    setup: Setup | None = None,
    name: str | None = None,
    device: object = None,
    cache: str = "warm",
    warmup: float | None = None,
    budget: float = 1.0,
) -> Timing:
    """Time `fn(*args)`, on whatever devices, streams and threads it uses. Times are seconds.

    Args:
        setup: Runs before every call, outside the clocks. It returns that call's arguments as a
            tuple, or None to leave them as `args`.
        name: For reports; by default the callable's own.
        device: "cuda:1" makes that GPU current and reports its device time; "cpu" waits for no
            GPU. By default truelap finds the devices in use.
        cache: "cold" flushes the L2 cache before every call.
        warmup: Seconds of warm-up. By default it lasts until times settle, within the budget.
        budget: About the most to spend after the first call. Quick calls need far less.
    """
    return run(fn, args, setup, Options(name, device, cache, warmup, budget))


def run(
    fn: Callable[..., object],
    args: tuple[Any, ...],
    setup: Setup | None,
    options: Options,
    progress: Progress = silent,
    inputs: NamedInputs | None = None,
) -> Timing:
    require_plain_callable(fn, "fn")
    if setup is not None:
        require_plain_callable(setup, "setup")
    device = devices.resolve(options.device)
    inputs = inputs or partial(inputs_of, fn, args)
    if device == "cpu":
        require_on_host(inputs())
    # With `setup`, what the call does to its input is the user's to undo.
    watched = dict if setup else inputs
    with random_state_kept(), devices.made_current(device):
        job = Job(fn, args, setup, options.cache == "cold", device)
        measured = run_passes(job, options.budget, options.warmup, progress, watched)
    return conclude(measured, name_of(fn) if options.name is None else options.name)
