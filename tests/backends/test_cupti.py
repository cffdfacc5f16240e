"""When truelap takes CUPTI and lets it go, against a stand-in that answers as the real one does."""

import pytest

from truelap.backends.cuda import cupti, quiet, records
from truelap.backends.cuda.cupti_session import CuptiSession
from truelap.core.errors import Unavailable
from truelap.trace.model import HostCall


class StandIn:
    def __init__(self):
        self.kinds, self.subscribed, self.calls = set(), False, []

    def cuptiActivityEnable(self, kind):
        if kind == 3 and 10 in self.kinds:
            return 14
        self.kinds.add(kind)
        return 0

    def cuptiActivityDisable(self, kind):
        self.kinds.discard(kind)

    def cuptiSubscribe(self, *_):
        return 39 if self.subscribed else 0

    def __getattr__(self, name):
        return lambda *_: self.calls.append(name)


@pytest.fixture
def library(monkeypatch):
    stand_in = StandIn()
    monkeypatch.setattr(cupti, "library", lambda: stand_in)
    monkeypatch.setattr(cupti, "version", lambda: 130001)

    def run(*calls, wait=True):
        stand_in.calls += ["quiet"] * wait
        statuses = ((call, call.function(*call.arguments)) for call in calls)
        return next((status for call, status in statuses if call.checked and status), 0)

    monkeypatch.setattr(quiet, "run", run)
    return stand_in


@pytest.fixture
def session():
    return CuptiSession()


def trace_and_detach(session, gpu_memory=80 << 30):
    session.start("a test", [])
    session.release("a test")
    return session.detach((), gpu_memory)


def test_a_running_profiler_is_left_untouched(library, session):
    library.kinds = {10, 1}
    with pytest.raises(Unavailable, match="another profiler"):
        session.start("a test", [])
    assert session.detach((), 80 << 30) == "another profiler has used it"
    assert library.kinds == {10, 1}
    assert not {"cuptiActivityRegisterCallbacks", "cuptiFinalize"} & set(library.calls)


@pytest.mark.parametrize(
    "variable",
    ["NSYS_PROFILING_SESSION_ID", "NV_COMPUTE_PROFILER_PERFWORKS_DIR", "TRUELAP_NO_CUPTI"],
)
def test_under_nsight_or_on_request_cupti_is_never_called(library, session, monkeypatch, variable):
    monkeypatch.setenv(variable, "1")
    with pytest.raises(Unavailable):
        session.start("a test", [])
    assert (session.detach((), 80 << 30), library.calls, library.kinds) == (None, [], set())


def test_an_interrupted_trace_is_not_taken_for_another_profilers(library, session):
    session._enable([])  # as if Ctrl-C had come before it was disabled
    assert trace_and_detach(session) is None
    assert library.kinds == set()


def test_other_threads_are_held_for_attaching_and_detaching_and_no_more(library, session):
    for cycle in range(2):
        for _ in range(2):
            session.start("a test", [])
            session.release("a test")
        assert library.calls.count("quiet") == 2 * cycle + 1
        trace_and_detach(session)
        assert library.calls[-3:] == ["quiet", "cuptiUnsubscribe", "cuptiFinalize"]


def test_it_stays_attached_for_a_subscriber_or_an_old_cuda(library, session, monkeypatch):
    library.subscribed = True
    assert "another profiler" in trace_and_detach(session)
    monkeypatch.setattr(cupti, "version", lambda: 22)
    assert "12.6" in trace_and_detach(session)
    assert "cuptiFinalize" not in library.calls


def test_detaching_stops_at_a_hundredth_of_the_gpus_memory(library, session):
    reasons = [trace_and_detach(session, gpu_memory=590_000_000) for _ in range(20)]
    assert library.calls.count("cuptiFinalize") == reasons.count(None) == 10


def test_two_measurements_take_turns(library, session):
    session.start("first", [])
    with pytest.raises(Unavailable, match="another measurement"):
        session.start("second", [])
    session.release("second")
    assert library.kinds
    assert "another measurement" in session.detach((), 80 << 30)
    session.release("first")
    assert (library.kinds, trace_and_detach(session)) == (set(), None)


def test_without_the_gil_cupti_is_never_called(library, session, monkeypatch):
    monkeypatch.setattr("sys._is_gil_enabled", lambda: False, raising=False)
    with pytest.raises(Unavailable, match="without the GIL"):
        session.start("a test", [])
    assert (library.calls, library.kinds) == ([], set())


@pytest.mark.parametrize(
    ("number", "name"),
    [(215, "cudaMemcpy_ptds"), (225, "cudaMemcpyAsync_ptsz"), (239, "cudaStreamSynchronize_ptsz")],
)
def test_calls_on_per_thread_streams_are_waits_too(number, name, library):
    def tell_name(domain, function, out):
        out._obj.value = {(2, number): f"{name}_v7000".encode()}[domain, function]

    library.cuptiGetCallbackName = tell_name
    call = HostCall(cupti.api_name(records.RUNTIME, number), 1.0, 2.0)
    assert records.live_trace([call], 0, 3).waits == (call,)
