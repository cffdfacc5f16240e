"""Which rows of a profile changed."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate, filterfalse
from operator import attrgetter

from truelap.features.profiling.changes.result import ProfileDiff, Shift
from truelap.features.profiling.folding import Measure, children_of
from truelap.features.profiling.result import Cost, Profile
from truelap.results import findings
from truelap.results.base import Result
from truelap.trace.cells import PARTS

# The least change of a row, and the least share of the whole that it must be, by clock.
_NOISE = {"device": (0.03, 0.0005), "host": (0.1, 0.002)}
_MOST = 0.8  # share of a module's change, or of its time
_DEEPER = 1.1  # in favour of a child, which is preferred if it holds nearly all of a change
_FEWEST_FOR_DRIFT = 8  # modules; of fewer, half may really have changed


def between_profiles(old: Sequence[Result], new: Sequence[Result]) -> list[ProfileDiff]:
    """What changed, if both sides are profiles. Several, as of ranks, are paired in order."""
    olds, news = ([each for each in side if isinstance(each, Profile)] for side in (old, new))
    if not (olds or news) or (len(olds) < len(old) and len(news) < len(new)):
        return []
    if len(olds) != len(news):
        counts = f"the old side has {len(olds)} and the new side {len(news)}"
        raise ValueError(f"profiles are compared one to one, but {counts}")
    return [changes(*pair) for pair in zip(olds, news, strict=True)]


def changes(old: Profile, new: Profile) -> ProfileDiff:
    if failed := next((each for each in (old, new) if not each.ok), None):
        raise ValueError(f"the profile of {failed.name} ran out of memory, so it has no times")
    if cut := next((p for p in (old, new) if findings.trace_cut_short.among(p.findings)), None):
        raise ValueError(f"the trace of {cut.name} is cut short, so its rows may lack work")
    if _has_no_steps(old) != _has_no_steps(new):
        raise ValueError("one profile is of a step, and the other of a trace that marks no steps")
    if old.clock != new.clock:
        raise ValueError(f"the old profile has {old.clock} time, and the new one {new.clock} time")
    clock = "host" if old.by_host and new.by_host else old.clock
    measure = attrgetter("host" if clock == "host" else "time")
    total = Shift("total", *(sum(map(measure, each.operators.values())) for each in (old, new)))
    leaves = old.modules.keys() & new.modules.keys() - children_of(old.modules).keys()
    pairs = [(measure(old.modules[name]), measure(new.modules[name])) for name in leaves]
    drift = _common_factor([pair for pair in pairs if all(pair)])

    def shifts(table: str, measure: Measure = measure, drift: float = 1.0) -> list[Shift]:
        before, after = (_rows(each, table) for each in (old, new))
        return _changed(before, after, measure, drift, _NOISE[clock], total.old or 0.0)

    # A trace has other names for modules than a live profile, and without stacks it has none.
    if _naming(old) == _naming(new):
        places = shifts("modules", drift=drift)
    else:
        places = shifts("phases", drift=drift) if old.phases and new.phases else []
    return ProfileDiff(
        name=old.name if old.name == new.name else f"{old.name} vs {new.name}",
        clock=clock,
        total=total,
        modules=tuple(_disjoint(places, drift)),
        operators=tuple(shifts("operators")),
        kernels=tuple(shifts("kernels", attrgetter("time"))),
        drift=drift,
        setting=" vs ".join(dict.fromkeys([old.hardware, new.hardware])),
        environment=new.environment,
    )


def _has_no_steps(profile: Profile) -> bool:
    return bool(profile.traces) and "steps" in profile.methods


def _naming(profile: Profile) -> tuple[bool, bool]:
    return bool(profile.traces), bool(profile.traces and profile.modules)


def _common_factor(pairs: Sequence[tuple[float, float]]) -> float:
    """The median of the ratios, weighted by time: short modules vary most."""
    if len(pairs) < _FEWEST_FOR_DRIFT:
        return 1.0
    ordered = sorted((after / before, before) for before, after in pairs)
    weights = list(accumulate(weight for _, weight in ordered))
    return ordered[bisect_left(weights, weights[-1] / 2)][0]


def _rows(profile: Profile, table: str) -> Mapping[str, Cost]:
    rows: Mapping[str, Cost] = getattr(profile, table)
    return {**rows, **profile.parts} if table == "modules" else rows


def _changed(
    old: Mapping[str, Cost],
    new: Mapping[str, Cost],
    measure: Measure,
    drift: float,
    noise: tuple[float, float],
    whole: float,
) -> list[Shift]:
    found = []
    for name in {**old, **new}:
        shift = Shift(name, *(measure(side[name]) if name in side else None for side in (old, new)))
        least = max(noise[0] * (shift.old or 0), noise[1] * whole)
        if min(abs(shift.change), abs(_beyond(shift, drift))) > least:
            found.append(shift)
    return sorted(found, key=lambda shift: -abs(shift.change))


def _beyond(shift: Shift, drift: float) -> float:
    return (shift.new or 0.0) - drift * (shift.old or 0.0)


def _disjoint(shifts: Sequence[Shift], drift: float) -> list[Shift]:
    """Of modules that hold each other, the one in which the change is most concentrated."""

    def clearness(shift: Shift) -> float:
        depth = len(shift.name.split(".")) if shift.name else 0
        size = max(shift.old or 0.0, shift.new or 0.0)
        return _beyond(shift, drift) ** 2 / size * _DEEPER**depth

    inside = defaultdict(list)
    for shift in (shift for shift in shifts if shift.name not in ("", *PARTS)):
        inside[shift.name.rpartition(".")[0]].append(shift)

    def is_explained(shift: Shift) -> bool:
        """Whether only a part of it changed, and its children say which."""
        own = inside[shift.name]
        holds_change = abs(sum(child.change for child in own)) >= _MOST * abs(shift.change)
        is_part = sum(child.old or 0 for child in own) < _MOST * (shift.old or 0)
        return holds_change and (is_part or any(map(is_explained, own)))

    chosen: list[Shift] = []
    for shift in sorted(filterfalse(is_explained, shifts), key=clearness, reverse=True):
        if not any(_holds(shift.name, c.name) or _holds(c.name, shift.name) for c in chosen):
            chosen.append(shift)
    return chosen


def _holds(outer: str, inner: str) -> bool:
    return inner.startswith(f"{outer}.") or (not outer and inner not in PARTS)
