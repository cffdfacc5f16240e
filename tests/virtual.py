"""An asynchronous device on a virtual clock. Workloads spend time by calling its methods."""

from collections import defaultdict
from contextlib import contextmanager
from dataclasses import replace
from threading import get_ident

from truelap.backends.backend import Backend
from truelap.backends.cuda.metrics import PERCENT_OF_PEAK
from truelap.core.errors import Unavailable
from truelap.system.environment import Ceilings
from truelap.trace.counters import Counters
from truelap.trace.model import Activity, HostCall, Trace

LAUNCH, WAKE_UP, EVENTS = 5e-6, 2e-6, 2e-6
L2_BYTES = 40_000_000
CALLER = ("cuda:0", 0)
EACH_MULTIPROCESSOR = {  # as on an H100
    "threads": 2048,
    "blocks": 32,
    "registers": 65536,
    "shared_bytes": 233472,
    "reserved_shared_bytes": 1024,
}


def counters(seconds, busy, blocks=4224, occupancy=0.9, active_lanes=32, **counts):
    """Hardware counters of a launch. `busy` has the units that are not idle."""
    utilization = {unit: busy.get(unit, 0.0) for unit in PERCENT_OF_PEAK}
    return Counters(seconds, blocks, utilization, occupancy, active_lanes, **counts)


class VirtualHost(Backend):
    def __init__(self, clock=None):
        self.clock = clock or [0.0]
        self.slowness = 1.0
        self.flushes = 0

    def now(self):
        self.clock[0] += 20e-9 * self.slowness
        return self.clock[0]

    def work(self, seconds):
        self.clock[0] += seconds * self.slowness

    def sleep(self, seconds):
        self.clock[0] += seconds

    def flush_cache(self):
        self.flushes += 1
        self.work(40e-6)


class VirtualGpu(VirtualHost):
    asynchronous = flushes_l2 = True
    capability = "9.0"
    local_for_any_kernel = 0

    def __init__(self):
        super().__init__()
        self.free_at = defaultdict(float)
        self.log = []
        self.waits = []
        self.traceable, self.tracing, self.attached = True, False, False
        self.api_calls = []
        self.held = None
        self.hardware_counters, self.replayed, self.refusal = {}, [], {}
        self.state, self.counts, self.mhz = {}, {"compiling": 0, "allocating": 0}, 1000

    def launch(self, seconds, name="k", stream=0, device="cuda:0", kind="kernel", **shape):
        self.work(LAUNCH * (1.5 if self.attached else 1))
        if self.held is not None and (device, stream) == CALLER:
            self.held.append(seconds)
            return
        start = max(self.clock[0], self.free_at[device, stream])
        self.free_at[device, stream] = start + seconds
        span, shape = (start, start + seconds), {"blocks": 100, "threads": 256} | shape
        self.log.append(Activity(kind, name, device, stream, *span, **shape))

    def join(self, stream):
        self.free_at[CALLER] = max(self.free_at[CALLER], self.free_at["cuda:0", stream])

    def synchronize(self):
        """What the user's code calls."""
        began = self.clock[0]
        if self.held is not None:
            self.release(at=self.expiry)
        self.wait()
        self.note_wait(began)

    def note_wait(self, began):
        self.waits.append(HostCall("wait", began, self.clock[0], 0, get_ident() & 0xFFFFFFFF))

    def release(self, at):
        self.free_at[CALLER] = at + sum(self.held)
        self.between_events, self.held = sum(self.held) + EVENTS, None

    def gpus(self):
        card = {"l2_bytes": L2_BYTES, "multiprocessors": 100, "capability": self.capability}
        card["each_multiprocessor"] = EACH_MULTIPROCESSOR
        return {"cuda:0": {"name": "Virtual A", **card}, "cuda:1": {"name": "Virtual B", **card}}

    def ceilings(self, device, afresh=False):
        return Ceilings({"float32": 1e13, "tf32": 1e14, "float16": 2e14}, memory=1e12, l2=3e12)

    def watts(self, device):
        return 300.0

    @contextmanager
    def stopwatches(self, device, count):
        yield [_Stopwatch(self) for _ in range(count)]

    def host(self):
        return VirtualHost(self.clock)

    def wait(self):
        self.clock[0] = max([self.clock[0], *self.free_at.values()]) + WAKE_UP

    def wait_for_caller(self):
        self.clock[0] = max(self.clock[0], self.free_at[CALLER]) + WAKE_UP

    def counters(self):
        return dict(self.counts)

    def clock_mhz(self):
        return self.mhz

    def health(self):
        return self.state

    def detach(self):
        self.attached = False

    @contextmanager
    def trace(self, detail):
        if not self.traceable:
            raise Unavailable("another profiler is using CUPTI")
        self.tracing = self.attached = True
        try:
            yield _Tracer(self)
        finally:
            self.tracing = False

    @contextmanager
    def replaying(self, device, chosen, seconds, found):
        self.attached, first = True, len(self.log)
        if "before" in self.refusal:
            raise self.refusal["before"]
        yield
        if "after" in self.refusal:
            raise self.refusal["after"]
        names = [activity.name for activity in self.log[first:]]
        for launch in chosen:
            if (
                launch.symbol in self.hardware_counters
                and names.count(launch.symbol) > launch.earlier
            ):
                self.replayed.append(launch.symbol)
                found[launch] = self.hardware_counters[launch.symbol]

    @contextmanager
    def gate(self):
        yield _Gate(self)


class _Tracer:
    def __init__(self, gpu):
        self.gpu, self.calls = gpu, []

    def begin_call(self):
        self.gpu.log, self.gpu.waits, self.gpu.api_calls = [], [], []
        self.began, self.unjoined = self.gpu.clock[0], 0.0

    def call_returned(self):
        self.returned, self.waits = self.gpu.clock[0], tuple(self.gpu.waits)

    def result_ready(self):
        free_at, now = self.gpu.free_at, self.gpu.clock[0]
        overruns = [end - max(now, free_at.get((d, 0), 0)) for (d, _), end in free_at.items()]
        self.unjoined = max([0.0, *overruns])

    def end_call(self):
        log, api_calls = tuple(self.gpu.log), tuple(HostCall(n, 0, 0) for n in self.gpu.api_calls)
        call = Trace(log, self.began, self.returned, self.waits, api_calls, self.unjoined)
        call = replace(call, local_for_any_kernel=self.gpu.local_for_any_kernel)
        self.calls.append(call)


class _Stopwatch:
    def __init__(self, gpu):
        self.gpu = gpu

    def start(self):
        self.began = max(self.gpu.clock[0], self.gpu.free_at[CALLER])

    def stop(self):
        self.ended = max(self.gpu.clock[0], self.gpu.free_at[CALLER])

    def elapsed(self):
        assert self.gpu.clock[0] >= self.ended, "the GPU has not reached the event"
        return self.ended - self.began


class _Gate:
    def __init__(self, gpu):
        self.gpu = gpu

    def close(self, limit):
        self.gpu.held, self.gpu.expiry = [], self.gpu.clock[0] + limit

    def open(self):
        if self.gpu.held is None:
            return False
        self.gpu.release(at=self.gpu.clock[0])
        return self.gpu.clock[0] < self.gpu.expiry

    def elapsed(self):
        return {"cuda:0": self.gpu.between_events}


class VirtualProbe:
    """The virtual GPU as a running program sees it. It counts the waits that truelap adds."""

    device = "cuda:0"

    def __init__(self, gpu):
        self.gpu, self.waited, self.notes, self.traces = gpu, 0.0, None, 0

    def describe(self):
        return {"name": "Virtual A", "capability": self.gpu.capability}

    def identity(self):
        return "GPU-0"

    def stream(self):
        return 0

    def capturing(self):
        return False

    def mark(self, stream):
        return [max(self.gpu.clock[0], self.gpu.free_at[CALLER])]

    def reached(self, mark):
        return mark[0] <= self.gpu.clock[0]

    def between(self, start, end):
        return end[0] - start[0] if self.reached(end) else None

    def idle(self, stream, within):
        self.gpu.clock[0] = min(self.mark(stream)[0], self.gpu.clock[0] + within)
        return self.reached(self.mark(stream))

    def _set_attached(self, attached):
        if not self.gpu.traceable:
            raise Unavailable("it is switched off")
        self.waited += self.mark(0)[0] - self.gpu.clock[0]
        self.gpu.clock[0], self.gpu.attached = self.mark(0)[0], attached

    def attach(self):
        self._set_attached(True)

    def detach(self):
        self._set_attached(False)

    def start_trace(self):
        assert self.gpu.attached
        self.notes, self.traces = [], self.traces + 1

    def note_time(self):
        self.notes.append((self.gpu.now(), len(self.gpu.log)))

    def stop_trace(self):
        ends = [*(first for _, first in self.notes[1:]), len(self.gpu.log)]
        work = [
            activity._replace(launched=time)
            for (time, first), end in zip(self.notes, ends, strict=True)
            for activity in self.gpu.log[first:end]
        ]
        return Trace(tuple(work), self.notes[0][0], self.gpu.clock[0], tuple(self.gpu.waits))

    def abandon_trace(self):
        self.notes = None
