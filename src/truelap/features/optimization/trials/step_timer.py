"""Timing a program's steady steps without making it wait for the GPU."""

import time
from statistics import fmean
from typing import Any, NamedTuple

from truelap.backends import pytorch

FEWEST_STEPS = 3  # steady ones that make a time
_USUAL_STEPS = 12  # steady ones to time, unless that takes very long
_LONGEST = 8  # times the window, after which the fewest steps will do
_AHEAD = 8  # steps that the host may be ahead of the GPU, so that it stops in time
_SETTLING = 3  # one in this many steady steps, the first ones, are left out


class _StepEnd(NamedTuple):
    moment: Any  # a CUDA event, or the host's clock
    compiled: bool  # whether the step that ends here compiled something
    items: int


class StepTimer:
    def __init__(self, device: Any, window: float, too_slow: float) -> None:
        self._device, self._window, self._torch = device, window, pytorch.loaded()
        self._too_slow = too_slow
        self._graphs = pytorch.compiled_graphs()
        self._marks = [_StepEnd(self._now(), False, 1)]
        self._steady: list[int] = []
        self._since = 0.0  # the host's clock at the last step that was not steady
        self.backlog = 0  # batches that workers load ahead, which make the next steps look fast

    def _now(self) -> Any:
        if self._device.type == "cuda":
            event = self._torch.cuda.Event(enable_timing=True)
            event.record(self._torch.cuda.current_stream(self._device))
            return event
        if self._device.type != "cpu":
            pytorch.synchronize(self._device.index or 0)
        return time.perf_counter()

    def end_step(self, is_warm: bool, items: int = 1) -> None:
        graphs, self._graphs = self._graphs, pytorch.compiled_graphs()
        self._marks.append(_StepEnd(self._now(), graphs != self._graphs, items))
        if self._device.type == "cuda" and len(self._marks) > _AHEAD:
            self._marks[-_AHEAD].moment.synchronize()
        if is_warm and not self._marks[-1].compiled:
            self._steady.append(len(self._marks) - 1)
        else:
            self._since = time.perf_counter()

    @property
    def has_a_time(self) -> bool:
        return len(self._steady) >= FEWEST_STEPS

    def has_enough(self, may_stop: bool = True) -> bool:
        """Without `may_stop`, only a very long time is enough."""
        elapsed, count = time.perf_counter() - self._since, len(self._steady)
        usual = _USUAL_STEPS + _SETTLING * self.backlog
        if may_stop and elapsed >= self._window and count >= usual:
            return True
        is_hopeless = elapsed >= self._window and elapsed > count * self._too_slow
        is_long = elapsed >= _LONGEST * self._window or (may_stop and is_hopeless)
        return is_long and count >= FEWEST_STEPS + 2 * self.backlog

    def _seconds(self, step: int) -> float:
        start, end = self._marks[step - 1].moment, self._marks[step].moment
        if self._device.type != "cuda":
            return float(end - start)
        end.synchronize()
        return float(start.elapsed_time(end)) / 1e3

    def mean_step(self, drops_slowest: bool) -> float | None:
        """A mean, as a median would miss what comes in bursts, such as batches from workers."""
        if not self.has_a_time:
            return None
        counted = self._steady[len(self._steady) // _SETTLING :]
        times = sorted(self._seconds(step) / self._marks[step].items for step in counted)
        is_stall = drops_slowest and not self.backlog and len(self._steady) >= _USUAL_STEPS
        return fmean(times[:-1] if is_stall else times)

    def compiling(self, step: float) -> float:
        """The seconds by which the steps that compiled were longer than a steady `step`."""
        slow = (place for place, mark in enumerate(self._marks) if mark.compiled)
        return sum(max(0.0, self._seconds(p) - step * self._marks[p].items) for p in slow)
