"""Calling versions of some code from one state, with chosen values in the very buffers they use."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from typing import Any

from truelap.backends import array_values, arrays
from truelap.backends.array_values import identical
from truelap.backends.pytorch import gradients
from truelap.core.checks import reject_unstarted
from truelap.features.correctness.analysis import tolerance_of
from truelap.features.correctness.backward import Gradients
from truelap.features.correctness.new_values import GIVEN, Refill, changed
from truelap.features.correctness.program_state import Held, ProgramState
from truelap.introspect.copies import with_arrays_replaced, with_data_replaced
from truelap.introspect.objects import arrays_in, named_parts
from truelap.introspect.outputs import Output, Outputs, output_of, outputs_of
from truelap.introspect.source_lines import FRAMEWORKS
from truelap.measure.workload import Workload, random_state_kept

GRADIENT, UPDATE = "the gradient of ", "the update of "  # how the names of such outputs start

Surrounding = Callable[[], AbstractContextManager[object]]


@dataclass(frozen=True)
class Version:
    workload: Workload
    context: Surrounding = nullcontext  # around each of its calls
    gets_copies: bool = False  # whether each call gets new arguments, so that it can replay nothing


@dataclass
class Observed:
    """All that one call did."""

    returned: Outputs
    learned: Outputs  # the gradients that it left, and its updates of parameters
    written: Outputs  # other arrays that it changed, as they are after the call
    arrays: list[Any]  # those in the result, held so that no later result takes their memory
    least: float  # the least tolerance, which the inputs' precision implies
    seconds: float
    returned_inputs: set[str]  # the names of inputs that are also in the result
    buffers: set[str] = field(default_factory=set)  # those of `written` that belong to modules
    before: dict[str, Output] = field(default_factory=dict)  # each shared array before the call


def state_of(versions: Mapping[str, Version]) -> ProgramState:
    return ProgramState({name: (v.workload.fn, v.workload.args) for name, v in versions.items()})


class Trials:
    """Makes the calls. The first version is the baseline, and `state` is from before any call."""

    def __init__(self, versions: Mapping[str, Version], state: ProgramState) -> None:
        self.versions, self.state = versions, state
        self.baseline = next(iter(versions))
        self.narrowed: dict[str, set[str]] = {}  # the inputs that a version was seen to share
        self._from_setup: dict[str, Any] = {}  # what `setup` made the first time, by name
        self._copies: list[Any] = []  # kept, so that no two calls get the same addresses

    def inputs(self, name: str) -> tuple[set[str], bool]:
        """The names of the arrays to refill, and whether version `name` surely reads them.

        They are the arguments. For calls that take none, they are the arrays that both the
        baseline and that version refer to, or else those of the baseline alone.
        """
        if name in self.narrowed:
            return self.narrowed[name], True
        usable = [held for held in self.state.held if self._can_refill(held)]
        if arguments := {held.name for held in usable if held.is_argument} | {*self._from_setup}:
            return arguments, True
        own, first = (
            {h.name for h in usable if who in h.reached_by} for who in (name, self.baseline)
        )
        return (own & first, True) if own & first else (first, False)

    def whole_numbers(self, inputs: set[str]) -> list[str]:
        """Those of the inputs that hold integers, other than a mask's zeros and ones."""
        held = (h for h in self.state.held if h.name in inputs and "int" in h.dtype)
        return sorted({h.name for h in held if 0 not in h.given.shape and h.given.max() > 1})

    def left_as_given(self) -> list[str]:
        """The arguments that can get no new values, such as sparse tensors."""
        held = (h for h in self.state.held if h.is_argument and not h.is_weight and h.given is None)
        return [h.name for h in held if not arrays.is_key(h.array) and 0 not in h.array.shape]

    def _can_refill(self, held: Held) -> bool:
        # A graph that was built earlier has saved values, which new inputs would contradict.
        in_graph = self.state.has_graph and getattr(held.array, "requires_grad", False)
        return held.given is not None and not held.is_weight and not in_graph

    def call(
        self,
        name: str,
        change: Refill,
        inputs: set[str],
        like: list[Any] | None = None,
        around: Surrounding = nullcontext,
    ) -> Observed:
        """Call a version with `change` made to `inputs`. Results `like` these are expected."""
        version = self.versions[name]
        workload = version.workload
        with random_state_kept(), version.context(), ExitStack() as cleanup:
            self.state.restore_values()
            args, made = self._prepare(name, workload)
            cleanup.callback(made.restore)
            held = [*self.state.open_to(name), *made.held]
            if change == GIVEN:  # the first call is the first sight of what `setup` makes
                inputs = inputs | {each.name for each in made.held if not each.is_weight}
            values = {h: self._fill(h, change, inputs, h in made.held, workload) for h in held}
            fn, args = self._with_new_arrays(version, args, values)
            for each in held:
                _clear_gradient(each.array)
            # Otherwise a kernel that skips part of its output could find an earlier answer there.
            arrays.scrub_free_memory(like or [])
            with around():
                for _ in range(change.calls - 1):
                    fn(*args)
                workload.backend.wait()
                began = workload.backend.now()
                result = fn(*args)
                reject_unstarted(result)
                ended = workload.finish(result, workload.backend.now())
            returned, found = outputs_of(result), arrays_in(result)
            if any(map(_may_be_lazy, found)):
                ended = workload.finish(result, workload.backend.now())
            least = tolerance_of(h.dtype for h in held if name in h.reached_by)
            seen = Observed(returned, {}, {}, found, least, ended - began, set())
            if isinstance(result, Gradients):
                seen.learned = {GRADIENT + k: output_of(v) for k, v in result.by_input.items()}
                seen.returned = {}
            _note_effects(seen, values, inputs)
            return seen

    def _prepare(self, name: str, workload: Workload) -> tuple[tuple[Any, ...], ProgramState]:
        """Run `setup`, and return the arguments and the state of the arrays that it made."""
        if not workload.setup:
            return workload.args, ProgramState({})
        earlier = [part for _, part in named_parts("", (workload.fn, workload.args))]
        args = workload.prepare()
        known = {*map(id, earlier), *(id(held.array) for held in self.state.held)}
        made = ProgramState({name: (workload.fn, args)}, ignoring=known)
        for held in made.held:
            if self._can_refill(held):
                self._from_setup.setdefault(held.name, held.given)
        return args, made

    def _fill(
        self, held: Held, change: Refill, inputs: set[str], is_new: bool, workload: Workload
    ) -> Any:
        """Give an array its values for this call, and return them."""
        values = held.given
        if values is None:
            return None
        if is_new:  # `setup` may draw from a generator of its own
            first = self._from_setup.get(held.name, values)
            values = first if (first.shape, first.dtype) == (values.shape, values.dtype) else values
        elif workload.setup and not identical(held.read(), values):
            values = array_values.snapshot(held.read())
        if held.is_weight and held.is_writable:
            values = changed(values, held.dtype, Refill(nudge=change.nudge, seed=change.seed))
        elif held.name in inputs and self._can_refill(held) and change.only in (None, held.name):
            values = changed(values, held.dtype, change)
        if values is not held.given:
            held.write(values)
        return values

    def _with_new_arrays(
        self, version: Version, args: tuple[Any, ...], values: dict[Held, Any]
    ) -> tuple[Callable[..., object], tuple[Any, ...]]:
        """The call, with new arrays for those that cannot be written to, such as JAX's."""
        new = {}
        for held, own in values.items():
            plain = not (isinstance(held.array, list) or gradients.collects_gradient(held.array))
            is_copied = version.gets_copies and held.is_argument and not held.is_weight and plain
            if own is not None and (is_copied or (own is not held.given and not held.is_writable)):
                new[held] = array_values.filled_like(held.array, own)
        for held, made in new.items():
            values[replace(held, array=made)] = values.pop(held)
        by_id, fn = {id(held.array): made for held, made in new.items()}, version.workload.fn
        if version.gets_copies:
            self._copies += by_id.values()
        if not all(held.is_argument for held in new):
            return with_arrays_replaced((fn, args), lambda a: by_id.get(id(a), a))  # type: ignore[no-any-return]
        return fn, with_data_replaced(args, lambda a: by_id.get(id(a), a)) if new else args


def _clear_gradient(array: Any) -> None:
    # A CUDA graph writes its gradients to where they were when it was captured.
    if gradients.collects_gradient(array) and array.grad is not None:
        if array_values.is_writable(array.grad):
            array_values.overwrite(array.grad, 0)
        else:
            array.grad = None


def _may_be_lazy(array: Any) -> bool:
    """Whether an array is of a class that could put off its work until it is read."""
    return type(array).__module__.partition(".")[0] not in FRAMEWORKS


def _note_effects(seen: Observed, values: dict[Held, Any], inputs: set[str]) -> None:
    addresses = set(map(arrays.address, seen.arrays))
    for held, before in values.items():
        if gradients.collects_gradient(held.array) and held.array.grad is not None:
            gradient = output_of(held.array.grad)
            if not gradient.numeric or gradient.values.any():
                seen.learned[GRADIENT + held.name] = gradient
        if before is None or not held.is_writable:
            continue
        after = held.read()
        if held.name in inputs or held.is_weight:
            seen.before[held.name] = Output(before, held.dtype)
            if arrays.address(held.array) in addresses:
                seen.returned_inputs.add(held.name)
        if identical(after, before):
            continue
        if gradients.collects_gradient(held.array):
            after, before = array_values.side_by_side(after, before)
            seen.learned[UPDATE + held.name] = Output(after - before, held.dtype)
        elif held.name in inputs or held.is_weight:
            seen.written[held.name] = output_of(after)._replace(dtype=held.dtype)
            seen.buffers |= {held.name} if held.is_weight else set()
