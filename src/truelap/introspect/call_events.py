"""Being told when chosen Python functions begin, reach a new line, and end."""

import sys
from collections.abc import Callable
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, NamedTuple

_TOOL_IDS = (4, 3, 2)  # of sys.monitoring: the two that are reserved for no one, then profilers'


class Listener(NamedTuple):
    """What to call while one function runs."""

    on_end: Callable[[], object]
    on_line: Callable[[str, int], object] | None = None  # it gets the file and the line's number


IGNORE = Listener(lambda: None)  # the answer for a function whose calls will never matter
OnCall = Callable[[FrameType], Listener | None]


class TracedEvents:
    """Through `sys.settrace`, which slows every function. It follows the threads that `join`."""

    def __init__(self, on_call: OnCall) -> None:
        self._on_call, self._earlier, self._is_open = on_call, sys.gettrace(), True
        self._adopted: list[FrameType] = []

    def callbacks(self) -> list[Callable[..., Any]]:
        """The functions that Python calls, for a compiler to leave alone."""
        return [self._called, self._local(IGNORE)]

    def join(self) -> None:
        if sys.gettrace() != self._called:
            sys.settrace(self._called)

    def adopt(self, frame: FrameType, listener: Listener) -> None:
        """Listen to a function that is already running."""
        if frame.f_trace is None:
            frame.f_trace = self._local(listener)
            self._adopted.append(frame)

    def close(self) -> None:
        sys.settrace(self._earlier)
        self._is_open = False
        while self._adopted:
            self._adopted.pop().f_trace = None

    def _called(self, frame: FrameType, event: str, _: object) -> Any:
        if not self._is_open:  # in another thread, which outlives the listening
            return sys.settrace(None)
        if (listener := self._on_call(frame)) is None or listener is IGNORE:
            return None
        frame.f_trace_lines = listener.on_line is not None
        return self._local(listener)

    def _local(self, listener: Listener) -> Callable[..., Any]:
        def local(frame: FrameType, event: str, _: object) -> Any:
            if event == "line" and listener.on_line and self._is_open:
                listener.on_line(frame.f_code.co_filename, frame.f_lineno)
            elif event == "return" and self._is_open:
                listener.on_end()
            return frame.f_trace

        return local


class MonitoredEvents:
    """The same through `sys.monitoring`, under which ignored functions run at full speed."""

    def __init__(self, on_call: OnCall, monitoring: Any, tool: int) -> None:
        self._on_call, self._monitoring, self._tool = on_call, monitoring, tool
        self._threads: set[int] = set()
        self._listeners: dict[FrameType, Listener] = {}
        self._codes: dict[int, CodeType] = {}  # those with events of their own
        events = monitoring.events
        self._callbacks: dict[int, Callable[..., Any]] = {
            events.PY_START: self._called,
            events.PY_RESUME: self._called,
            events.LINE: self._reached,
            events.PY_RETURN: self._ended,
            events.PY_YIELD: self._ended,
            events.PY_UNWIND: self._ended,
        }

    def callbacks(self) -> list[Callable[..., Any]]:
        return list(self._callbacks.values())

    def join(self) -> None:
        if not self._threads:
            events = self._monitoring.events
            self._monitoring.use_tool_id(self._tool, "truelap")
            for event, callback in self._callbacks.items():
                self._monitoring.register_callback(self._tool, event, callback)
            self._monitoring.set_events(
                self._tool, events.PY_START | events.PY_RESUME | events.PY_UNWIND
            )
        self._threads.add(get_ident())

    def adopt(self, frame: FrameType, listener: Listener) -> None:
        self._listeners[frame] = listener
        if id(code := frame.f_code) not in self._codes:
            self._codes[id(code)], events = code, self._monitoring.events
            wanted = events.PY_RETURN | events.PY_YIELD | (events.LINE if listener.on_line else 0)
            self._monitoring.set_local_events(self._tool, code, wanted)

    def close(self) -> None:
        self._monitoring.set_events(self._tool, 0)
        for code in self._codes.values():
            self._monitoring.set_local_events(self._tool, code, 0)
        for event in self._callbacks:
            self._monitoring.register_callback(self._tool, event, None)
        self._monitoring.free_tool_id(self._tool)
        self._listeners.clear()

    def _called(self, code: CodeType, offset: int) -> object:
        if get_ident() in self._threads:
            frame = sys._getframe(1)
            if (listener := self._on_call(frame)) is IGNORE:
                return self._monitoring.DISABLE
            if listener:
                self.adopt(frame, listener)
        return None

    def _reached(self, code: CodeType, line: int) -> None:
        if (listener := self._listeners.get(sys._getframe(1))) and listener.on_line:
            listener.on_line(code.co_filename, line)

    def _ended(self, *_: object) -> None:
        if listener := self._listeners.pop(sys._getframe(1), None):
            listener.on_end()


CallEvents = TracedEvents | MonitoredEvents


def call_events(on_call: OnCall) -> CallEvents:
    """Once a thread has joined, `on_call` gets each of its frames, and may return a listener."""
    monitoring = getattr(sys, "monitoring", None)  # from Python 3.12 on
    free = [tool for tool in _TOOL_IDS if monitoring and monitoring.get_tool(tool) is None]
    return MonitoredEvents(on_call, monitoring, free[0]) if free else TracedEvents(on_call)
