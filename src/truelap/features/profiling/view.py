"""The view of `profile`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

from truelap.core.units import amount, duration, number, percent, plural, ratio_text
from truelap.features.kernels import view as kernel_view
from truelap.features.profiling.conclusion import conclusion, measure_of
from truelap.features.profiling.folding import Fold, children_of, folded
from truelap.features.profiling.result import Cost, Profile
from truelap.features.profiling.traces import sections
from truelap.render import timeline_chart
from truelap.render.blocks import Block, Branch, Charts, Facts, Report, Row, Table, Tree, bar
from truelap.render.perfetto import NamedTimeline
from truelap.render.plots import Axis, colour_of
from truelap.render.spreadsheet import Record, clock_record
from truelap.render.text import WIDTH, shortened
from truelap.results.base import View, nothing
from truelap.trace.cells import GRAPH, UNKNOWN

# Rows in the text, so that it fits one screen, and in a page's further tables.
_MODULE_ROWS, _OPERATOR_ROWS, _LINE_ROWS, _PAGE_ROWS = 9, 4, 3, 40
_SMALLEST = 0.02  # share of the time below which a module gets no row in the text
_WITHOUT_CALLS = ("Laps", "Lines", "Lines, in full")  # their `calls` are those of operators
_WORTH_A_MARK = 0.05  # share of a row's time in fused kernels
# The methods that are remarks. The others say why something was not measured.
_REMARKS = ("steps", "ranks", "overhead", "gpus", "left out")
_LABELS = {"flops": "FLOPs", "gpu": "GPU", "gpus": "GPUs"}
_TABLES = ("modules", "parts", "phases", "laps", "operators", "shapes", "lines", "kernels")
_EXPORTED = ("forward", "backward", "host", "wait")


def report(profile: Profile) -> Report:
    length = f" of {duration(profile.usual_step)}" if profile.step else ""
    setting = profile.hardware + (f", {plural(profile.steps, 'step')}{length}" if length else "")
    setting += f", mean of {len(profile.ranks):,} ranks" if profile.ranks else ""
    return Report(profile.name, setting, conclusion(profile), _blocks(profile))


def _blocks(profile: Profile) -> Iterator[Block]:
    if profile.step:
        yield Charts([_tree(profile)])
        if profile.modules or not profile.traces:  # otherwise the phases say the same
            yield Table("", list(_top_rows(profile)), _header(profile))
        yield sections.phases(profile)
        yield sections.ranks(profile)
        yield _short(profile, "Laps", profile.laps, _LINE_ROWS)
        yield _short(profile, "Operators", profile.operators, _OPERATOR_ROWS)
        if profile.traces and next(iter(profile.operators), None) == GRAPH:
            yield _short(profile, "Kernels", profile.kernels, _OPERATOR_ROWS)
        yield from _limits(profile)
        yield _short(profile, "Lines", profile.lines, _LINE_ROWS)
    yield Facts(list(_facts(profile)))
    yield Charts(_further(profile))


def _header(profile: Profile) -> list[str]:
    counts = [] if profile.traces else ["FLOP/s", "saved"]
    if profile.clock == "host":
        return ["host", "forward", "backward", *counts]
    return ["GPU", "forward", "backward", "host", *counts]


def _cells(profile: Profile, cost: Cost) -> list[str]:
    times = [cost.time, *((cost.forward, cost.backward) if cost.backward else (None, None))]
    times += [cost.host] if profile.clock == "device" else []
    saved = amount(cost.saved_bytes, "B") if cost.saved_bytes else ""
    counts = [] if profile.traces else [_rate(cost), saved]
    return [*("" if time is None else duration(time) for time in times), *counts]


def _rate(cost: Cost) -> str:
    return amount(cost.flops / cost.time, "").replace(" ", "") if cost.flops and cost.time else ""


def _unsplit(cost: Cost) -> str:
    """What to add to a row's name if much of its own time cannot be given to modules within it."""
    share = cost.unsplit / cost.time if cost.time else 0
    return f" [{share:.0%} fused]" if share > _WORTH_A_MARK else ""


def _top_rows(profile: Profile) -> Iterator[Row]:
    """The models with their largest modules, the other parts, and the remainder."""
    measure = measure_of(profile)
    models = folded(profile.modules, measure)
    least = _SMALLEST * sum(map(measure, profile.operators.values()))
    shown, waiting = {id(model) for model in models}, [c for m in models for c in m.children]
    while waiting and len(shown) < _MODULE_ROWS:
        best = max(waiting, key=lambda fold: (bool(fold.odd), measure(fold.cost)))
        waiting.remove(best)
        if best.odd or measure(best.cost) >= least:
            shown.add(id(best))
            waiting += best.children

    def rows(folds: Sequence[Fold], depth: int) -> Iterator[Row]:
        for fold in (fold for fold in folds if id(fold) in shown):
            kind = fold.cost.about if fold.is_numbered and not fold.children else ""
            facts = " ".join(filter(None, (str(fold.repeats) if fold.repeats > 1 else "", kind)))
            name = fold.label + (f" ({facts})" if facts else "")
            odd = f"{ratio_text(fold.odd)} as long as the others" if fold.odd else ""
            yield Row("  " * depth + name + _unsplit(fold.cost), _cells(profile, fold.cost), odd)
            yield from rows(fold.children, depth + 1)

    yield from rows(models, 0)
    for name, cost in sorted(profile.parts.items(), key=lambda part: -measure(part[1])):
        yield Row(name + _unsplit(cost), _cells(profile, cost))
    yield Row(UNKNOWN, [duration(profile.unattributed)])


def _short(profile: Profile, title: str, rows: Mapping[str, Cost], most: int) -> Table:
    """The longest rows, each on one line."""
    table = _table(profile, title, rows, most)
    columns = zip(table.header, *(row.cells for row in table.rows), strict=True)
    room = WIDTH - 4 - sum(2 + max(map(len, column)) for column in columns)
    cut = [Row(shortened(row.name, room), row.cells) for row in table.rows]
    return replace(table, rows=cut)


def _table(profile: Profile, title: str, rows: Mapping[str, Cost], most: int) -> Table:
    measure, on_gpu = measure_of(profile), profile.clock == "device"
    longest = sorted(rows.items(), key=lambda row: -measure(row[1]))[:most]
    columns: dict[str, Callable[[Cost], str]] = {
        "GPU": lambda cost: duration(cost.time) if on_gpu else "",
        "host": lambda cost: duration(cost.host) if profile.by_host and cost.host else "",
        "calls": lambda cost: (
            number(round(cost.calls)) if cost.calls and title not in _WITHOUT_CALLS else ""
        ),
        "of peak": lambda cost: percent(cost.of_ceiling) if cost.of_ceiling else "",
        "FLOP/s": lambda cost: "" if cost.of_ceiling else _rate(cost),
    }
    used = [name for name, text in columns.items() if any(text(cost) for _, cost in longest)]
    table = [
        Row(
            f"{name} {cost.about}".rstrip(),
            [columns[c](cost) for c in used],
            ", ".join(cost.kernels),
        )
        for name, cost in longest
    ]
    return Table(title, table, used)


def _limits(profile: Profile) -> Iterator[Block]:
    """The kernels that matter, of the operators with most GPU time."""
    operators = [name for name in profile.operators if name in profile.limits]
    shown = [
        (operator, kernel)
        for operator in operators[:_OPERATOR_ROWS]
        for kernel in kernel_view.that_matter(profile.limits[operator])
        # Of a trace they are shown unasked, so only those with a limit are.
        if kernel.time >= _SMALLEST * profile.total > 0 and (kernel.limit or not profile.traces)
    ]
    for operator, kernel in shown[: 1 if profile.traces and profile.by_host else None]:
        name = ", ".join(dict.fromkeys((operator, kernel_view.label(kernel))))
        share = percent(min(1, kernel.time / profile.total))
        yield kernel_view.facts(kernel, f"{name}: {share} of the GPU's time")
    yield from kernel_view.about_counters([k for _, k in shown], profile.methods.get("counters"))


def _facts(profile: Profile) -> Iterator[tuple[str, str]]:
    if profile.usual_step and profile.clock == "device":
        busy = percent(profile.busy_share)
        wait = sum(cost.wait for cost in profile.operators.values())
        waits = (
            f"; the host waits for it for {duration(wait)}"
            if wait > _SMALLEST * profile.total
            else ""
        )
        yield "GPU", f"busy for {duration(profile.total)}, {busy} of the step{waits}"
    yield from sections.facts(profile)
    if any(map(_unsplit, (*profile.modules.values(), *profile.parts.values()))):
        yield "fused", "time in compiled kernels or a CUDA graph, which cannot be split further"
    if sizes := {name: size for name, size in profile.memory.items() if size}:
        peak = f"{amount(sizes.pop('peak'), 'B')} at the peak: " if "peak" in sizes else ""
        yield "memory", peak + ", ".join(f"{n} {amount(size, 'B')}" for n, size in sizes.items())
    has_flops = any(cost.flops for cost in profile.operators.values())
    for part, why in profile.methods.items():
        if part not in ("device", "counters"):  # these have lines of their own
            is_partial = part in _REMARKS or (part == "flops" and has_flops)
            yield _LABELS.get(part, part), why if is_partial else f"not measured: {why}"


def _tree(profile: Profile) -> Tree:
    measure, children = measure_of(profile), children_of(profile.modules)

    def branch(label: str, cost: Cost, inside: Sequence[str] = ()) -> Branch:
        below = [branch(n.rpartition(".")[2], profile.modules[n], children[n]) for n in inside]
        ceiling = f"{percent(cost.of_ceiling)} of the GPU's peak" if cost.of_ceiling else ""
        kernels = "" if inside else ", ".join(cost.kernels)
        note = "; ".join(filter(None, (cost.about, ceiling, kernels)))
        return Branch(label + _unsplit(cost), measure(cost), _cells(profile, cost), note, below)

    models = [branch(n or "model", profile.modules[n], children[n]) for n in children[None]]
    rest = profile.parts | {UNKNOWN: Cost(profile.unattributed)}
    title = f"{'Host' if profile.by_host else 'GPU'} time by module"
    return Tree(title, [*models, *(branch(*part) for part in rest.items())], _header(profile))


def _further(profile: Profile) -> Iterator[Table]:
    if sizes := {name: size for name, size in profile.memory.items() if size and name != "peak"}:
        bars = [
            bar(n, size, colour_of(i), amount(size, "B"))
            for i, (n, size) in enumerate(sizes.items())
        ]
        yield Table("Memory at the peak", bars, axis=Axis(unit="B"))
    if profile.timeline:
        yield timeline_chart.of_call(profile.timeline)
    tables = {"Operators": profile.operators, "Operators by shape": profile.shapes}
    tables |= {"Lines": profile.lines, "Kernels": profile.kernels}
    for title, rows in tables.items():
        yield _table(profile, f"{title}, in full", rows, _PAGE_ROWS)


def records(profile: Profile) -> Iterator[Record]:
    shared = {"hardware": profile.hardware, "verdict": profile.verdict}
    how = "as traced" if profile.traces else "undisturbed" if profile.step else "out of memory"
    yield shared | clock_record("step", profile.step, how)
    for name, time in (("total", profile.total), (UNKNOWN, profile.unattributed)):
        yield shared | {"clock": profile.clock, "table": "totals", "row": name, "mean_s": time}
    for table in _TABLES:
        for name, cost in getattr(profile, table).items():
            figures = {f"{key}_s": getattr(cost, key) for key in _EXPORTED}
            figures |= {"idle_s": cost.idle} if profile.traces else {}
            figures |= {
                key: getattr(cost, key) for key in ("calls", "flops", "saved_bytes", "about")
            }
            place = {"clock": profile.clock, "table": table, "row": name, "mean_s": cost.time}
            yield shared | place | figures
    yield from ({**shared, **record} for record in sections.rank_records(profile))
    for name, size in profile.memory.items():
        yield shared | {"table": "memory", "row": name, "bytes": size}


def _timelines(profile: Profile) -> Iterator[NamedTimeline]:
    if profile.timeline:
        yield NamedTimeline(profile.name, profile.timeline, id(profile))


VIEW = View(report, records, nothing, _timelines)
