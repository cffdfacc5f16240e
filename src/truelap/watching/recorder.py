"""Turning what the hooks see of PyTorch into phases and steps. `steps.py` states the step rules.

A method that begins a phase returns the phase to go back to, or None if it began none.
Those that run in every step catch their own errors, because `@fail_safe` costs too much there.
"""

import inspect
import re
import sys
import time
from collections.abc import Callable, Mapping
from threading import get_ident
from types import FrameType
from typing import Any

from truelap.backends import debug_modes, pytorch
from truelap.backends.pytorch import hookpoints, model_inputs, modes
from truelap.backends.pytorch.model_inputs import NO_ARGUMENTS, Arguments
from truelap.introspect.control_flow import position_of
from truelap.introspect.vitals import VitalsReader
from truelap.system import rank_identity
from truelap.watching import journal, steps
from truelap.watching.batch_sources import Source, Sources
from truelap.watching.journal import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, SAMPLES, TRAINING
from truelap.watching.loop_lines import Loop
from truelap.watching.step_clock import StepClock, fail_safe
from truelap.watching.steps import CHECK, ENDED_BY, PACED, RESUMPTION, CallSite, RegularCalls, Step
from truelap.watching.tokens import TokenLog

_FIRST_SITES = 4  # call sites of a step whose stacks are walked to find the loop, which is slow
_MOST_SITES = 64  # call sites, and iterators, that a step remembers, to bound the search
_MOST_AHEAD = 1024  # batches fetched ahead whose times are kept apart, likewise
_MOST_SHAPES = 50_000  # input shapes that are remembered, to bound memory


class Recorder(StepClock):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.loop, self._regular, self._sources = Loop(), RegularCalls(), Sources()
        self._source: Source | None = None  # that of the latest fetch
        self._loops_after_checks = False  # whether training has gone on with a batch after a check
        self._tokens, self._generating = TokenLog(self), self.step
        self._has_optimizer = False
        self._shapes: set[int] = set()  # hashes of those that models have had as input
        self.closures = 0  # optimizer closures that are running
        self._scheduled: tuple[float, float] | None = None  # the thread's times at the last fetch
        self._starter = self.thread  # the thread that began the watching
        self._compiled: bool | None = None  # in a compiled function, whether it names a `step`
        self._graph_trains = False  # whether a captured CUDA graph holds a backward pass
        self.identity: rank_identity.Identity | None = None
        self.joining = False  # whether the process has begun to set up a process group
        self._unhook: Callable[[], object] | None = None

    @fail_safe
    def claim(self, trains: bool) -> bool:
        """Make the calling thread the loop's if it can be. After any training, it cannot."""
        if self.thread is None or self.main == TRAINING or self.step.trains or self.phase != OTHER:
            return False
        no_work = self.main == journal.LOADING and not self.step.worked
        unused = self.thread == self._starter and no_work
        if not (trains or unused or get_ident() == self._starter):
            return False
        self.vitals.reader.close()
        self.thread, self.vitals.reader, self._scheduled = get_ident(), VitalsReader(), None
        return True

    def begin_fetch(self, source: object | None, caller: FrameType) -> int | None:
        """`source` is the iterator that is asked for a batch, or None for `iter(loader)`."""
        try:
            step, key = self.step, id(source)
            if step.cut_off:
                self._loops_after_checks |= step.trains
            if self._scheduled:
                self._note_scheduling(self._scheduled)
            if self.closures:
                pass
            elif step.worked or not self.began or step.exhausted not in (None, key):
                self.next_step(0, source is not None)
            elif self.main == journal.LOADING and key in step.fetches:
                self.loop.learn(caller)
                self.next_step(step.batches_ahead + 1, True)
            step = self.step
            if source is None:
                step.label = journal.EPOCH_START
            elif not step.fetches:
                step.fetches = (key,)
            elif key in step.fetches:
                step.batches_ahead += 1
                step.refetched = (*step.refetched[-_MOST_AHEAD:], step.sums[DATA])
            else:
                step.fetches = (*step.fetches[-_MOST_SITES:], key)
        except Exception as error:
            self.fail(error)
            return None
        return self.switch(DATA)

    def _note_scheduling(self, before: tuple[float, float]) -> None:
        self._scheduled = None
        if times := self.vitals.reader.times.read():
            self.step.sums[journal.RAN] += times[0] - before[0]
            self.step.sums[journal.QUEUED] += times[1] - before[1]

    def end_fetch(self, source: object, outer: int, exhausted: bool, caller: FrameType) -> None:
        try:
            step, known = self.step, self._source
            if known is None or known.iterator() is not source:
                known = self._source = self._sources.of(source, exhausted)
                self.journal.facts.reads_ahead |= known.reads_ahead
            step.source, workers, loaders, step.batch_size, full, rest, _, positions = known
            if (position := positions.get(caller.f_lasti)) is None:
                position = positions[caller.f_lasti] = position_of(caller)
            step.fetched_at = position
            step.loaders = {**step.loaders, **loaders} if step.loaders else loaders
            if exhausted:
                step.exhausted = id(source)
            if not step.sums[SAMPLES]:
                is_short = rest and hookpoints.batches_given(source) > full
                step.sums[SAMPLES] = rest if is_short else step.batch_size
            if workers:
                self._scheduled = self.vitals.reader.times.read()
        except Exception as error:
            self.fail(error)
        self.switch(outer)

    def begin_work(
        self, phase: int, caller: FrameType, callee: object, inputs: Arguments, differentiable: bool
    ) -> int | None:
        """Begin a model call, backward pass or update. Its `inputs` show the GPU and the size."""
        try:
            step, above = self.step, caller.f_back
            site = id(callee), id(caller.f_code), caller.f_lasti, above and above.f_lineno
            if not step.worked and step.fetches:
                # The usual call of a training step, which has nothing to decide or to learn.
                done = self.counts[TRAINING]
                if differentiable and phase == FORWARD and done & (done - 1) and not step.sites:
                    step.sites, step.called = (site,), True
                    step.worked = step.differentiable = True
                    if self.gpu or not step.sums[SAMPLES]:
                        self._note_input(step, callee, inputs, not step.sums[SAMPLES], ())
                    return self.switch(FORWARD)
            elif pytorch.is_tracing():
                return None
            if differentiable:
                validates = False
                role = steps.TRAINS if step.trains or self.main == TRAINING else steps.MAY_TRAIN
            else:
                validates = getattr(callee, "training", True) is False
                is_regular = self._regular.include(site, self.counts[TRAINING] + step.trains)
                role = steps.TEACHES if is_regular else steps.INFERS
            if step.sites and not self.closures:
                self._end_step_if_due(site, caller, role, validates)
            elif not self.began:
                self.next_step()
            step = self.step
            if site not in step.sites and len(step.sites) < _MOST_SITES:
                step.sites += (site,)
            done = self.counts[TRAINING] or self.counts[journal.EVALUATION]
            if done & (done - 1) == 0 and len(step.sites) <= _FIRST_SITES:  # 0, 1, 2, 4, 8...
                self._look_around(caller, callee, inputs)
            if phase == FORWARD:
                self._note_forward(step, callee, inputs, differentiable, validates)
            elif differentiable and self.main == TRAINING:
                step.differentiable = True
            if self.gpu and phase != FORWARD:
                self.gpu.stream = self.gpu.probe.stream()
        except Exception as error:
            self.fail(error)
            return None
        return self.switch(phase)

    def _end_step_if_due(
        self, site: CallSite, caller: FrameType, role: str, validates: bool
    ) -> None:
        ended = self.step
        self._loops_after_checks |= ended.cut_off and ended.trains
        if not (events := ended.events_in(site, role, validates)):
            return
        pace = ended.pace(caller, self._loops_after_checks)
        if CHECK in (events := events & ENDED_BY[pace]):
            self.next_step()
            self.step.interrupted, self.step.cut_off = ended.settled, pace == PACED or ended.cut_off
        elif events:
            self.next_step(max(0, ended.batches_ahead - 1))
            self.step.sums[SAMPLES] = ended.sums[SAMPLES] if ended.batches_ahead else 0
            self.step.cut_off = ended.cut_off
            if not ended.trains and RESUMPTION not in events:
                self.step.interrupted = ended.interrupted

    def _note_forward(
        self, step: Step, callee: object, inputs: Arguments, differentiable: bool, validates: bool
    ) -> None:
        trains = differentiable and self.main == TRAINING
        # A teacher may have had the batch in parts, so the trained model's input counts for more.
        tells_size = trains and not (step.differentiable or step.fetches)
        if not step.called:
            step.called = step.worked = True
            step.validates, step.differentiable = validates, differentiable
            tells_size = not step.sums[SAMPLES]
        elif trains:
            step.differentiable = True
        sequence: tuple[int, ...] = ()
        if not trains:
            if step.fetches and step is not self._generating:
                self._tokens.end_sequence()
            self._generating = step
            if tokens := model_inputs.tokens_in(inputs):
                sequence = tokens.sequences, tokens.length, self._tokens.note_call(callee, tokens)
        if tells_size or self.gpu:
            self._note_input(step, callee, inputs, tells_size, sequence)

    def _note_input(
        self, step: Step, callee: object, inputs: Arguments, tells_size: bool, more: tuple[int, ...]
    ) -> None:
        """`more` has further sizes that kernels depend on, such as the length of a cache."""
        shape = model_inputs.shape_of(model_inputs.first_of(inputs))
        if tells_size and shape:
            step.sums[SAMPLES] = shape[0]
        if gpu := self.gpu:
            gpu.stream = gpu.probe.stream()
            if (key := hash((id(callee), shape, more))) not in self._shapes:
                step.sums[journal.NEW_SHAPE] = 1
                if len(self._shapes) < _MOST_SHAPES:
                    self._shapes.add(key)

    def end_inference(self) -> None:
        """End a model call without gradients. What the GPU's clock counts after it is not its."""
        if (
            self.gpu
            and (self.main == TRAINING or self._has_optimizer)
            and not (self.step.trains or self.step.differentiable)
        ):
            try:
                self.step.model_done = self.gpu.mark(self.gpu.stream)
            except Exception as error:
                self.fail(error)
        self.switch(OTHER)

    def _look_around(self, caller: FrameType, callee: object, inputs: Arguments) -> None:
        self.loop.learn(caller)
        self._has_optimizer = hookpoints.has_optimizer()
        if not self.windows:
            self._find_gpu(pytorch.devices_of(callee, model_inputs.first_of(inputs)))
        # The latest look counts, as a program may check only its first steps.
        self.journal.facts.debug_modes = debug_modes.active(bool(self.gpu))
        self.journal.facts.cudnn_searches = modes.tunes_convolutions()

    def _find_gpu(self, devices: list[Any]) -> None:
        if not devices:
            self.follow_gpu(None, for_steps=True)
        for device in (device for device in devices if device.type not in ("cpu", "meta")):
            if device.type == "cuda" and self.follow_gpu(device.index, for_steps=True):
                return
            self.journal.facts.other_accelerator = device.type

    def begin_backward(self, outputs: Any, options: Mapping[str, Any]) -> int | None:
        """Call this straight from the hook on the engine."""
        step = self.step
        # The usual case: one process, and a default stream, which cannot capture a graph.
        if (
            self.phase == OTHER
            and step.called
            and not (self.identity or (self.gpu and self.gpu.stream))
        ):
            step.note_backward()
            return self.switch(BACKWARD)
        outer: int | None = self._begin_any_backward(outputs, options)
        return outer

    @fail_safe
    def _begin_any_backward(self, outputs: Any, options: Mapping[str, Any]) -> int | None:
        accumulates = hookpoints.accumulates_gradients(options)
        # `autograd.grad` inside a module or an optimizer counts as forward or optimizer.
        is_backward = accumulates or self._compiled is not None
        if self.phase != OTHER and not (is_backward and self.phase in (FORWARD, OPTIMIZER)):
            return None
        loss = outputs[0] if len(outputs) else None
        if self.step.called or self.phase != OTHER:
            outer: int | None = self.switch(BACKWARD)
        else:  # with no model to go by, the backward pass marks the step
            engine = sys._getframe(4)  # above the guard, `begin_backward` and the hook
            outer = self.begin_work(BACKWARD, _outside_pytorch(engine), None, ([loss], {}), True)
        if outer is None:
            return None
        self.step.note_backward()
        if self.gpu and self.gpu.probe.capturing():
            self._graph_trains = True
        elif self.identity and self.identity.size > 1 and accumulates:
            self._unhook = hookpoints.after_last_gradient(loss, self._gradients_done)
        return outer

    @fail_safe
    def _gradients_done(self) -> None:
        """What is left of DDP's backward pass is the wait for its last all-reduce."""
        if self.phase == BACKWARD:
            self.begin_communication()

    def end_backward(self, outer: int) -> None:
        if self._unhook:
            self._unhook()
            self._unhook = None
        self.switch(OPTIMIZER if self._compiled else outer)

    def begin_update(self, frame: FrameType, optimizer: object, has_closure: bool) -> int | None:
        outer = None
        if self.phase == OTHER and (has_closure or not (self.step.called or self.step.backward)):
            outer = self.begin_work(
                OPTIMIZER, _outside_pytorch(frame), optimizer, NO_ARGUMENTS, True
            )
        elif self.phase in (OTHER, FORWARD):
            outer = self.switch(OPTIMIZER)
        if self.phase == OPTIMIZER:
            self.step.note_update()
        return outer

    @fail_safe
    def begin_compiled(self, wrapper: FrameType, function: Any, differentiable: bool) -> bool:
        """A compiled function is forward, or after a backward pass optimizer if it names `step`."""
        has_step = _names_step(function)
        outer: int | None
        if has_step and self.step.backward and not self.step.updates:
            outer = self.switch(OPTIMIZER)
        else:
            caller = wrapper.f_back or wrapper
            inputs = NO_ARGUMENTS if differentiable else hookpoints.compiled_call(wrapper)
            outer = self.begin_work(FORWARD, caller, function, inputs, differentiable)
        self._compiled = None if outer is None else has_step
        return outer is not None

    @fail_safe
    def end_compiled(self) -> None:
        if self.phase == OPTIMIZER and not self.step.updates:
            self.step.note_update()
        self._compiled = None
        self.end_inference()

    @fail_safe
    def begin_replay(self, caller: FrameType, graph: object) -> int | None:
        outer = self.begin_work(FORWARD, caller, graph, NO_ARGUMENTS, False)
        if self._graph_trains:
            self.step.note_backward()
        self.journal.facts.replays_graphs = True
        return outer

    @fail_safe
    def end_copy(self, tensor: Any, other: object, pins: bool) -> None:
        if not pins and getattr(other, "device", tensor.device) == tensor.device:
            self.relabel(OTHER)  # it changed the dtype, or nothing
        self.switch(OTHER)

    @fail_safe
    def add_stages(self, batch: journal.StageTimes) -> None:
        self.journal.add_stages(batch)

    @fail_safe
    def note_group(self, set_up: float | None = None) -> None:
        if set_up is not None:
            self.journal.facts.group_setup = set_up
            self.journal.facts.group_ready_at = time.monotonic()
            self.journal.facts.epoch = time.time() - time.monotonic()
        if group := pytorch.rank_and_size():
            self.identity, self.joining = rank_identity.identity(*group), True
            self.journal.facts.rank = self.identity

    @fail_safe
    def note_error(self, error: RuntimeError) -> None:
        """Note if a collective lost its peer, since the fault is then usually another rank's."""
        text = f"{type(error).__name__} {error}".lower()
        communicating = self.phase == journal.COMMUNICATION
        if communicating or re.search(r"gloo|nccl|pair clos|^dist\w*error", text):
            timed_out = re.search("timed out|timeout", text)
            if timed_out or re.search("closed|reset|broken pipe|remote", text):
                self.journal.facts.lost_peer = "timeout" if timed_out else "closed"


def _outside_pytorch(frame: FrameType) -> FrameType:
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("torch."):
        frame = frame.f_back
    return frame


def _names_step(function: Any) -> bool:
    """Whether a function is or uses a `step`. Dynamo wraps an optimizer's, but keeps its name."""
    code = getattr(inspect.unwrap(function), "__code__", None)
    named = (*code.co_names, *code.co_freevars) if code else ()
    return "step" in named or getattr(function, "__name__", "") == "step"
