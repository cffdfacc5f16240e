"""`bench`: one callable on four clocks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from truelap.backends import devices
from truelap.core.checks import name_of, require_plain_callable
from truelap.core.log import telling_of_long_work
from truelap.features.timing import explain
from truelap.features.timing.analysis import conclude
from truelap.features.timing.caching import CacheWatch
from truelap.features.timing.named import with_causes
from truelap.features.timing.options import Options
from truelap.features.timing.result import Timing
from truelap.introspect.inputs import NamedInputs, inputs_of, require_on_host
from truelap.measure.passes import run_passes
from truelap.measure.workload import Setup, Workload, random_state_kept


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
    sustain: float | None = None,
    threads: int = 1,
    group: object = None,
    explain: bool = False,
    flops: float | None = None,
    nbytes: float | None = None,
    items: float | None = None,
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
        sustain: Also run for this many seconds, for `burst` and `sustained`.
        threads: Also call from this many threads at once, for `threaded`.
        group: The torch.distributed group whose ranks all make this call. It is found by
            itself if the first call makes a collective.
        explain: Also find the `roofline`, `memory` and what a CUDA `graph` would gain.
        flops, nbytes: A call's arithmetic and memory traffic, for the `roofline`.
        items: How many items, such as images or tokens, a call handles; for `items_per_second`.
    """
    options = Options(
        name, device, cache, warmup, budget, sustain, threads, explain, flops, nbytes, group, items
    )
    with telling_of_long_work(name_of(fn) if name is None else name):
        return run(Workload(fn, args, setup), options)


def run(given: Workload, options: Options, inputs: NamedInputs | None = None) -> Timing:
    with benched(given, options, inputs) as (timing, _):
        return timing


@contextmanager
def benched(
    given: Workload, options: Options, inputs: NamedInputs | None
) -> Iterator[tuple[Timing, Workload]]:
    """Yields the timing, and the warmed-up workload for further calls in the same conditions."""
    fn, setup = given.fn, given.setup
    require_plain_callable(fn, "fn")
    if setup is not None:
        require_plain_callable(setup, "setup")
    device = devices.resolve(options.device)
    inputs = inputs or partial(inputs_of, fn, given.args)
    if device == "cpu":
        require_on_host(inputs())
    # With `setup`, what the call does to its input is the user's to undo.
    to_check = None if setup else inputs
    with random_state_kept(), devices.made_current(device):
        workload = replace(given, cold=options.cache == "cold", device=device)
        caches = CacheWatch(workload)
        measured = run_passes(workload, options.budget, options.warmup, to_check, options.group)
        timing = conclude(measured, name_of(fn) if options.name is None else options.name)
        timing = replace(timing, items=None if options.items is None else float(options.items))
        if team := measured.workload.team:
            timing = _slowest_rank(team.gather(replace(timing, rank=team.rank)), options)
        else:
            if replayed := caches.evidence(measured.workload, timing):
                timing = replace(timing, findings=(replayed, *timing.findings))
            timing = with_causes(timing, measured, float(options.budget))
            timing = explain.explain(timing, measured, options)
        yield timing, measured.workload


def _slowest_rank(ranks: list[Timing], options: Options) -> Timing:
    """The result that every rank returns: the slowest rank's, with all ranks' own attached."""
    slowest = max(ranks, key=lambda timing: timing.wall.median)
    asked = {
        "roofline": options.explain or options.flops is not None or options.nbytes is not None,
        "sustained": options.sustain is not None,
        "threaded": options.threads > 1,
    }
    skipped = {part: "this pass cannot run with ranks in lockstep" for part in asked if asked[part]}
    first = max(timing.first_call for timing in ranks)
    return replace(slowest, first_call=first, ranks=tuple(ranks), methods=slowest.methods | skipped)
