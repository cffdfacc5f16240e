"""The ranks of a process group, when they have to measure in lockstep."""

import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeVar

from truelap.backends import pytorch
from truelap.backends.cuda import driver
from truelap.backends.pytorch import hookpoints

_Value = TypeVar("_Value")


class Team:
    """The ranks of a group. Creating a Team is a collective, and so is each of its methods."""

    def __init__(self, group: Any) -> None:
        self._torch, self._group = sys.modules["torch"], group
        self._dist = self._torch.distributed
        self.rank: int = self._dist.get_rank()
        self.size: int = self._dist.get_world_size(group)
        self._device = self._torch.device("cpu")
        if "cpu:" not in self._dist.get_backend_config(group):
            # The program may never have made its GPU the current one.
            started = driver.active_contexts()
            index = started[0].index if len(started) == 1 else None
            kind = pytorch.built_for()
            self._device = self._torch.empty(0, device=self._torch.device(kind, index)).device
        self.shuffler = random.Random(self.leaders(random.SystemRandom().random()))

    def gather(self, value: _Value) -> list[_Value]:
        values: list[Any] = [None] * self.size
        with self._on_device():
            self._dist.all_gather_object(values, value, self._group)
        return values

    def leaders(self, value: _Value) -> _Value:
        """The value that the group's first rank gave."""
        return self.gather(value)[0]

    def most(self, value: float) -> float:
        return max(self.gather(value))

    def line_up(self) -> None:
        """Wait for all ranks, so that no rank's time includes waiting for another to begin."""
        with self._on_device():
            token = self._torch.zeros(1, device=self._device)
            self._dist.all_reduce(token, group=self._group)
            token.item()

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        torch, kind, index = self._torch, self._device.type, self._device.index
        current = nullcontext() if index is None else getattr(torch, kind).device(index)
        with torch.inference_mode(False), current:
            yield


def require_group(group: object) -> None:
    dist = getattr(sys.modules.get("torch"), "distributed", None)
    if group is not None and not (dist and isinstance(group, getattr(dist, "ProcessGroup", ()))):
        raise TypeError(
            "group must be a process group that this rank belongs to, such as "
            f"torch.distributed.group.WORLD, not {group!r}"
        )


@contextmanager
def noticing_collectives() -> Iterator[list[Any]]:
    """Yield a list that gets the group which the block used; WORLD if several differ in ranks."""
    used: list[Any] = []
    before = hookpoints.collectives_by_group()
    yield used
    after = hookpoints.collectives_by_group()
    used += (group for group, count in after.items() if count != before.get(group, 0))
    if len(used) > 1 and pytorch.rank_and_size():
        dist = sys.modules["torch"].distributed
        members = {frozenset(dist.get_process_group_ranks(group)) for group in used}
        used[:] = used[:1] if len(members) == 1 else [dist.group.WORLD]
