"""Which sets of remedies to try, and in which order.

Remedies are added one upon another, the cheap ones first. One that gains nothing stays for now,
as it may pay once another has moved the bottleneck. One that loses gets a second chance at the end.
Last, each is dropped again if the rest are as fast without it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Protocol

from truelap.features.optimization.remedy import Remedy

RemedySet = frozenset[str]

CLEAR = 1.05  # ratio of speeds; two runs of one version differ by about this much
_HOPELESS = 0.6  # of the speed so far; what slows a program more is not tried again
_FOR_COMPILING = 1.3  # times what the first trial that compiles should take, kept back for it


class Laboratory(Protocol):
    def attempt(self, stack: RemedySet) -> float | None:
        """The speed-up of a version; None if it is wrong, fails, or there is no time for it."""

    def seconds_for(self, stack: RemedySet) -> float:
        """What trying a version would take of the seconds that are left, if it were to win."""

    def seconds_left(self) -> float: ...


def in_order(remedies: Sequence[Remedy], causes: Mapping[str, float]) -> list[Remedy]:
    """Cheap ones first, and of those the ones that mend most.

    Those for the host come before a graph, and those for kernels after it, where they show.
    """

    def place(remedy: Remedy) -> tuple[float, ...]:
        urgency = sum(1 + causes[cause] for cause in remedy.mends if cause in causes)
        is_long_shot = remedy.may_slow and not urgency
        is_graph = "graph" in remedy.slots and not remedy.compiles
        stage = remedy.compiles, is_long_shot, remedy.after_graphs, is_graph
        return *stage, not remedy.wraps_step, -urgency, remedy.precision == "tf32"

    return sorted(remedies, key=place)


class Climb:
    def __init__(self, remedies: Sequence[Remedy], laboratory: Laboratory) -> None:
        """`remedies` are those that apply, in order."""
        self._remedies, self._laboratory = {each.name: each for each in remedies}, laboratory
        self.stack, self.speed = RemedySet(), 1.0
        self._joined: set[str] = set()  # all that are in the stack, or were
        self._idle: list[str] = []  # of those, the ones that gained nothing when they came
        self._set_aside: dict[str, RemedySet] = {}  # right but no faster, with the stack then
        self._failed: set[str] = set()  # wrong, or not worth a second chance

    def run(self) -> RemedySet:
        cheap = [name for name, remedy in self._remedies.items() if not remedy.compiles]
        costly = [name for name in self._remedies if name not in cheap]
        needed = self._laboratory.seconds_for(RemedySet(costly[:1])) if costly else math.inf
        is_in_reach = needed < self._laboratory.seconds_left()
        self._add_cheap(cheap, _FOR_COMPILING * needed if is_in_reach else 0.0)
        # Once compiled code runs as a graph, another mode seldom gains, so those come last.
        while costly and not self._is_compiled_and_captured():
            self._add_next(costly)
        self._give_second_chances()
        self._prune()
        for name in cheap:  # any that had to make way
            if name not in {*self._joined, *self._failed, *self._set_aside}:
                self._add([name], must_gain=True)
        while costly:
            self._add_next(costly)
        self._prune()
        return self.stack if self.speed >= CLEAR else RemedySet()

    def _is_compiled_and_captured(self) -> bool:
        chosen = [self._remedies[name] for name in self.stack]
        return any(each.compiles for each in chosen) and any("graph" in r.slots for r in chosen)

    def _add_next(self, costly: list[str]) -> None:
        costly.remove(name := min(costly, key=self._cost_of_adding))
        self._add([name], must_gain=True)

    def _cost_of_adding(self, name: str) -> tuple[float, bool]:
        """What can join the stack goes before what would have to replace a part of it."""
        return self._remedies[name].compiles, not self.stack <= self._with([name])

    def _add_cheap(self, names: list[str], kept_back: float) -> None:
        """One at a time, or several together if there is no time for that."""

        def trials_left() -> float:
            seconds = self._laboratory.seconds_left() - kept_back
            return seconds / self._laboratory.seconds_for(self.stack)

        size, groups = math.ceil(len(names) / max(1.0, trials_left())), list[list[str]]()
        for name in names:
            fitting = (g for g in groups if all(self._may_be_tried_with(name, each) for each in g))
            if group := next((g for g in fitting if len(g) < size), None):
                group.append(name)
            else:
                groups.append([name])
        while groups:
            group = [name for name in groups.pop(0) if not self._is_superseded(name)]
            if group and not self._add(group) and len(group) > 1:
                groups[:0] = group[: len(group) // 2], group[len(group) // 2 :]
            if kept_back and self.stack and trials_left() < 1:
                return

    def _is_superseded(self, name: str) -> bool:
        """Beside a lower precision or a graph, another of that kind has little left to gain."""
        own, others = self._remedies[name], [self._remedies[each] for each in self.stack - {name}]
        return any(
            (own.precision and each.precision) or "graph" in own.slots & each.slots
            for each in others
        )

    def _may_be_tried_with(self, one: str, other: str) -> bool:
        pair = self._remedies[one], self._remedies[other]
        is_unclear = any(each.may_slow for each in pair) or all(each.precision for each in pair)
        return not (is_unclear or self._excludes(one, other))

    def _excludes(self, one: str, other: str) -> bool:
        return bool(self._remedies[one].slots & self._remedies[other].slots)

    def _with(self, group: Sequence[str]) -> RemedySet:
        stack = self.stack
        for name in group:
            needs = {*self._remedies[name].needs} & self._remedies.keys() - self._failed
            stack = RemedySet(
                {each for each in stack if not self._excludes(name, each)} | {name} | needs
            )
        return stack

    def _add(self, group: Sequence[str], must_gain: bool = False) -> bool:
        """Returns whether these remedies have joined the stack."""
        stack = self._with(group)
        speed = self._laboratory.attempt(stack) if stack != self.stack else self.speed
        may_slow = any(self._remedies[name].may_slow for name in group)
        must_gain |= may_slow or not self.stack <= stack
        if speed is not None and speed >= self.speed * (CLEAR if must_gain else 1 / CLEAR):
            self._joined |= stack
            self._idle += group if speed < self.speed * CLEAR else ()
            self.stack, self.speed = stack, max(speed, self.speed)
            return True
        if len(group) == 1 and not may_slow and (speed or 0) >= _HOPELESS * self.speed:
            self._set_aside[group[0]] = self.stack
        elif len(group) == 1:
            self._failed.update(group)
        return False

    def _give_second_chances(self) -> None:
        def can_join(name: str) -> bool:
            return not any(self._excludes(name, each) for each in self.stack - {name})

        for name, then in list(self._set_aside.items()):
            if can_join(name) and self.stack - then - {*self._idle}:
                self._add([name], must_gain=True)
        together = [name for name in self._set_aside if can_join(name) and name not in self.stack]
        if len(together) > 1:
            self._add(together, must_gain=True)

    def _prune(self) -> None:
        if len(idle := self.stack & {*self._idle}) > 1:
            self._drop(idle)
        members = [name for name in self._remedies if name in self.stack]
        for name in sorted(members, key=lambda n: (not self._remedies[n].precision, n not in idle)):
            self._drop(RemedySet({name}))

    def _drop(self, names: RemedySet) -> None:
        rest = self.stack - names
        rest |= self.stack & {need for name in rest for need in self._remedies[name].needs}
        speed = self._laboratory.attempt(rest) if rest and rest != self.stack else 1.0
        if rest != self.stack and speed is not None and speed * CLEAR > self.speed:
            self.stack = rest
