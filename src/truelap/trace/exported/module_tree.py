"""Names for a trace's modules, which it knows only by class and number, as "Linear_26"."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

_WRAPPERS = {"DistributedDataParallel", "DataParallel", "OptimizedModule"}
_WRAPPERS |= {"FullyShardedDataParallel", "CheckpointWrapper"}
_DEEPEST = 24  # levels; a module below them is billed to the one that calls it


class ModuleTree:
    """The modules by who calls whom. Each has a number, and 0 stands for none."""

    def __init__(self, labels: Sequence[Any]) -> None:
        self._labels = labels
        self._numbers: dict[tuple[int, int], int] = {}  # by the caller's number and the label
        self._first_seen: dict[int, int] = {}  # by label
        self._modules = [(0, "", 0)]  # each one's caller, class and depth

    def within(self, caller: int, label: int) -> int:
        if (number := self._numbers.get((caller, label))) is None:
            number = self._numbers[caller, label] = self._added(caller, label)
            self._first_seen.setdefault(label, number)
        return number

    def _added(self, caller: int, label: int) -> int:
        kind = self._labels[label].rpartition("_")[0] or self._labels[label]
        depth = self._modules[caller][2] + 1
        if kind in _WRAPPERS or depth > _DEEPEST:
            return caller
        if not caller and label in self._first_seen:  # a checkpoint calls it again, in backward
            return self._first_seen[label]
        self._modules.append((caller, kind, depth))
        return len(self._modules) - 1

    def named(self) -> tuple[list[str | None], dict[str, str]]:
        """Each number's name, and each name's class. Siblings of one class are numbered from 0.

        As in a live profile, a lone model is "", and a loss is no model.
        """
        callers = {caller for caller, _, _ in self._modules[1:]}
        modules = {
            number: (caller, kind.replace(".", "_") or "module")
            for number, (caller, kind, _) in enumerate(self._modules)
            if number and (caller or number in callers or not kind.endswith("Loss"))
        }
        alike, seen = Counter(modules.values()), defaultdict[tuple[int, str], int](int)
        is_lone = sum(not caller for caller, _ in modules.values()) == 1
        names, classes = list[str | None]([None] * len(self._modules)), {}
        for number, place in modules.items():
            caller, kind = place
            word = f"{kind}_{seen[place]}" if alike[place] > 1 else kind
            seen[place] += 1
            name = ".".join(filter(None, (names[caller], word))) if caller or not is_lone else ""
            names[number], classes[name] = name, kind
        return names, classes
