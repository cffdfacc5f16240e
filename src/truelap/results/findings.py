"""The catalogue of findings: each one's code, its evidence, and the words for it.

Features decide when a finding applies, and call its entry here with the evidence. That is saved
under the parameters' names, with times in seconds and shares from 0 to 1.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any, Generic, ParamSpec

from truelap.core.units import (
    amount,
    duration,
    long_duration,
    number,
    percent,
    plural,
    ratio_text,
    times,
)
from truelap.system.process_tree import describe_exit

_Evidence = ParamSpec("_Evidence")
_Words = tuple[str, str]  # the message and the remedy

FOR_ONE_ELEMENT = 10  # times the tolerance of the mean: rounding errors have a long tail
_LINES_NAMED = 3  # source lines in a message, so that it stays short
_MOST_RANGES = 12  # ranges of ranks in a message, so that it stays short
_NOT_SCALING = "These figures show that the job runs, and not how it scales."


@dataclass(frozen=True)
class Finding:
    """A warning about a measurement, with what to do about it.

    `code` and the keys of `evidence` are stable. The wording of `message` and `remedy` is not.
    """

    code: str
    message: str
    remedy: str
    evidence: dict[str, Any] = field(default_factory=dict, hash=False)


def within(finding: Finding, lead: str, **place: object) -> Finding:
    """A copy for a larger result: `lead` starts its message, and `place` joins its evidence."""
    return replace(finding, message=f"{lead}: {finding.message}", evidence=finding.evidence | place)


@dataclass(frozen=True)
class FindingKind(Generic[_Evidence]):
    """An entry of the catalogue. Calling it with evidence makes a `Finding`."""

    code: str
    words: Callable[_Evidence, _Words]

    def __call__(self, *args: _Evidence.args, **evidence: _Evidence.kwargs) -> Finding:
        return Finding(self.code, *self.words(*args, **evidence), evidence)

    def among(self, findings: Iterable[Finding]) -> Finding | None:
        return next((finding for finding in findings if finding.code == self.code), None)


CODES: list[str] = []


def _kind(code: str) -> Callable[[Callable[_Evidence, _Words]], FindingKind[_Evidence]]:
    CODES.append(code)
    return lambda words: FindingKind(code, words)


@_kind("input-mutated")
def input_mutated(*, inputs: list[str]) -> _Words:
    return (
        f"The call changes {' and '.join(inputs)}, so later calls get other input than the first.",
        "Make fresh input with setup= (--before-each on the command line). If the call only "
        "writes its output there, nothing is wrong.",
    )


@_kind("not-steady")
def not_steady(
    *,
    still_doing: Sequence[str] = (),
    clock: str = "wall",
    change: float = 0,
    warmup_time: float = 0,
    device_time: float = 0,
    wall_time: float = 0,
) -> _Words:
    if still_doing:
        seen = f"The calls were still {' and '.join(still_doing)} when the warm-up ended."
    elif change:
        way = "rose" if change > 0 else "fell"
        seen = f"{clock.capitalize()} time {way} by {abs(change):.0%} while it was being sampled."
    elif warmup_time:
        seen = f"Wall time rose from {duration(warmup_time)} in the warm-up, and was still rising."
    else:
        seen = f"The GPU was busy for {duration(device_time)} a call while it was traced, yet "
        seen += f"afterwards a whole call took only {duration(wall_time)}."
    return seen, (
        "Look for state that grows from call to call, and for other load on the machine. If the "
        "code is still warming up, raise warmup or budget."
    )


@_kind("few-samples")
def few_samples(*, samples: int, budget_needed: float) -> _Words:
    return (
        f"The answer rests on few samples: the budget had room for {samples}.",
        f"Raise budget to {duration(budget_needed)}: a confidence interval needs ten samples.",
    )


@_kind("slower-when-traced")
def slower_when_traced(*, device_time: float, pipelined_time: float) -> _Words:
    return (
        f"The GPU was busy for {duration(device_time)} while traced, yet untraced calls back to "
        f"back took {duration(pipelined_time)} each, so device time reads too high.",
        "Go by the pipelined time. Tracing adds code to kernels, which slows a few of them. If "
        "the GPU was still warming up, raise warmup.",
    )


@_kind("background-thread")
def background_thread() -> _Words:
    return (
        "Most calls ended with a new thread running, and the clocks do not wait for it.",
        "If the call starts the thread, join it inside the call, or return its Future.",
    )


@_kind("busy-thread")
def busy_thread(*, gil_wait: float) -> _Words:
    return (
        "Another thread keeps Python busy. A call that releases the GIL, as NumPy and PyTorch do, "
        f"waits {duration(gil_wait)} to get it back, and the host's clocks count that.",
        "Pause that thread while you measure, or move its work to another process.",
    )


@_kind("tracing-unavailable")
def tracing_unavailable(*, reason: str, remedy: str, used_events: bool) -> _Words:
    events = (
        "GPU time comes from CUDA events instead, which add a few microseconds, count the gaps "
        "between kernels and see only the caller's stream."
    )
    outcome = events if used_events else "Device time was not measured."
    return f"GPU work could not be traced: {reason}. {outcome}", remedy


@_kind("synchronizes")
def synchronizes(*, waits: int | None, lines: Sequence[dict[str, Any]] = ()) -> _Words:
    """Each of `lines` has its `waits`, the user's `line`, and a library's line `inside` or None."""

    def place(entry: dict[str, Any]) -> str:
        return " in ".join(filter(None, (entry["line"], entry["inside"])))

    at = "".join(f", at {place(entry)}" for entry in lines)
    if len(lines) > 1:
        shown, lead = lines[:_LINES_NAMED], ""
        if len({entry["line"] for entry in lines}) == 1 and all(e["inside"] for e in lines):
            shown, lead = [e | {"line": None} for e in shown], f", all within {lines[0]['line']}"
        at = f"{lead}: " + ", ".join(f"{entry['waits']} at {place(entry)}" for entry in shown)
        at += f", and at {plural(rest, 'other line')}" if (rest := len(lines) - len(shown)) else ""
    return (
        f"The host waits for the GPU {plural(waits, 'time')} inside the call{at}."
        if waits
        else "The call does not return while truelap blocks its stream: it waits for the GPU, or "
        "else launches more than the thousand or so kernels that can be queued.",
        "Look for .item(), .cpu(), .to(), nonzero(), printing or branching on a GPU value, and "
        "synchronize(). You need none of them for timing: truelap waits for the GPU itself.",
    )


@_kind("side-stream")
def side_stream(*, overrun: float) -> _Words:
    return (
        f"Work on another stream runs for {duration(overrun)} after the caller's stream has "
        "finished. Wall time includes it; timers that use CUDA events do not.",
        "If later code reads the result, make the caller's stream wait for the other one "
        "(wait_stream).",
    )


@_kind("allocates")
def allocates(*, allocations: float) -> _Words:
    return (
        f"A warm call asks the driver for GPU memory {plural(allocations, 'time')}, which is far "
        "slower than reusing the allocator's pool.",
        "Look for empty_cache(), results that pile up, sizes that keep growing, and libraries that "
        "allocate a workspace for each call.",
    )


@_kind("above-ceiling")
def above_ceiling(*, rate: float, unit: str, share: float, ceiling_name: str) -> _Words:
    return (
        f"{amount(rate, unit)} is {times(share)} the most that this GPU can do ({ceiling_name}), "
        "so the call does less work than was counted.",
        "Check flops and nbytes, and look for work that is skipped or cached. `truelap doctor` "
        "measures the GPU's ceilings again.",
    )


@_kind("slow-precision")
def slow_precision(*, share: float) -> _Words:
    return (
        f"Float32 matrix products or convolutions take {percent(share)} of the time, and use no "
        "tensor cores.",
        'Try torch.set_float32_matmul_precision("high"), which keeps three decimal digits in '
        "products, or else torch.autocast. truelap.compare shows what either changes.",
    )


@_kind("out-of-memory")
def out_of_memory(*, line: str | None, module: str | None, error: str) -> _Words:
    where = "".join(f" {word} {place}" for word, place in (("in", module), ("at", line)) if place)
    return (
        f"The step ran out of memory{where} ({error}).",
        "If activations take the most, use a smaller batch, autocast or activation checkpointing. "
        "If weights, gradients and optimizer state do, use a leaner optimizer, or shard them.",
    )


@_kind("throttled")
def throttled(*, device: str, clock_mhz: int, top_clock_mhz: int, reasons: list[str]) -> _Words:
    return (
        f"{device} ran at {clock_mhz} of {top_clock_mhz} MHz ({', '.join(reasons)}).",
        "A short burst will be faster than this. Compare only with runs under similar load and "
        "cooling.",
    )


@_kind("shared-device")
def shared_device(*, device: str = "", other_processes: int = 0, rank_count: int = 0) -> _Words:
    if rank_count:
        message = f"{rank_count} ranks share one GPU, so they take turns on it."
        return message, f"{_NOT_SCALING} Give each rank a GPU."
    return (
        f"{device} is also held by {plural(other_processes, 'other process')}, whose work would "
        "lengthen these times.",
        "Use a GPU that nothing else is using; nvidia-smi lists each GPU's processes.",
    )


@_kind("preloaded")
def preloaded(*, modules: list[str]) -> _Words:
    return (
        f"The statement imports {', '.join(modules)}, which truelap had already loaded in the new "
        "process, so that cost is missing.",
        "For an import from the standard library, use `python -X importtime`.",
    )


@_kind("clocks-disagree")
def clocks_disagree(
    *, candidate: str, baseline: str, device_ratio: float, wall_ratio: float
) -> _Words:
    return (
        f"{candidate} takes {ratio_text(device_ratio)} the device time of {baseline}, but "
        f"{ratio_text(wall_ratio)} its wall time.",
        "Wall time is what an eager caller waits for. Device time is what counts inside a CUDA "
        "graph, or while other work keeps the GPU busy. Choose with clock= or --clock.",
    )


@_kind("mean-differs")
def mean_differs(*, candidate: str, baseline: str, ratio: float, mean_ratio: float) -> _Words:
    return (
        f"{candidate} takes {ratio_text(ratio)} the time of {baseline} in a typical call, but "
        f"{ratio_text(mean_ratio)} on average: one of them has a cost that comes now and then.",
        "The verdict is about the typical call. To include that cost, time a loop of many calls.",
    )


@_kind("placement")
def placement(*, candidate: str, baseline: str) -> _Words:
    return (
        f"{candidate} and {baseline} work on different arrays, and where arrays lie in memory can "
        "alone change a time by a few percent.",
        "Give both the same arrays as arguments, or repeat the comparison in several processes.",
    )


@_kind("outputs-differ")
def outputs_differ(
    *,
    candidate: str,
    baseline: str,
    difference: str,
    error: float | None,
    tolerance: float | None,
    largest_error: float | None = None,
    on_new_values: bool = False,
) -> _Words:
    limit = limit_exceeded(error, largest_error, tolerance)
    domain = 'If the code may count on more about its inputs, pass check="given" (--check-given). '
    return (
        f"{candidate} does not return what {baseline} does: {difference}{limit and f'; {limit}'}.",
        (domain if on_new_values else "truelap.verify can tell which of them is wrong. ")
        + "If the difference is expected, raise tolerance. To compare the times of different "
        "things, pass check=False (--no-check).",
    )


def limit_exceeded(mean: float | None, largest: float | None, tolerance: float | None) -> str:
    """The error that is over its limit, with that limit; empty if neither is."""
    if mean and tolerance and mean > tolerance:
        return f"the relative error is {mean:.1e} on average, where {tolerance:.1e} is allowed"
    if largest and tolerance and largest > (limit := FOR_ONE_ELEMENT * tolerance):
        return (
            f"that is a relative error of {largest:.1e}, where one element is allowed {limit:.1e}"
        )
    return ""


@_kind("lower-precision")
def lower_precision(
    *, candidate: str, baseline: str, precision: str, error: float, tolerance: float
) -> _Words:
    return (
        f"{candidate} computes in {precision}, and differs from {baseline} by no more than that "
        f"precision's rounding explains: a relative error of {error:.1e} on average.",
        f"If that is accurate enough, accept it with tolerance={tolerance:g} (--tolerance "
        f"{tolerance:g}). Until then the check fails.",
    )


@_kind("partly-checked")
def partly_checked(*, candidate: str, parts: list[str]) -> _Words:
    return (
        f"Not everything about {candidate} could be checked: {'; '.join(parts)}.",
        "Check those parts yourself. Results are best returned as arrays, numbers or text.",
    )


@_kind("cached-result")
def cached_result(
    *,
    sign: str,
    candidate: str | None = None,
    time: float = 0,
    slow_call: float = 0,
    rate: float = 0,
    unit: str = "",
) -> _Words:
    seen = {
        "cache": "they were answered by functools.cache or lru_cache",
        "first call": f"the first took {duration(slow_call)}, and later ones returned one and the "
        f"same object in {duration(time)}",
        "rate": f"no hardware here can reach {amount(rate, unit)}",
        "stale": "the result stayed the same when the inputs got new values",
        "stored": "they returned an array that was filled earlier, without writing to it",
        "new values": f"they took {duration(time)}, but a call on new values takes "
        f"{duration(slow_call)}",
    }
    return (
        f"The timed calls{f' of {candidate}' if candidate else ''} skipped the work: {seen[sign]}.",
        "Check flops and nbytes, and look for a cache."
        if sign == "rate"
        else "To time the work, turn the cache off, or clear it with setup= (--before-each)."
        + (" To time the cache, pass check=False (--no-check)." if candidate else ""),
    )


@_kind("lazy-result")
def lazy_result(*, kind: str) -> _Words:
    return (
        f"The call returns a {kind} object, whose work is done only when it is read, so that work "
        "was not timed.",
        "Read it inside the call, as with list().",
    )


@_kind("tf32")
def tf32(*, devices: list[str]) -> _Words:
    return (
        f"On {', '.join(devices)}, float32 is multiplied as TF32, which keeps three decimal "
        "digits. Without TF32 the result agrees.",
        "For full precision, turn off allow_tf32 in torch.backends.cudnn and .cuda.matmul, or set "
        'jax_default_matmul_precision to "highest".',
    )


@_kind("random")
def random_outputs(*, devices: list[str]) -> _Words:
    return (
        f"On {', '.join(devices)}, two calls on the same input differ by more than the tolerance.",
        "Call eval() on a model with dropout, or pass random numbers in as arguments. Look also "
        "for races, and for memory that is read before it is written.",
    )


@_kind("no-steps")
def no_steps(*, has_laps: bool) -> _Words:
    unseen = (
        "No step was seen: no DataLoader was read, no PyTorch module was called and no backward "
        "pass ran."
    )
    if has_laps:
        remedy = "A loop without PyTorch can be timed only by laps. Nest laps to split it further."
        return f"{unseen} Only the program's laps were timed.", remedy
    return unseen, (
        "Check that the program reached its loop. For a loop without PyTorch, put "
        "`with truelap.lap('step'):` around its body."
    )


@_kind("watch-failed")
def watch_failed(*, error: str) -> _Words:
    return (
        f"truelap stopped watching after an error of its own, and the program ran on ({error}).",
        "The figures cover the steps before that. Please report this as a bug, with the traceback "
        "that -v or TRUELAP_VERBOSE=1 shows.",
    )


@_kind("slow-line")
def slow_line(
    *,
    line: str,
    inside: str | None,
    phase: str,
    time: float,
    share: float,
    gpu_idle: float | None,
    waits: bool,
    may_load: bool = False,
    outside: str | None = None,
) -> _Words:
    where = f"{line}, in {inside}," if inside else line
    if outside:
        remedy = "Make it cheaper or rarer, or let it run beside the loop."
        return f'{where} takes {percent(share)} of the run, in "{outside}".', remedy
    cost = f"{duration(time)} a step ({percent(share)})"
    if not waits:
        loading = " If it loads data, read ahead with truelap.prefetch." if may_load else ""
        return f"{where} takes {cost}.", f"Make it cheaper or rarer.{loading}"
    remedy = "Keep values on the GPU, and read them every few steps."
    if "isnan(tr_loss_step)" in where:
        remedy = "Trainer checks each loss: pass logging_nan_inf_filter=False to TrainingArguments."
    elif "synchronize(" in where:
        remedy = "Remove the call: PyTorch waits by itself wherever a value is needed."
    elif phase == "transfer":
        remedy = "Copy from pinned memory with non_blocking=True, or use truelap.prefetch."
    if gpu_idle is not None:
        remedy += f" That can win back only the GPU's idle time, {gpu_idle:.0%} of the step."
    return f"{where} waits for the GPU, {cost}, for work that was queued before it.", remedy


@_kind("speed-changed")
def speed_changed(
    *,
    how: str,
    step: int,
    before: float,
    after: float,
    phase: str | None,
    on_gpu: bool,
    line: str | None,
    workers: list[int] | None,
    samples: list[float] | None = None,
) -> _Words:
    """`how` is "jump" or "creep"."""
    change = f"from {duration(before)} to {duration(after)}"
    message = f"At step {step:,}, a step went {change}"
    if how == "creep":
        message = f"From step {step:,} on, a step crept {change}"
    if workers:
        message += f", as the loader went from {workers[0]} to {plural(workers[1], 'worker')}"
    if samples:
        sizes = " to ".join(number(round(size)) for size in samples)
        rates = (
            size / time if time else 0 for size, time in zip(samples, (before, after), strict=True)
        )
        message += f", as batches went from {sizes} samples"
        message += f" ({' to '.join(number(round(rate)) for rate in rates)} samples/s)"
    if phase or on_gpu:
        where = " in ".join(filter(None, ("the GPU's work" if on_gpu else "", phase)))
        message += f". Most of the change is in {where}" + (f", at {line}" if line else "")
    remedy = "Look at what the program does differently from that step on."
    if workers or samples:
        remedy = "The table of segments has each setting's own step and split."
    elif how == "creep" and after > before:
        remedy = "Look for something that grows with each step and is read again, such as a list "
        remedy += "of outputs, a metric that is never reset, or a longer sequence."
    return f"{message}.", remedy


def _cost(time: float, share: float) -> str:
    return f"{duration(time)} ({percent(share)} of the time)"


@_kind("recompiling")
def recompiling(*, count: int, guard: str | None, time: float, share: float) -> _Words:
    failed = f" The guard that failed: {guard}." if guard else ""
    return (
        f"torch.compile compiled again {plural(count, 'time')}, for {_cost(time, share)}.{failed}",
        "If a size changes, pass dynamic=True to torch.compile, or pad to a few sizes. If a Python "
        "number changes, pass it as a tensor. TORCH_LOGS=recompiles shows each case.",
    )


@_kind("shape-search")
def shape_search(*, work: str, benchmark: bool, time: float, share: float) -> _Words:
    """`work` is "attention" or "convolutions"."""
    does, remedy = "plans", "Pad or resize the inputs to a few shapes."
    if work == "attention":
        remedy = "Call torch.backends.cuda.enable_cudnn_sdp(False), or keep lengths fixed, as "
        remedy += 'cache_implementation="static" does for generate().'
    elif benchmark:
        does = "tries out kernels for"
        remedy = "Set torch.backends.cudnn.benchmark = False, or pad the inputs to a few shapes."
    return f"cuDNN {does} {work} anew for each new shape: about {_cost(time, share)}.", remedy


@_kind("gc-pauses")
def gc_pauses(*, count: int, time: float, share: float) -> _Words:
    return (
        f"Python's garbage collector stopped the program {plural(count, 'time')} to go through all "
        f"objects, for {_cost(time, share)}.",
        "Call gc.freeze() once the model and the data are loaded, so that it skips them. Remove "
        "any gc.collect() from the loop.",
    )


@_kind("memory-growing")
def memory_growing(
    *,
    memory: str,
    unit: str,
    rate: float,
    per_second: float,
    runs_out_in: float | None,
    holder: str | None,
    keeps_graph: bool,
    line: str | None,
) -> _Words:
    """`memory` is "host" or "GPU", and `rate` is bytes for each `unit`, a step or a call."""
    message = f"The {memory}'s memory grows by {amount(rate, 'B')} a {unit}"
    message += f" ({amount(per_second, 'B/s')})"
    if runs_out_in is not None:
        message += f", and at that rate runs out in about {long_duration(runs_out_in)}"
    if holder:
        held = "autograd graphs" if keeps_graph else "ever more"
        message += f". `{holder}` holds {held}" + (f", added at {line}" if line else "")
    remedy = "Keep only what is needed later: numbers in place of tensors, or the last few items."
    if keeps_graph:
        remedy = "Call .detach() or .item() on a tensor before you keep it or add it to a total."
    elif not holder:
        remedy = "Look for lists and caches that are never emptied, and for tensors that are kept "
        remedy += "or added up without .detach()."
    return f"{message}.", remedy


@_kind("allocator-retries")
def allocator_retries(*, count: int, time: float | None, share: float | None) -> _Words:
    cost = f", for about {_cost(time, share)}" if time and share else "; the cost was not measured"
    return (
        f"GPU memory was so full that PyTorch emptied its cache and asked again "
        f"{plural(count, 'time')}{cost}.",
        "Set PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or use a smaller batch.",
    )


@_kind("debug-mode")
def debug_mode(*, modes: dict[str, str], time: float | None, share: float | None) -> _Words:
    """`modes` has the way to turn each mode off, by its name."""
    cost = f"takes at least {_cost(time, share)}" if time and share else "slows the program"
    if time and share and "anomaly detection" not in modes:
        cost = f"takes up to {_cost(time, share)}"
    return (
        f"Debugging is on ({', '.join(modes)}), which {cost}.",
        f"Unless you are debugging, {', and '.join(modes.values())}.",
    )


@_kind("oversubscribed")
def oversubscribed(*, threads: int, cores: float, time: float, share: float) -> _Words:
    return (
        f"PyTorch runs {plural(threads, 'thread')} on {plural(cores, 'usable core')}, so the "
        f"calling thread waits for a core for {_cost(time, share)}.",
        f"Call torch.set_num_threads({max(1, int(cores))}), or set OMP_NUM_THREADS to that.",
    )


@_kind("cpu-contention")
def cpu_contention(
    *,
    compute: float,
    ran: float,
    queued: float,
    workers: int,
    worker_cores: float,
    cores: float,
    threads: int,
) -> _Words:
    return (
        f"The loader's workers slow the training thread. Of its {duration(compute)} a step, it ran "
        f"for {duration(ran)} and waited {duration(queued)} for a core: "
        f"{plural(workers, 'worker')} used {worker_cores:.1f} of {number(cores)} usable cores, "
        f"beside {plural(threads, 'torch thread')}.",
        "Use fewer workers or fewer threads (torch.set_num_threads), or make samples cheaper. "
        "`truelap loader` searches for the best numbers of both.",
    )


@_kind("duplicate-samples")
def duplicate_samples(*, with_one: int = 0, with_two: int = 0, shared: int = 0) -> _Words:
    seen = "two workers' samples differ only by their random numbers"
    if with_two:
        seen = f"an epoch has {plural(with_one, 'sample')}, but at least {with_two:,} with two"
        seen += " workers"
    elif shared:
        seen = f"two workers began with the same {plural(shared, 'sample')}"
    return (
        f"Each worker yields the whole dataset: {seen}. More workers repeat samples, which is no "
        "speed-up.",
        "In __iter__, yield only this worker's share, by torch.utils.data.get_worker_info().",
    )


@_kind("missing-ranks")
def missing_ranks(*, ranks: list[int], size: int, stale: Sequence[int] = ()) -> _Words:
    earlier = f" What was given for {listed(stale)} is from an earlier run." if stale else ""
    return (
        f"Of {plural(size, 'rank')}, nothing came from {listed(ranks)}.{earlier}",
        "Give the files of all ranks together, from every node. The figures cover the other ranks.",
    )


@_kind("trace-cut-short")
def trace_cut_short(*, files: list[str]) -> _Words:
    more = f" and {len(files) - 1:,} more are" if files[1:] else " is"
    return (
        f"{files[0]}{more} cut short or damaged, so some events could not be read.",
        "Any row may lack work, above all the GPU's, which the profiler writes last. Let the job "
        "live until the export ends, or record fewer steps.",
    )


@_kind("uneven-steps")
def uneven_steps(*, step: str, longest: float, median: float) -> _Words:
    return (
        f"{step} takes {duration(longest)}, and the median step {duration(median)}. All rows are "
        "means, so they do not describe the usual step.",
        "If the long steps only warm up, record later ones.",
    )


@_kind("shared-cores")
def shared_cores(*, rank_count: int, threads: int, cores: float) -> _Words:
    return (
        f"{plural(rank_count, 'rank')} with {plural(threads, 'thread')} in all share "
        f"{number(cores)} usable cores.",
        f"{_NOT_SCALING} Use fewer ranks or threads on a node.",
    )


@_kind("straggler")
def straggler(
    *,
    rank: int,
    part: str | None,
    line: str | None,
    excess: float | None = None,
    share_of_step: float = 0,
    share_of_run: float = 0,
    last_at: int = 0,
    collectives: int = 0,
) -> _Words:
    cost = f"keeps up in steady steps, but holds the others up for {share_of_run:.0%} of the run"
    if excess is not None:
        cost = f"works {duration(excess)} a step longer than the others"
        if collectives:
            cost = f"arrives last at {last_at:,} of {plural(collectives, 'collective')}, "
            cost += f"and holds the others up for {duration(excess)} a step"
        cost += f" ({percent(share_of_step)} of the step)"
    where = (f", most of it in {part}" if part else "") + (f" ({line})" if line else "")
    return f"Rank {rank} {cost}{where}.", (
        "The others wait for it. Look first at this rank's data, at its GPU, and at work that it "
        "alone does, such as logging or saving checkpoints."
    )


@_kind("ranks-disagree")
def ranks_disagree(*, fastest: float, slowest: float) -> _Words:
    return (
        "Ranks that communicate should have equal step times, but these range from "
        f"{duration(fastest)} to {duration(slowest)}, so truelap did not look for a straggler.",
        "Check that all files are from the same run, and that all ranks run the same loop.",
    )


@_kind("rank-failed")
def rank_failed(
    *, ranks: list[int], how: str, status: int = 0, stalled: float = 0, line: str | None = None
) -> _Words:
    """`how` is "hung", "died" or "left"."""
    cause = "ended while others were still communicating"
    if how == "hung":
        cause = f"hung, at {line}" if line else "hung"
        cause += f": no progress for {duration(stalled)}, while the rest waited"
    elif how == "died":
        cause = ", ".join(filter(None, ("died", describe_exit(status))))
    remedy = "Look at that rank's output first: any errors of other ranks follow from it."
    return f"{listed(ranks).capitalize()} {cause}.", remedy


def listed(ranks: Sequence[int]) -> str:
    """Ranks as text, such as `ranks 0-3, 7`."""
    groups = groupby(enumerate(sorted(ranks)), key=lambda pair: pair[1] - pair[0])
    runs = [[rank for _, rank in group] for _, group in groups]
    words = [f"{run[0]}-{run[-1]}" if len(run) > 2 else ", ".join(map(str, run)) for run in runs]
    more = sum(map(len, runs[_MOST_RANGES:]))
    text = ", ".join(words[:_MOST_RANGES]) + (f" and {more:,} more" if more else "")
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {text}"


NAMED_CAUSES: tuple[FindingKind[...], ...] = (
    recompiling,
    shape_search,
    gc_pauses,
    memory_growing,
    allocator_retries,
    debug_mode,
)
ABOUT_THE_MACHINE = {k.code for k in (throttled, shared_device, tracing_unavailable, busy_thread)}
ABOUT_SHARED_HARDWARE = {shared_device.code, shared_cores.code}
