"""Turning what the hooks see of PyTorch into phases and steps. `steps.py` states the step rules.

A method that begins a phase returns the phase to go back to, or None if it began none.
"""

import inspect
import re
import time
from collections.abc import Callable
from threading import get_ident
from types import FrameType
from typing import Any

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints
from truelap.system import rank_identity
from truelap.system.cpu import ThreadTimes
from truelap.watching import journal
from truelap.watching.batch_sources import Sources
from truelap.watching.journal import BACKWARD, DATA, FORWARD, OPTIMIZER, OTHER, SAMPLES, TRAINING
from truelap.watching.loop_lines import Loop
from truelap.watching.step_clock import StepClock, fail_safe
from truelap.watching.steps import CallSite, ValidationCalls

_FIRST_SITES = 4  # call sites of a step whose stacks are walked to find the loop, which is slow
_MOST_SITES = 64  # call sites, and iterators, that a step remembers, to bound the search


class Recorder(StepClock):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.loop, self._validation, self._sources = Loop(), ValidationCalls(), Sources()
        self.closures = 0  # optimizer closures that are running
        self.times = ThreadTimes()
        self._scheduled: tuple[float, float] | None = None  # `times` at the end of the last fetch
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
        self.times.close()
        self.thread, self.times, self._scheduled = get_ident(), ThreadTimes(), None
        return True

    @fail_safe
    def begin_fetch(self, source: object | None, caller: FrameType) -> int | None:
        """`source` is the iterator that is asked for a batch, or None for `iter(loader)`."""
        step = self.step
        if step.cut_off:
            self._validation.review(step)
        if self._scheduled and (times := self.times.read()):
            step.sums[journal.RAN] += times[0] - self._scheduled[0]
            step.sums[journal.QUEUED] += times[1] - self._scheduled[1]
        self._scheduled = None
        if self.closures:
            pass
        elif not self.began or step.worked or step.exhausted not in (None, id(source)):
            self.next_step()
        elif self.main == journal.LOADING and id(source) in step.fetches:
            self.loop.learn(caller)
            self.next_step(step.batches_ahead + 1)
        if source is None:
            self.step.label = journal.EPOCH_START
        else:
            step = self.step
            if id(source) in step.fetches:
                step.batches_ahead += 1
            else:
                step.fetches = (*step.fetches[-_MOST_SITES:], id(source))
        return self.switch(DATA)

    @fail_safe
    def end_fetch(self, source: object, outer: int, exhausted: bool) -> None:
        step = self.step
        known, workers, loaders, size, full, rest, ahead = self._sources.of(source, exhausted)
        if exhausted:
            step.exhausted = id(source)
        step.source, step.loaders = known, {**step.loaders, **loaders} if step.loaders else loaders
        if rest and hookpoints.batches_given(source) > full:
            size = rest
        step.sums[SAMPLES] = step.sums[SAMPLES] or size
        if ahead:
            self.journal.facts.reads_ahead = True
        if workers:
            self._scheduled = self.times.read()
        self.switch(outer)

    @fail_safe
    def begin_work(
        self, phase: int, caller: FrameType, callee: object, example: object, differentiable: bool
    ) -> int | None:
        """Begin a model call, backward pass or update. Its input `example` shows GPU and size."""
        step, above = self.step, caller.f_back
        if (step.worked or not step.fetches) and pytorch.is_tracing():
            return None
        site = id(callee), id(caller.f_code), caller.f_lasti, above and above.f_lineno
        validates = regular = False
        if not differentiable:
            validates = getattr(callee, "training", True) is False
            regular = self._validation.is_regular(site, self.counts[TRAINING] + step.trains)
        if not self.began:
            self.next_step()
        elif step.sites and not self.closures:
            will_train = differentiable and (step.trains or self.main == TRAINING)
            if step.cut_off:
                self._validation.review(step)
            may_validate = not (differentiable or regular)
            if may_validate and self._validation.interrupts(step, site, validates):
                self.next_step()
                self.step.interrupted = step.settled
                self.step.cut_off = step.has_loader or step.cut_off
            elif site in step.interrupted or step.ends_at(site, will_train, validates, regular):
                self._step_without_fetch(site)
        step = self.step
        if len(step.sites) < _MOST_SITES and site not in step.sites:
            step.sites += (site,)
        if phase == FORWARD and not step.called:
            step.called = step.worked = True
            step.differentiable, step.validates = differentiable, validates
            step.sums[SAMPLES] = step.sums[SAMPLES] or pytorch.leading_size(example)
        elif differentiable and not step.differentiable and self.main == TRAINING:
            step.differentiable = True
            if phase == FORWARD and not step.fetches:  # a teacher may have had the batch in parts
                step.sums[SAMPLES] = pytorch.leading_size(example) or step.sums[SAMPLES]
        steps = self.counts[TRAINING] or self.counts[journal.EVALUATION]
        if steps & (steps - 1) == 0 and len(step.sites) <= _FIRST_SITES:  # steps 0, 1, 2, 4, 8...
            self.loop.learn(caller)
            if not self.windows:
                self._find_gpu(pytorch.devices_of(callee, example))
        if self.gpu:
            self.gpu.stream = self.gpu.probe.stream()
        return self.switch(phase)

    def _step_without_fetch(self, site: CallSite) -> None:
        ended = self.step
        self.next_step(max(0, ended.batches_ahead - 1))
        self.step.sums[SAMPLES] = ended.sums[SAMPLES] if ended.batches_ahead else 0
        self.step.cut_off = ended.cut_off
        if not ended.trains and site not in ended.interrupted:
            self.step.interrupted = ended.interrupted

    def _find_gpu(self, devices: list[Any]) -> None:
        if not devices:
            self.follow_gpu(None, for_steps=True)
        for device in (device for device in devices if device.type not in ("cpu", "meta")):
            if device.type == "cuda" and self.follow_gpu(device.index, for_steps=True):
                return
            self.journal.facts.other_accelerator = device.type

    @fail_safe
    def begin_backward(self, engine: FrameType, outputs: Any, accumulates: bool) -> int | None:
        # `autograd.grad` inside a module or an optimizer counts as forward or optimizer.
        is_backward = accumulates or self._compiled is not None
        if self.phase != OTHER and not (is_backward and self.phase in (FORWARD, OPTIMIZER)):
            return None
        loss = outputs[0] if len(outputs) else None
        outer: int | None
        if self.step.called or self.phase != OTHER:
            outer = self.switch(BACKWARD)
        else:  # with no model to go by, the backward pass marks the step
            outer = self.begin_work(BACKWARD, _outside_pytorch(engine), None, loss, True)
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
            self.switch(journal.COMMUNICATION)

    def end_backward(self, outer: int) -> None:
        if self._unhook:
            self._unhook()
            self._unhook = None
        self.switch(OPTIMIZER if self._compiled else outer)

    def begin_update(self, frame: FrameType, optimizer: object, has_closure: bool) -> int | None:
        outer = None
        if self.phase == OTHER and (has_closure or not (self.step.called or self.step.backward)):
            outer = self.begin_work(OPTIMIZER, _outside_pytorch(frame), optimizer, None, True)
        elif self.phase in (OTHER, FORWARD):
            outer = self.switch(OPTIMIZER)
        if self.phase == OPTIMIZER:
            self.step.note_update()
        return outer

    @fail_safe
    def begin_compiled(self, wrapper: FrameType, function: Any, differentiable: bool) -> bool:
        """A compiled function is forward, or after a backward pass optimizer if it names `step`."""
        steps = _names_step(function)
        outer: int | None
        if steps and self.step.backward and not self.step.updates:
            outer = self.switch(OPTIMIZER)
        else:
            caller = wrapper.f_back or wrapper
            outer = self.begin_work(FORWARD, caller, function, None, differentiable)
        self._compiled = None if outer is None else steps
        return outer is not None

    @fail_safe
    def end_compiled(self) -> None:
        if self.phase == OPTIMIZER and not self.step.updates:
            self.step.note_update()
        self._compiled = None
        self.switch(OTHER)

    @fail_safe
    def begin_replay(self, caller: FrameType, graph: object) -> int | None:
        outer = self.begin_work(FORWARD, caller, graph, None, False)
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
