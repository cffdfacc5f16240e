"""`compare`: is another version really faster, and does it return the same?"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from typing import Any

from truelap.backends import devices
from truelap.core import checks
from truelap.core.log import progress, stage
from truelap.features.comparison import analysis
from truelap.features.comparison.contest import Contest
from truelap.features.comparison.outputs_check import Checked, check_outputs
from truelap.features.comparison.result import Candidate, Comparison
from truelap.features.correctness.program_state import ProgramState
from truelap.features.timing.api import benched
from truelap.features.timing.options import Options
from truelap.features.timing.result import Timing
from truelap.introspect.inputs import NamedInputs
from truelap.introspect.objects import arrays_in, bytes_of
from truelap.measure.rounds import Round, naming_errors
from truelap.measure.workload import Setup, Workload, random_state_kept
from truelap.results import findings
from truelap.results.findings import ABOUT_THE_MACHINE, Finding
from truelap.results.verdicts import Speed
from truelap.trace.tensor_cores import on_busiest_gpu, slow_float32_share

DEFAULT_BUDGET = 5.0  # seconds; close calls need many rounds, and clear cases stop early
_LONGEST_PILOT = 0.15  # seconds for each candidate's own `bench`, which only prepares the rounds
_PLACEMENT_BYTES = 1 << 16  # of a candidate's own arrays; the placement of fewer hardly matters
# Findings to drop: paired rounds cope with drift, and the pilot's samples decide nothing.
_OF_THE_PILOT_ONLY = (findings.not_steady.code, findings.few_samples.code)

Callables = Mapping[str, Callable[..., object]]


@dataclass(frozen=True)
class Rules:
    band: float = 0.01
    check: bool | str = True
    clock: str | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        checks.require_share("band", self.band)
        if isinstance(self.check, str) and self.check != "given":
            raise ValueError(f'check must be True, False or "given", not {self.check!r}')
        checks.require_clock(self.clock)
        if self.tolerance is not None:
            checks.require_amount("tolerance", self.tolerance, "relative error")


def compare(
    candidates: Callables | Sequence[Callable[..., object]],
    /,
    *args: Any,
    band: float = 0.01,
    check: bool | str = True,
    clock: str | None = None,
    tolerance: float | None = None,
    setup: Setup | None = None,
    budget: float = DEFAULT_BUDGET,
    **options: Any,
) -> Comparison:
    """Time each candidate on the same `args`, in paired rounds, against the first.

    Args:
        candidates: Callables by name, or a list of callables with different names.
        band: Differences within this share of the time count as equivalent.
        check: Whether to compare what the candidates return, and the gradients that they leave.
            "given" tries no new values.
        clock: "wall", "host", "pipelined" or "device". By default it is device time if the GPU
            limits every candidate's speed, and else wall time.
        tolerance: The mean relative error allowed between outputs; by default, that of the
            first candidate's precision.
        budget: About the most seconds to spend. The rounds stop once all verdicts are clear.

    `setup` and further options are those of `bench`.
    """
    if unknown := options.keys() - vars(Options()).keys():
        raise TypeError(f"compare() has no option {min(unknown)!r}; pass arguments by position")
    rules = Rules(band, check, clock, tolerance)
    return run(by_name(candidates), args, setup, Options(budget=budget, **options), rules)


def by_name(candidates: Any) -> Callables:
    if isinstance(candidates, (list, tuple)):
        names = [checks.name_of(fn) for fn in candidates]
        return named(names, candidates, "a dict such as {'old': f}")
    if not isinstance(candidates, Mapping):
        kind = type(candidates).__name__
        raise TypeError(f"candidates must be a dict such as {{'old': f, 'new': g}}, not {kind}")
    return named([str(name) for name in candidates], list(candidates.values()), "other keys")


def named(names: Sequence[str], callables: Sequence[Any], remedy: str) -> Callables:
    for name, fn in zip(names, callables, strict=True):
        checks.require_plain_callable(fn, f"candidate {name!r}")
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise ValueError(f"two candidates are named {twice[0]!r}; tell them apart with {remedy}")
    return dict(zip(names, callables, strict=True))


def run(
    candidates: Callables,
    args: tuple[Any, ...],
    setup: Setup | None,
    options: Options,
    rules: Rules,
    inputs: NamedInputs | None = None,
) -> Comparison:
    if len(candidates) < 2:
        raise ValueError(
            f"a comparison needs at least two candidates, not {len(candidates)}; bench times one"
        )
    device = devices.resolve(options.device)
    with random_state_kept(), devices.made_current(device), ExitStack() as cleanup:
        timings, workloads = {}, {}
        state = ProgramState({name: (fn, args) for name, fn in candidates.items() if rules.check})
        cleanup.callback(state.restore_unless_faulted)
        longest = 1.0 if options.threads > 1 else _LONGEST_PILOT
        pilot_budget = min(longest, options.budget / 4 / len(candidates))
        for name, fn in candidates.items():
            pilot = replace(options, name=name, budget=pilot_budget)
            given = Workload(fn, args, setup)
            with stage(name), naming_errors(name), benched(given, pilot, inputs) as warm:
                timings[name], workloads[name] = warm
            cleanup.callback(workloads[name].backend.close)
        clock, why = _choose_clock(timings, rules.clock)
        if teams := [workload.team for workload in workloads.values() if workload.team]:
            team = max(teams, key=lambda team: team.size)  # candidates may use different groups
            workloads = {name: replace(workload, team=team) for name, workload in workloads.items()}
            # A candidate without collectives was timed by each rank alone.
            by_rank = team.gather(timings)
            for name in workloads:
                timings[name] = max((own[name] for own in by_rank), key=lambda t: t.wall.median)
            options, rules = team.leaders((replace(options, group=None, device=None), rules))
            if rules.clock == "device":
                reason = "a collective's kernel time includes waiting for the other ranks"
                raise ValueError(f"clock='device' cannot judge ranks: {reason}")
            clock, why = rules.clock or "wall", "the slowest rank's time in each round"
        contest = Contest(timings, workloads, float(rules.band))
        contest.run(clock, float(options.budget))
        if clock not in contest.rounds:
            clock, why = "wall", "the rounds could not be traced"
        checked = Checked()
        if rules.check:
            progress("checking outputs")
            checked = check_outputs(
                workloads,
                timings,
                contest.call_times(),
                state,
                rules.tolerance,
                rules.check != "given",
            )

    entries = [_as_checked(contest.candidate(name, clock), checked) for name in candidates]
    about_times = _findings(entries, workloads, contest.rounds[clock])
    outputs = f"{checked.outcome}: {checked.detail}" if checked.detail else str(checked.outcome)
    return Comparison(
        name=" vs ".join(candidates) if options.name is None else options.name,
        candidates=tuple(entries),
        clock=clock,
        band=float(rules.band),
        methods={"clock": why, "stop": contest.stops[clock], "outputs": outputs},
        outputs=checked.outcome,
        findings=(*checked.findings, *about_times),
        environment=timings[entries[-1].name].environment,
    )


def _as_checked(candidate: Candidate, checked: Checked) -> Candidate:
    found = checked.about(candidate.name)
    rounding = found.get(findings.lower_precision.code)
    candidate = replace(
        candidate,
        outputs_differ=bool(rounding) or findings.outputs_differ.code in found,
        lower_precision=rounding.evidence["precision"] if rounding else None,
        replays=findings.cached_result.code in found,
    )
    if not candidate.is_wrong:
        return candidate

    def never_faster(verdict: Speed) -> Speed:  # a wrong answer is not a faster one
        return Speed.INCONCLUSIVE if verdict == Speed.FASTER else verdict

    clocks = {k: replace(j, verdict=never_faster(j.verdict)) for k, j in candidate.clocks.items()}
    return replace(candidate, verdict=never_faster(candidate.verdict), clocks=clocks)


def _choose_clock(timings: dict[str, Timing], asked: str | None) -> tuple[str, str]:
    for name, timing in timings.items():
        if asked == "device" and not analysis.has_device_time(timing):
            reason = "most calls do no GPU work" if timing.device else timing.methods["device"]
            raise ValueError(f"clock='device' cannot judge {name!r}: {reason}")
    return (asked, "as asked") if asked else analysis.default_clock(list(timings.values()))


def _findings(
    entries: list[Candidate], workloads: dict[str, Workload], rounds: list[Round]
) -> Iterator[Finding]:
    first, seen = entries[0].name, set()
    for entry in entries:
        own_memory = _has_own_arrays(workloads[entry.name], workloads[first])
        yield from analysis.about_candidate(entry, first, rounds, own_memory)
        for finding in entry.timing.findings:
            if entry.replays and finding.code == findings.cached_result.code:
                continue  # the check of outputs has said so
            if finding.code == findings.slow_precision.code:
                continue  # said once, below
            if finding.code not in (*_OF_THE_PILOT_ONLY, *ABOUT_THE_MACHINE):
                yield findings.within(finding, f"In {entry.name}", candidate=entry.name)
            elif finding.code in ABOUT_THE_MACHINE and finding.code not in seen:
                seen.add(finding.code)
                yield finding
    # If a candidate on the GPU does without those kernels, the user has found the remedy already.
    on_gpu = [entry.timing for entry in entries if entry.timing.kernels]
    slow = findings.slow_precision.among(f for timing in on_gpu for f in timing.findings)
    if slow and all(map(_has_slow_float32, on_gpu)):
        yield slow


def _has_slow_float32(timing: Timing) -> bool:
    """Whether such kernels are much of its GPU time, even if the host limits its speed."""
    kernels = on_busiest_gpu(timing.kernels)
    gpus = {label: timing.environment["gpus"].get(label, {}) for label in timing.devices}
    return bool(slow_float32_share(kernels, sum(time for _, time in kernels), gpus))


def _has_own_arrays(workload: Workload, other: Workload) -> bool:
    others = set(map(id, arrays_in(other.fn)))
    return bytes_of([a for a in arrays_in(workload.fn) if id(a) not in others]) >= _PLACEMENT_BYTES
