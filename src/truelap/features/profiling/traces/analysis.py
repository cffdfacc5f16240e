"""From a job's sums to its profile, with what the traces lack."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from statistics import fmean, median_low

from truelap._version import VERSION
from truelap.core.estimate import estimate
from truelap.core.units import plural
from truelap.features.profiling import tables
from truelap.features.profiling.result import Collectives, Profile
from truelap.features.profiling.rows import Books
from truelap.features.profiling.traces.arrivals import Arrivals, arrivals_of
from truelap.features.profiling.traces.job_sums import JobSums, StepTotals
from truelap.features.profiling.verdict import BUSY, bound_of_step
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.results.verdicts import Bound
from truelap.trace.cells import (
    BACKWARD,
    COMMUNICATION,
    COMPILING,
    DATA,
    FORWARD,
    OPTIMIZER,
    OTHER,
    UNKNOWN,
    Spent,
    phase_of,
)
from truelap.trace.exported.vocabulary import Kind
from truelap.trace.tensor_cores import slow_float32_share

_PHASES = DATA, FORWARD, BACKWARD, OPTIMIZER, COMMUNICATION, COMPILING, OTHER, UNKNOWN
_HOLDS_UP = 0.15  # share of a step; a straggler that costs this much is the verdict
_FEW_STEPS = 3  # with fewer, the profiler's own start can be what makes a rank late
_UNEVEN = 1.25  # mean step over median; from here on, the means do not describe the usual step
_MOST_NAMED = 3  # files that were left out


def profile_of(sums: JobSums, name: str, is_one_file: bool, skipped: Mapping[str, str]) -> Profile:
    steps = [step for rank in sums.ranks.values() for step in rank.steps.values()]
    tallies = {cell: Spent() for cell in sums.tallies}
    for cell, mean in tallies.items():
        mean.add(sums.tallies[cell], 1 / len(steps))
    on_device = any(tally.device for tally in tallies.values())
    books = Books(tallies, on_device, None, None, None, is_from_file=True)
    arrivals = arrivals_of(sums.ranks) if len(sums.ranks) > 1 else None
    straggler = arrivals.straggler if arrivals else None
    lengths = _lengths(steps)
    step = replace(estimate([*lengths.values()]), mean=fmean(each.window.seconds for each in steps))
    phases = books.rows(lambda cell: [phase_of(cell.origin)])
    calls = {module: count / len(steps) for module, count in sums.module_calls.items()}
    profile = Profile(
        name=name,
        step=step,
        steps=len(step.samples),
        verdict=Bound.UNKNOWN if sums.gpus else Bound.CPU,
        hardware=", ".join(dict.fromkeys(gpu["name"] for gpu in sums.used.values())) or "CPU",
        modules=tables.module_rows(books, sums.classes, calls),
        lines=tables.line_rows(books, lambda line: f"def {sums.functions[line]}"),
        limits={} if isinstance(sums.limits, str) else sums.limits,
        timeline=sums.timeline,
        traces=len(sums.files),
        phases={phase: phases[phase] for phase in _PHASES if phase in phases},
        idle=fmean(each.window.idle for each in steps) if on_device else None,
        communication=_communication(steps, arrivals),
        ranks=arrivals.ranks if arrivals else (),
        straggler=straggler.evidence["rank"] if straggler else None,
        straggler_phase=straggler.evidence["part"] if straggler else None,
        environment={"truelap": VERSION, "gpus": sums.used},
        findings=(
            *_findings(sums, books, step.mean, is_one_file),
            *filter(None, [straggler, _if_uneven(lengths)]),
        ),
        **tables.common_tables(books, sums.dtypes),
    )
    profile = replace(profile, verdict=_verdict(profile, sums, straggler))
    notes = [*_what_is_lacking(sums, profile), *_about_files(sums, arrivals, is_one_file, skipped)]
    return replace(profile, methods=dict(notes))


def _lengths(steps: list[StepTotals]) -> dict[str, float]:
    """Each step's mean over the ranks."""
    by_name = defaultdict[str, list[float]](list)
    for step in steps:
        by_name[step.window.name].append(step.window.seconds)
    return {name: fmean(lengths) for name, lengths in by_name.items()}


def _if_uneven(lengths: Mapping[str, float]) -> Finding | None:
    usual, longest = median_low(lengths.values()), max(lengths, key=lengths.__getitem__)
    if fmean(lengths.values()) <= _UNEVEN * usual:
        return None
    return findings.uneven_steps(step=longest, longest=lengths[longest], median=usual)


def _communication(steps: list[StepTotals], arrivals: Arrivals | None) -> Collectives | None:
    exposed = fmean(step.exposed for step in steps)
    if not (running := fmean(step.communicating for step in steps)):
        return None
    found = Collectives(exposed, max(0.0, running - exposed))
    if not arrivals or arrivals.transfer is None:
        return found
    waiting = fmean(rank.waiting for rank in arrivals.ranks)
    return replace(found, transfer=arrivals.transfer, waiting=waiting, longest=arrivals.longest)


def _verdict(profile: Profile, sums: JobSums, straggler: Finding | None) -> Bound:
    if sums.cut_short:  # work that is missing would look like an idle GPU
        return Bound.UNKNOWN
    if straggler and straggler.evidence["share_of_step"] >= _HOLDS_UP:
        return Bound.COMMUNICATION
    bound = bound_of_step(profile)
    needs_host_events = bound in (Bound.LAUNCH, Bound.HOST, Bound.SYNC)
    return Bound.UNKNOWN if needs_host_events and not _has_host_events(sums) else bound


def _has_host_events(sums: JobSums) -> bool:
    return bool(sums.kinds & {Kind.OPERATOR, Kind.STEP}) or sums.has_stacks


def _findings(sums: JobSums, books: Books, step: float, is_one_file: bool) -> Iterator[Finding]:
    if sums.cut_short:
        yield findings.trace_cut_short(files=sums.cut_short)
    if sums.size and not is_one_file and (missing := set(range(sums.size)) - sums.ranks.keys()):
        yield findings.missing_ranks(ranks=sorted(missing), size=sums.size)
    kernels = (pair for tally in books.tallies.values() for pair in tally.kernels.items())
    if share := slow_float32_share(kernels, step * max(1, sums.most_gpus), sums.used):
        yield findings.slow_precision(share=share)


def _what_is_lacking(sums: JobSums, profile: Profile) -> Iterator[tuple[str, str]]:
    """Each with the option of torch.profiler.profile that records it."""
    on_device = profile.clock == "device"
    if sums.cut_short:  # then what is missing may have been recorded
        return
    if sums.gpus and not on_device:
        yield "gpu", "the steps have no GPU events; add ProfilerActivity.CUDA to activities"
    if Kind.STEP not in sums.kinds:
        whole = "from its first launch on" if on_device else "as a whole"
        remedy = "give the profiler a schedule, and call its step() in the loop"
        yield "steps", f"none are marked, so the trace counts as one, {whole}; {remedy}"
    if not _has_host_events(sums):
        yield "host", "the trace has no host events; add ProfilerActivity.CPU to activities"
        return
    if not sums.classes and sums.has_stacks:
        yield "modules", "none is called from Python, as in compiled code or a CUDA graph"
    elif not sums.classes:
        yield "modules", "the trace has no Python calls; record them with with_stack=True"
    if Kind.OPERATOR in sums.kinds and not any(shapes for _, shapes in sums.dtypes):
        yield "shapes", "the trace has none; record them with record_shapes=True"
    if on_device and isinstance(sums.limits, str):
        yield "limits", sums.limits
    if on_device and profile.busy_share < BUSY and profile.verdict != Bound.DATA:
        yield "overhead", "the profiler slows the host, so without it the GPU is idle for less"


def _about_files(
    sums: JobSums, arrivals: Arrivals | None, is_one_file: bool, skipped: Mapping[str, str]
) -> Iterator[tuple[str, str]]:
    if is_one_file and sums.size and sums.size > 1:
        own = f"this is rank {next(iter(sums.ranks))} of {sums.size:,}"
        yield "ranks", f"{own}; give a folder with all to see who waits for whom"
    elif arrivals and arrivals.transfer is None:
        yield "ranks", "they have no steps and collectives in common, so no straggler was sought"
    elif arrivals and any(len(rank.steps) > arrivals.steps for rank in sums.ranks.values()):
        common = f"only {plural(arrivals.steps, 'step')} of theirs can be compared"
        yield "ranks", f"some lack steps that others have, so {common}; is a file missing?"
    elif arrivals and arrivals.straggler and arrivals.steps < _FEW_STEPS:
        steps = plural(arrivals.steps, "step")
        yield "ranks", f"in {steps}, the profiler's own start can make a rank late; record more"
    if sums.most_gpus > 1:
        yield "gpus", f"times are summed over a process's {sums.most_gpus} GPUs"
    left_out = [f"{file}, as {skipped[file]}" for file in list(skipped)[:_MOST_NAMED]]
    if len(skipped) > _MOST_NAMED:
        left_out.append(plural(len(skipped) - _MOST_NAMED, "more file"))
    if sums.malformed:
        left_out.append(plural(sums.malformed, "malformed event"))
    if left_out:
        yield "left out", "; ".join(left_out)
