"""A profile's modules as a tree in which repeated blocks are one row."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import isclose
from statistics import median_low
from string import digits
from typing import Any

from truelap.features.profiling.result import Cost

# Times its fellows' median from which a repeated block is shown by itself; host times vary more.
_ODD, _ODD_ON_HOST = 1.15, 1.5
_NEGLIGIBLE = 0.003  # share of the model's time; a smaller excess is not worth a row
_FEWEST_NAMED = 6  # with names such as layer_1; fewer, as conv1 to conv3, have different roles
_SAME_WORK = 0.1  # difference in FLOPs; a first block computes no gradient for its input
_MOST_ODD = 2  # blocks of one group; more are a trend, as in a network that widens

Measure = Callable[[Cost], float]


@dataclass(frozen=True)
class Fold:
    label: str  # the last part of the name, such as "mlp" or "h.*"
    members: tuple[str, ...]
    cost: Cost
    children: tuple["Fold", ...]
    repeats: int = 1
    odd: float | None = None  # its time over that of its fellows, if it stands out

    @property
    def is_numbered(self) -> bool:
        """Whether the label ends in a number or a star, which says little without the class."""
        return not self.label.rpartition(".")[2].strip(f"*{digits}")


def children_of(modules: Mapping[str, Cost]) -> dict[str | None, list[str]]:
    """The names of each module's children. The models themselves are under None."""
    children = defaultdict[str | None, list[str]](list)
    for name in modules:
        parent = name.rpartition(".")[0]
        children[parent if name and parent in modules else None].append(name)
    return children


def folded(modules: Mapping[str, Cost], measure: Measure) -> list[Fold]:
    children = children_of(modules)
    threshold = _ODD_ON_HOST if measure(Cost(host=1.0)) else _ODD
    least = _NEGLIGIBLE * sum(measure(modules[name]) for name in children[None])

    def fold(label: str, members: Sequence[str], **more: Any) -> Fold:
        by_word = defaultdict[str, list[str]](list)
        for child in (child for member in members for child in children[member]):
            by_word[child.rpartition(".")[2]].append(child)
        inside = sorted(below(by_word), key=lambda each: -measure(each.cost))
        made = Fold(label, tuple(members), summed([modules[m] for m in members]), tuple(inside))
        # A list of blocks, or a model that holds one other, needs no row of its own.
        is_plain = len(inside) == 1 and not more and members[0] not in children[None]
        if is_plain and measure(made.cost) - measure(inside[0].cost) <= least:
            return replace(inside[0], label=f"{label}.{inside[0].label}")
        return replace(made, **more)

    def below(by_word: Mapping[str, list[str]]) -> Iterator[Fold]:
        for words in _alike({word: names[0] for word, names in by_word.items()}, modules, children):
            times = {word: sum(measure(modules[n]) for n in by_word[word]) for word in words}
            usual = median_low(times.values())
            odd = [
                w for w in words if times[w] > threshold * usual > 0 and times[w] - usual > least
            ]
            odd = sorted(odd, key=lambda w: -times[w])[:_MOST_ODD]
            yield from (fold(w, by_word[w], odd=times[w] / usual) for w in odd)
            if len(rest := [word for word in words if word not in odd]) == 1:
                yield fold(rest[0], by_word[rest[0]])
            else:
                yield fold(
                    f"{rest[0].rstrip(digits)}*",
                    [name for word in rest for name in by_word[word]],
                    repeats=len(rest),
                )

    models = [fold(name or modules[name].about, [name]) for name in children[None]]
    return sorted(models, key=lambda each: -measure(each.cost))


def _alike(
    names: Mapping[str, str], modules: Mapping[str, Cost], children: Mapping[str | None, list[str]]
) -> Iterator[list[str]]:
    """Groups of numbered siblings that do the same work. `names` has each one's full name."""
    stems = Counter(word.rstrip(digits) for word in names)
    kinds = defaultdict[object, list[list[str]]](list)
    for word, name in names.items():
        stem, cost = word.rstrip(digits), modules[name]
        is_numbered = stem != word and (not stem or stems[stem] >= _FEWEST_NAMED)
        inside = tuple(child.removeprefix(name) for child in children[name])
        groups = kinds[(stem, cost.about, inside) if is_numbered else word]
        flops = (modules[names[group[0]]].flops or 0 for group in groups)
        near = (
            g
            for g, own in zip(groups, flops, strict=True)
            if isclose(own, cost.flops or 0, rel_tol=_SAME_WORK)
        )
        if group := next(near, None):
            group.append(word)
        else:
            groups.append([word])
    return (group for groups in kinds.values() for group in groups)


def summed(costs: Sequence[Cost]) -> Cost:
    if len(costs) == 1:
        return costs[0]
    names = (
        "time",
        "forward",
        "backward",
        "host",
        "wait",
        "idle",
        "calls",
        "unsplit",
        "flops",
        "saved_bytes",
    )
    known = (name for name in names if getattr(costs[0], name) is not None)
    sums: dict[str, Any] = {n: sum(getattr(cost, n) or 0 for cost in costs) for n in known}
    total = replace(costs[0], **sums)
    least = sum((cost.of_ceiling or 0) * cost.time for cost in costs)
    kernels = sum((Counter(cost.kernels) for cost in costs), Counter[str]())
    share = least / total.time if least else None
    return replace(
        total, of_ceiling=share, kernels=dict(kernels.most_common(len(costs[0].kernels)))
    )


def hottest(models: Sequence[Fold], measure: Measure) -> tuple[str, Cost] | None:
    """The deepest row that still holds a good part of the time, or else one that stands out."""
    if not models:
        return None
    fold, path = models[0], list(filter(None, models[0].members))
    whole = measure(fold.cost)
    while fold.children:
        odd = [c for c in fold.children if c.odd and measure(c.cost) * (1 - 1 / c.odd) > whole / 10]
        child = (odd or fold.children)[0]
        opens_model = fold is models[0] and sum(measure(c.cost) for c in fold.children) > whole / 2
        if not (odd or opens_model) and measure(child.cost) < max(
            whole / 4, measure(fold.cost) / 3
        ):
            break
        fold, path = child, [*path, child.label]
    name = ".".join(path) or fold.label
    if fold.is_numbered and len(fold.members) > 1:
        return f"the group of {len(fold.members)} {fold.cost.about} modules ({name})", fold.cost
    return f"{name} ({fold.cost.about})" if fold.is_numbered else name, fold.cost
