"""The causes with names in a watched program: their cost in each step, and their findings."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from statistics import fmean, median

from truelap.backends.debug_modes import BLOCKING_LAUNCHES
from truelap.features.causes import growth, naming
from truelap.features.training.result import Aside
from truelap.features.training.steady import SortedSteps, total_time
from truelap.introspect.overheads import Overhead
from truelap.results import findings
from truelap.results.findings import Finding
from truelap.trace.host_costs import CUDNNS_KERNELS
from truelap.watching import journal
from truelap.watching.journal import FORWARD, NEW_SHAPE, RETRIED, GpuStep, Journal, StepSums
from truelap.watching.outliers import host_time, length

_MODEL = (journal.FORWARD, journal.BACKWARD, journal.OPTIMIZER)
_FEWEST_TO_COMPARE = 3  # steps with a mark, and steps without
_MOST_OF_THE_MODEL = 0.95  # share of its time; a few traced steps may have had more than is usual
_SLOWER = 1.5  # times the usual step; a new shape can make a step somewhat slower just by its size
_LATEST_WINDOW = 3  # traced steps; shapes that cannot be seen from outside may have stopped coming
_SETTLED = 3  # steps, after which memory and threads are as they will stay

_Price = Callable[[StepSums], float]  # the seconds of a row that go to one cause


def _in_model(sums: Sequence[float]) -> float:
    return sum(sums[phase] for phase in _MODEL)


def with_estimates(rows: Sequence[StepSums], kind: str | None, recorded: Journal) -> list[StepSums]:
    """The rows, with the overheads that no hook can time added to those that one has timed."""
    own = [row for row in rows if row.kind == kind and row.first]
    traced = [step for step in recorded.gpu_steps if step.kind == kind and step.busy is not None]
    queued = _share_queued(recorded)
    prices: dict[str, _Price] = {
        findings.shape_search.code: _price_of_planning(own, traced),
        findings.allocator_retries.code: _price_of(RETRIED, own, traced, lambda s: s.allocating),
        findings.oversubscribed.code: lambda row: queued * host_time(row.sums),
    }
    if traced and BLOCKING_LAUNCHES in (recorded.facts.debug_modes or ()):
        # Host and GPU take turns where they could overlap, which costs the shorter one's time.
        busy = fmean(step.busy or 0.0 for step in traced)
        prices[findings.debug_mode.code] = lambda row: min(
            busy * row.steps, max(0.0, host_time(row.sums) - busy * row.steps)
        )

    def charged(row: StepSums) -> StepSums:
        more = {
            (code, FORWARD): (time, 0) for code, price in prices.items() if (time := price(row))
        }
        return row._replace(overheads=journal.added_overheads(row.overheads, more)) if more else row

    return [charged(row) if row.kind == kind else row for row in rows]


def _share_of_model(
    traced: Sequence[GpuStep], cost: Callable[[GpuStep], float], rows: Sequence[StepSums]
) -> float:
    """A traced cost as a share of the model's time in `rows`, as tracing slows the rest of it."""
    untraced = [row for row in rows if row.label != journal.TRACED] or rows
    if not (traced and untraced):
        return 0.0
    in_model = median(_in_model(row.sums) / row.steps for row in untraced)
    return min(_MOST_OF_THE_MODEL, median(map(cost, traced)) / in_model) if in_model else 0.0


def _price_of(
    mark: int, rows: Sequence[StepSums], traced: Sequence[GpuStep], cost: Callable[[GpuStep], float]
) -> _Price:
    """What the steps with a mark lose: as traced ones did, or else as against the others."""
    if marked := [step for step in traced if step.sums[mark]]:
        share = _share_of_model(marked, cost, [row for row in rows if row.sums[mark]])
        return lambda row: share * _in_model(row.sums) * row.sums[mark] / row.steps
    plain = [row for row in rows if not row.sums[mark]]
    if min(len(plain), len(rows) - len(plain)) < _FEWEST_TO_COMPARE:
        return lambda row: 0.0
    usual = median(length(row.sums, row.steps) for row in plain)
    in_model = median(_in_model(row.sums) / row.steps for row in plain)

    def price(row: StepSums) -> float:
        timed = sum(seconds for seconds, _ in row.overheads.values())
        longer = (length(row.sums, row.steps) - usual) * row.steps
        lost = min(longer, _in_model(row.sums) - in_model * row.steps) - timed
        return lost if row.sums[mark] and lost > (_SLOWER - 1) * usual else 0.0

    return price


def _price_of_planning(rows: Sequence[StepSums], traced: Sequence[GpuStep]) -> _Price:
    if not any(CUDNNS_KERNELS.search(kernel.symbol) for step in traced for kernel in step.kernels):
        return lambda row: 0.0
    for_new = _price_of(NEW_SHAPE, rows, traced, lambda step: step.planning)
    # Shapes can change inside the model too, as in a detector, while its input keeps its own.
    unmarked = [step for step in traced if not step.sums[NEW_SHAPE]][-_LATEST_WINDOW:]
    unmarked = unmarked if all(step.planning for step in unmarked) else []
    share = _share_of_model(unmarked, lambda step: step.planning, rows)
    return lambda row: (
        for_new(row) + share * _in_model(row.sums) * (1 - row.sums[NEW_SHAPE] / row.steps)
    )


def _share_queued(recorded: Journal) -> float:
    facts, vitals = recorded.facts, recorded.vitals
    if len(vitals) < 2 or not (facts.threads and facts.cores):
        return 0.0
    return naming.share_queued(vitals[0], vitals[-1], facts.threads, facts.cores)


def about_causes(found: SortedSteps, recorded: Journal) -> list[Finding]:
    facts, vitals = recorded.facts, recorded.vitals
    later = (own for name, own in found.apart.items() if name not in (Aside.BEFORE, Aside.FIRST))
    rows = [
        row for own in (found.steady, *later) for row in own if row.first or row.kind != found.kind
    ]
    total, spent = total_time(rows), defaultdict[str, Overhead](Overhead)
    for row in rows:
        for (code, _), (time, times) in row.overheads.items():
            spent[code] = spent[code].plus(time, times)
    # As in the verdict, only the overheads of the warm-up count towards the run's time.
    warm_up = found.apart.get(Aside.WARM_UP, ())
    total += sum(time for row in warm_up for time, _ in row.overheads.values()) - total_time(
        warm_up
    )
    if vitals:
        code = findings.allocator_retries.code
        spent[code] = Overhead(spent[code].time, max(0, vitals[-1].retries - vitals[0].retries))
    symbols = [k.symbol for step in recorded.gpu_steps if step.planning for k in step.kernels]
    made = list(
        naming.about_overheads(spent, total, facts.failed_guard, symbols, facts.cudnn_searches)
    )
    made += naming.about_debugging(
        facts.debug_modes or {}, spent[findings.debug_mode.code].time, total
    )
    if share := _share_queued(recorded):
        threads, cores = facts.threads or 1, facts.cores or 1
        made.append(
            findings.oversubscribed(threads=threads, cores=cores, time=share * total, share=share)
        )
    return made + list(_about_memory(recorded, growth.unexplained(made)))


def _about_memory(recorded: Journal, memories: Sequence[str]) -> Iterator[Finding]:
    leak, cards = recorded.facts.leak, (recorded.facts.gpus or {}).values()
    limits = {
        growth.HOST: leak and leak.host_limit,
        growth.GPU: next((c.get("memory_bytes") for c in cards), None),
    }
    # The count begins again when training follows validation.
    vitals = recorded.vitals
    restart = max(
        (i for i in range(1, len(vitals)) if vitals[i].done < vitals[i - 1].done), default=0
    )
    readings = [reading for reading in vitals[restart:] if reading.done >= _SETTLED]
    for memory in memories:
        if grown := growth.growth_of(readings, memory):
            yield from growth.about_growth(grown, "step", limits[memory], leak and leak.holder)
