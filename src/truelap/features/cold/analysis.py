"""Where the time of a cold start went, from spans timed in Python and sampled native stacks."""

import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import groupby, pairwise
from statistics import median

from truelap.features.cold import cause_names as names
from truelap.features.cold.messages import CauseSpan, ColdRecord, Stack, TimedPart
from truelap.features.cold.result import Stage

# A stack gets the first cause whose pattern any of its frames matches.
_EVIDENCE = {
    names.CONTEXT: r":(cuInit|cuDevicePrimaryCtxRetain|cuCtxCreate|nvmlInit)",
    names.COMPILING: r"^lib(nvrtc|nvidia-ptxjitcompiler|nvJitLink|nvidia-nvvm|nvidia-gpucomp)",
    names.LIBRARIES: r":dlm?open$|^ld-linux",
    # The driver loads each kernel at its first launch or query.
    names.MODULES: r":(cu(Library|Module|Kernel|Func|Launch|Occupancy)|__cudaGetKernel)",
    names.CUDNN_TUNING: r":\w*cudnn_convolution|:cudnnBackend|:cudnnFind",
    names.HANDLES: r":(cublas|cudnn|cufft|cusolver|cusparse|curand|cutensor|nccl)\w*"
    r"(Create|Init|Plan|Heuristic|BackendFinalize|BackendGetAttribute|BackendSetAttribute)"
    r"|:\w*dnnl_primitive(_desc)?_create|:cu(da)?StreamCreate",
    names.ALLOCATOR: r":(cudaMalloc|cudaHostAlloc"
    r"|cuMem(Alloc|HostAlloc|Create|Map|SetAccess|Addr))",
}
_PATTERNS = {cause: re.compile(pattern, re.MULTILINE) for cause, pattern in _EVIDENCE.items()}

_CausedTime = tuple[float, float, str | None]  # start, end, and the cause if one is known


def split(record: ColdRecord) -> tuple[Stage, list[Stage]]:
    """Split the setup's and each call's time by cause, leaving out the sampler's own time."""
    pieces = list(_sampled_pieces(record.stacks, record.tunes_convolutions))
    spans = _innermost(record.spans)
    steady = median(record.steady)
    usual = _seconds_by_cause(record.warm_call, pieces, spans)

    def stage(part: TimedPart, is_call: bool) -> Stage:
        seen = _seconds_by_cause(part, pieces, spans)
        time = sum(seen.values())
        # What a warm call also does belongs to the work, however much it looks like a cause.
        work = {cause: min(seconds, steady) for cause, seconds in usual.items()} if is_call else {}
        excess = {cause: seconds - work.get(cause, 0.0) for cause, seconds in seen.items() if cause}
        causes = {cause: seconds for cause, seconds in excess.items() if seconds > 0}
        if is_call:
            causes[names.WORK] = max(0.0, min(steady, time - sum(causes.values())))
        ordered = dict(sorted(causes.items(), key=lambda pair: -pair[1]))
        ordered[names.REMAINDER] = max(0.0, time - sum(causes.values()))
        return Stage(time, ordered, part.new_memory)

    return stage(record.setup, False), [stage(call, True) for call in record.calls]


def _cause_of(frames: Sequence[str], tunes_convolutions: bool) -> str | None:
    text = "\n".join(frames)
    for cause, pattern in _PATTERNS.items():
        if cause == names.CUDNN_TUNING and (not tunes_convolutions or ":cudnnCreate" in text):
            continue
        if pattern.search(text):
            return cause
    return None


def _causes(stacks: Sequence[Stack], tunes_convolutions: bool) -> Iterator[str | None]:
    """Each stack's cause. Driver code that cannot be unwound takes the nearest full stack's."""
    for in_driver, group in groupby(stacks, key=lambda s: any(map(_in_driver, s.frames))):
        frames = [stack.frames for stack in group]
        cut_short = [in_driver and _in_driver(stack[-1]) for stack in frames]
        whole = next((s for s, cut in zip(frames, cut_short, strict=True) if not cut), ())
        for stack, cut in zip(frames, cut_short, strict=True):
            whole = whole if cut else stack
            yield _cause_of(whole, tunes_convolutions)


def _in_driver(frame: str) -> bool:
    return frame.startswith("libcuda.so")


def _sampled_pieces(stacks: Sequence[Stack], tunes_convolutions: bool) -> Iterator[_CausedTime]:
    """Charge the time since the last sample to each stack, as long ioctls delay the signal."""
    reached = 0.0
    for stack, cause in zip(stacks, _causes(stacks, tunes_convolutions), strict=True):
        if stack.began > reached:
            faulted = reached if cause else min(reached + stack.in_page_faults, stack.began)
            yield reached, faulted, names.PAGE_FAULTS
            yield faulted, stack.began, cause
        reached = max(reached, stack.ended)
    yield reached, float("inf"), None


def _innermost(spans: Sequence[CauseSpan]) -> list[_CausedTime]:
    """Cut the time axis into pieces, each with the cause of the innermost span that covers it."""
    waiting = sorted(spans, key=lambda span: span.began, reverse=True)
    edges = sorted({0.0, float("inf"), *(t for span in spans for t in (span.began, span.ended))})
    pieces: list[_CausedTime] = []
    begun: list[CauseSpan] = []
    for start, end in pairwise(edges):
        while waiting and waiting[-1].began <= start:
            begun.append(waiting.pop())
        while begun and begun[-1].ended <= start:
            begun.pop()
        pieces.append((start, end, begun[-1].cause if begun else None))
    return pieces


def _seconds_by_cause(
    part: TimedPart, sampled: list[_CausedTime], spans: list[_CausedTime]
) -> dict[str | None, float]:
    seconds: defaultdict[str | None, float] = defaultdict(float)
    for start, end, native in _within(sampled, part.began, part.ended):
        for began, ended, in_python in _within(spans, start, end):
            # A library that an import loads is part of that import; a context is not.
            seconds[native if native == names.CONTEXT else in_python or native] += ended - began
    return seconds


def _within(pieces: list[_CausedTime], start: float, end: float) -> Iterator[_CausedTime]:
    for i in range(bisect_left(pieces, start, key=lambda piece: piece[1]), len(pieces)):
        began, ended, cause = pieces[i]
        if began >= end:
            return
        yield max(began, start), min(ended, end), cause
