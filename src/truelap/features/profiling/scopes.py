"""Following which module, line and lap a program is in, forward and backward.

Python's own events do this, and nothing is patched: a hook on a module would change the graphs that
torch.compile makes. Backward work is tied to its forward pass by the numbers of autograd's nodes.
"""

import sys
import time
from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from itertools import takewhile
from threading import get_ident
from types import CodeType, FrameType
from typing import Any, NamedTuple

from truelap.backends.pytorch import landmarks, rank_and_size
from truelap.backends.pytorch.hookpoints import after_last_gradient, never_compile, optimizer_call
from truelap.backends.pytorch.landmarks import Landmark
from truelap.features.profiling.model_names import ModelNames
from truelap.introspect.call_events import IGNORE, Listener, call_events
from truelap.introspect.source_lines import USER, owner_of
from truelap.trace.cells import COMMUNICATION, DATA, OPTIMIZER, OUTSIDE, UNKNOWN
from truelap.watching.lap import lap

_USERS, _LAP_BEGINS, _LAP_ENDS = "user's code", "a lap begins", "a lap ends"
_CLOSURE, _USERS_CLOSURE = "closure", "user's closure"  # it runs a step's work inside an optimizer
_LAP_CODES = {lap.__enter__.__code__: _LAP_BEGINS, lap.__exit__.__code__: _LAP_ENDS}
# What events cost the host, in calls of a callback that does nothing; fitted on eight workloads.
_ANY_CALL, _LISTENED_CALL, _NODE_HOOK = 2, 6, 15
_PARTS: dict[object, str] = {
    Landmark.STEP: OPTIMIZER,
    Landmark.OPTIMIZER: OPTIMIZER,
    Landmark.DATA: DATA,
    Landmark.COLLECTIVE: COMMUNICATION,
}


class Visit:
    """One call of a module."""

    __slots__ = ("caller", "is_recomputed", "module", "time")

    def __init__(self, module: Any, caller: "Visit | None", is_recomputed: bool) -> None:
        self.module, self.caller, self.is_recomputed = module, caller, is_recomputed
        self.time = time.perf_counter()


class Scope(NamedTuple):
    visit: Visit | None = None
    part: str = OUTSIDE
    backward: bool = False
    compiled: bool = False
    line: tuple[str, int] | None = None


class ScopeChange(NamedTuple):
    """A change of scope. A scope of None is truelap's own work."""

    time: float
    scope: Scope | None
    laps: tuple[str, ...]
    overhead: int  # of the events so far


class ScopeTracer:
    def __init__(self, names: ModelNames) -> None:
        self.turns: list[ScopeChange] = []
        self.visits: list[Visit] = []
        self.scope = Scope()
        self.laps: tuple[str, ...] = ()
        self.differentiated: set[Scope] = set()  # outside modules, but on the way to a loss
        self.uses_transforms = False
        self.after_backward: list[Callable[[], None]] = []
        self._names, self._overhead, self._running = names, 0, False
        self._kinds: dict[int, tuple[object, CodeType]] = {}  # the code keeps its id in use
        self._next_node = landmarks.next_node_number()
        self._nodes: dict[int, tuple[list[int], list[Scope]]] = {}  # by thread
        self._events = call_events(self._called)
        own: list[Callable[..., Any]] = [self._node_begins, self._wait_begins]
        for callback in self._events.callbacks() + own:
            never_compile(callback, nor_its_callees=True)

    def start(self, within_step: bool) -> None:
        """Begin to follow this thread, paused. With `within_step`, also its running functions."""
        self._events.join()
        frame: FrameType | None = sys._getframe(1) if within_step else None
        while frame:
            if self._kind_of(frame) == _USERS:
                if self.scope.line is None:
                    self.scope = Scope(line=(frame.f_code.co_filename, frame.f_lineno))
                self._events.adopt(frame, Listener(lambda: None, self._reach))
            frame = frame.f_back

    def resume(self) -> None:
        self._running = True
        self._turn(self.scope)

    def pause(self) -> None:
        self._turn(None)
        self._running = False

    def stop(self) -> None:
        self.pause()
        self._events.close()

    def _turn(self, scope: Scope | None) -> None:
        self.turns.append(ScopeChange(time.perf_counter(), scope, self.laps, self._overhead))
        if scope is not None:
            self.scope = scope
            if (known := self._nodes.get(get_ident())) is None:
                known = self._nodes[get_ident()] = [], []
            known[0].append(self._next_node())
            known[1].append(scope)

    def _kind_of(self, frame: FrameType) -> object:
        code = frame.f_code
        is_users = owner_of(code.co_filename) == USER and not landmarks.is_generated(frame)
        kind = _USERS if is_users else _LAP_CODES.get(code) or landmarks.landmark_of(frame)
        self._kinds[id(code)] = kind, code
        return kind

    def _called(self, frame: FrameType) -> Listener | None:
        self._overhead += _ANY_CALL
        known = self._kinds.get(id(frame.f_code))
        kind = known[0] if known else self._kind_of(frame)
        if kind is None or not self._running:
            return None if kind else IGNORE
        outer, self._overhead = self.scope, self._overhead + _LISTENED_CALL
        leave: Callable[[], None] = partial(self._turn, outer)
        if kind is _CLOSURE or kind is _USERS_CLOSURE:
            self._turn(outer._replace(part=OUTSIDE))
        if kind is _USERS or kind is _USERS_CLOSURE:
            return Listener(leave, self._reach)
        if kind is _LAP_BEGINS or kind is _LAP_ENDS:
            name = frame.f_locals["self"].name
            self.laps = (*self.laps, name) if kind is _LAP_BEGINS else self.laps[:-1]
        elif kind is Landmark.MODULE and outer.part != DATA:  # there it is a transform
            self._visit(frame, outer)
        elif kind is Landmark.BACKWARD:
            leave = self._hook_nodes(frame)
        elif kind is Landmark.COMPILED:
            self._turn(outer._replace(compiled=True))
        elif kind is Landmark.TRANSFORM:
            self.uses_transforms = True
        elif kind in _PARTS:
            if kind is Landmark.STEP:
                self._note_step(frame)
            self._turn(outer._replace(part=_PARTS[kind]))
        return Listener(leave)

    def _reach(self, filename: str, line: int) -> None:
        if self._running:
            self._turn(Scope(*self.scope[:-1], (filename, line)))

    def _note_step(self, frame: FrameType) -> None:
        optimizer, given = optimizer_call(frame)
        if optimizer is not None:
            self._names.note_optimizer(optimizer)
        if closure := landmarks.closure_code(given):
            is_users = owner_of(closure.co_filename) == USER
            self._kinds[id(closure)] = _USERS_CLOSURE if is_users else _CLOSURE, closure

    def _visit(self, frame: FrameType, outer: Scope) -> None:
        visit = Visit(frame.f_locals["self"], outer.visit, outer.backward)
        if not self._names.knows(visit.module):
            self._turn(None)
            self._names.learn(visit.module, outer.visit and outer.visit.module, frame)
        self.visits.append(visit)
        self._turn(Scope(visit, OUTSIDE, *outer[2:]))

    def _hook_nodes(self, frame: FrameType) -> Callable[[], None]:
        """Have each node of a backward pass say when it begins. Call the result when it ends."""
        outer, handles = self.scope, []
        self._turn(None)
        numbers, scopes = self._nodes[get_ident()]
        since_model = takewhile(lambda scope: not (scope.visit or scope.backward), reversed(scopes))
        self.differentiated.update(since_model if self.visits else ())
        for node, number in landmarks.backward_nodes(frame):
            after = bisect_right(numbers, number) if number < self._next_node() else 0
            scope = scopes[after - 1] if after else Scope(part=UNKNOWN)
            if scope.visit is None:
                self.differentiated.add(scope)
            hook = partial(self._node_begins, scope._replace(backward=True))
            handles.append(node.register_prehook(hook))
        outputs = (
            landmarks.backward_outputs(frame) if rank_and_size() and not outer.backward else ()
        )
        waiting = partial(self._wait_begins, Scope(None, COMMUNICATION, True, False, outer.line))
        unhooks = [after_last_gradient(output, waiting) for output in outputs[:1]]
        self._turn(outer._replace(backward=True))

        def leave() -> None:
            self._turn(None)
            for handle in handles:
                handle.remove()
            for callback in (*unhooks, *self.after_backward):
                callback()
            self._turn(outer)

        return leave

    def _wait_begins(self, scope: Scope) -> None:
        """What is left of DDP's backward pass after the last node is the wait for other ranks."""
        self._turn(scope)

    def _node_begins(self, scope: Scope, gradients: object) -> None:
        if self._running:
            self._events.join()  # on a GPU this is another thread, and checkpoints call modules
            self._overhead += _NODE_HOOK
            self._turn(scope)
