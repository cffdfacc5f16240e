"""The report of `cold_start`."""

from collections.abc import Iterator

from truelap.core.units import amount, duration, times
from truelap.features.cold.result import REMAINDER, WORK, ColdStart, Stage
from truelap.render.layout import bar, label, printable, wrap

_SLOWER = 1.25
_WORTH_NAMING, _NEGLIGIBLE = 0.1, 0.005
_SMALLEST_GROWTH = 1 << 20
_COLD_CACHES = 50e-6  # what any code may need the first time, for the CPU's caches alone


def title(cold: ColdStart) -> tuple[str, str]:
    return cold.name, f"{cold.hardware}, new process, {cold.caches} compile caches"


def lines(cold: ColdStart) -> Iterator[str]:
    yield _row("Python starts", cold.startup)
    yield from _split("setup", cold.setup)
    yield from _split("first call", cold.calls[0])
    yield _row("first result after", cold.total)
    for number, call in enumerate(cold.calls[1:], 2):
        row = _row(f"call {number}", call.time)
        yield from wrap(f"{row}  ", _why_slow(call, cold)) or [row]
    yield _row("steady", cold.steady)
    if _second_call_needs_room(cold):
        yield from wrap(
            label("call 2"),
            f"The first result ({amount(cold.result_bytes, 'B')}) was still held, as in "
            "`y = f()`, so the second needed new memory. Later calls reuse the two.",
        )
    yield from wrap(label("method"), cold.method)


def conclusion(cold: ColdStart) -> str:
    first = f"The first call takes {duration(cold.first_call)}"
    if any(finding.code == "preloaded" for finding in cold.findings):
        return f"Incomplete: {first[0].lower()}{first[1:]}, but without some of its imports."
    if not cold.steady or cold.first_call < _SLOWER * cold.steady + _COLD_CACHES:
        return f"{first}, and later ones {duration(cold.steady)}: it has little to set up."
    slower = f"{first}, {times(cold.first_call / cold.steady)} a steady one"
    extra = {cause: time for cause, time in cold.causes.items() if cause != WORK}
    large = sorted(extra, key=extra.__getitem__, reverse=True)[:3]
    large = [cause for cause in large if extra[cause] > _WORTH_NAMING * sum(extra.values())]
    parts = [
        f"{extra[cause] / cold.first_call:.0%} {'is unexplained' if cause == REMAINDER else cause}"
        for cause in large
    ]
    return f"{slower}: {', '.join(parts)}." if parts else f"{slower}."


def _row(name: str, seconds: float) -> str:
    return f"  {printable(name):<28}{duration(seconds):>8}"


def main_causes(stage: Stage) -> dict[str, float]:
    """With the small ones as one."""
    rows = dict(stage.causes)
    small = [c for c in rows if rows[c] < _NEGLIGIBLE * stage.time and c not in (WORK, REMAINDER)]
    if len(small) > 1:
        rows[f"{len(small)} small causes"] = sum(map(rows.pop, small))
        rows[REMAINDER] = rows.pop(REMAINDER, 0.0)
    return rows


def _split(name: str, stage: Stage) -> Iterator[str]:
    yield _row(name, stage.time)
    if list(stage.causes) == [REMAINDER]:
        return
    for cause, seconds in main_causes(stage).items():
        share = seconds / stage.time if stage.time else 0
        yield f"{_row(f'  {cause}', seconds)} {share:>5.0%}  {bar(seconds, stage.time, 0)}".rstrip()


def _why_slow(call: Stage, cold: ColdStart) -> str:
    if call.time < _SLOWER * cold.steady:
        return ""
    notes = [
        cause
        for cause, seconds in call.causes.items()
        if cause not in (WORK, REMAINDER) and seconds > _WORTH_NAMING * call.time
    ]
    if call.new_memory >= _SMALLEST_GROWTH:
        notes.append(f"took {amount(call.new_memory, 'B')} of new memory")
    return ", ".join(notes)


def _second_call_needs_room(cold: ColdStart) -> bool:
    """It alone grew the pool, by enough for a result, and was slower for it."""
    if len(cold.calls) < 3 or cold.result_bytes < _SMALLEST_GROWTH:
        return False
    second, third = cold.calls[1:3]
    grew = second.new_memory >= cold.result_bytes / 2 > third.new_memory
    return grew and second.time > _SLOWER * cold.steady
