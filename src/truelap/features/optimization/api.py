"""`optimize` and `apply`: find the remedies that make a program faster, and use them."""

import os
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, overload

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints
from truelap.core import checks
from truelap.core.log import telling_of_long_work
from truelap.core.units import plural
from truelap.features.optimization import analysis, applied_run, pasting, plans
from truelap.features.optimization import remedies as catalogue
from truelap.features.optimization.faster_call import FasterCall
from truelap.features.optimization.investigation import Investigation
from truelap.features.optimization.result import Optimization
from truelap.features.optimization.trials.orders import TrialFailed
from truelap.features.optimization.trials.standby import Standby, StartTrial
from truelap.features.optimization.variable_names import reachable, spelled
from truelap.introspect import portable
from truelap.introspect.objects import named_parts
from truelap.introspect.patching import Function
from truelap.measure.workload import random_state_kept
from truelap.system import foreground


def optimize(
    fn: Callable[..., Any],
    /,
    *args: Any,
    budget: float = 300,
    exact: bool = False,
    name: str | None = None,
) -> Optimization:
    """Try remedies on `fn(*args)`, and return the fastest version that computes the same.

    `fn` is a PyTorch module, an inference function or a whole training step. Trials run in other
    processes, so it is never called in this one.

    Args:
        budget: About the most seconds to spend.
        exact: Leave out all remedies that lower the precision.
        name: For reports; by default the callable's own.
    """
    checks.require_plain_callable(fn, "fn")
    checks.require_name(name)
    require_options(budget, exact)
    if not pytorch.loaded():
        raise ValueError("optimize has remedies for PyTorch code only, and PyTorch is not imported")
    _require_no_running_loader(fn, args)
    from truelap.features.optimization.trials import launching  # Windows cannot import it

    caller, name = sys._getframe(1), checks.name_of(fn) if name is None else name
    variables = {
        **caller.f_locals,
        **caller.f_globals,
        **caller.f_locals,
    }  # locals first, and they win
    with (
        foreground.unwinding_before_termination(),
        launching.private_folder() as folder,
        random_state_kept(),
        telling_of_long_work(name),
    ):
        try:
            is_packed = portable.packed_unless_forkable(
                (fn, args), (fn, args), folder / "call", None
            )
        except TypeError as error:
            raise TypeError(
                f"{name} or its arguments cannot be copied to the process that runs the trials "
                f"({error}). Leave that object out of it, or use `truelap optimize` on the script."
            ) from None
        load = partial(portable.unpack, folder / "call") if is_packed else lambda: (fn, args)
        try:
            start = partial(launching.CallProcess, load, not is_packed)
            search, interrupted = _searched(start, budget, exact)
        except TrialFailed as failure:
            problem = f"{name} fails as it is written: {failure.reason}"
            raise RuntimeError("\n".join(filter(None, (problem, failure.evidence)))) from None
    own_name = _use_callers_names(search, fn, args, variables)
    result = analysis.summarise(search, name, own_name, interrupted)
    vars(result)["fn"] = apply(result, fn)
    return result


def optimize_script(words: Sequence[str], name: str, budget: float, exact: bool) -> Optimization:
    """Raises TrialFailed if the script fails as it is written, or has too few steps."""
    from truelap.features.optimization.trials import launching

    search, interrupted = _searched(partial(launching.ScriptProcess, words), budget, exact)
    if search.original and search.original.step is None:
        if not search.original.count:
            raise TrialFailed("it ended without a step: no loop called a PyTorch module")
        steps, needed = plural(search.original.count, "step"), search.original.steps_needed
        raise TrialFailed(f"it ended after {steps}, and a trial needs at least {needed}")
    return analysis.summarise(search, name, None, interrupted)


def require_options(budget: float, exact: bool) -> None:
    if sys.platform == "win32":  # nothing there would keep the trials from the user's files
        raise ValueError("optimize does not run on Windows; use Linux, as under WSL")
    checks.require_amount("budget", budget, "seconds", positive=True)
    if not isinstance(exact, bool):
        raise TypeError(f"exact must be True or False, not {exact!r}")


def _require_no_running_loader(fn: object, args: tuple[Any, ...]) -> None:
    for place, part in (*named_parts("", fn), *named_parts("args", args)):
        if hookpoints.loads_in_workers(part):
            raise TypeError(
                f"{place.lstrip('.')} is a running DataLoader's iterator, whose batches the trials "
                "would use up; pass one batch as an argument"
            )


def _searched(start: StartTrial, budget: float, exact: bool) -> tuple[Investigation, bool]:
    """The search, and whether Ctrl-C has cut it short."""
    with Standby(start) as launch:
        search = Investigation(launch, budget, exact)
        try:
            search.run()
        except KeyboardInterrupt:
            search.settle_for_best_so_far()
            return search, True
    return search, False


def _use_callers_names(
    search: Investigation, fn: object, args: tuple[Any, ...], variables: Mapping[str, Any]
) -> str:
    """Name the models and optimizers as the caller does, and return its name for `fn`."""
    known, survey = reachable(fn, args), search.survey
    own = spelled(fn, variables) or pasting.STAND_IN

    def in_callers_words(places: Iterable[str | None]) -> tuple[str | None, ...]:
        found = (known.get(place or "") for place in places)
        return tuple(
            own if it is fn else None if it is None else spelled(it, variables) for it in found
        )

    survey.model_names = in_callers_words(survey.model_names)
    survey.optimizer_names = in_callers_words(survey.optimizer_names)
    return own


@overload
def apply(remedies: Optimization | Iterable[str], fn: Function) -> Function: ...
@overload
def apply(remedies: Optimization | Iterable[str], fn: None = None) -> None: ...
def apply(remedies: Optimization | Iterable[str], fn: Function | None = None) -> Function | None:
    """Use remedies without a search, and so without any check.

    Args:
        remedies: Their names, or a result of `optimize`, such as one that `load` has read.
        fn: The callable to return a faster form of. Without one, the remedies hold for the rest of
            this process, as under `truelap run --apply`.
    """
    if isinstance(remedies, (str, bytes, os.PathLike)) or not isinstance(
        remedies, (Iterable, Optimization)
    ):
        raise TypeError(
            f"remedies must be a list of names, or a result such as truelap.load('plan.json')[0], "
            f"not {remedies!r}"
        )
    plan = remedies if isinstance(remedies, Optimization) else None
    names = list(remedies.remedies if isinstance(remedies, Optimization) else remedies)
    chosen = catalogue.named(names)
    if chosen:
        import torch  # noqa: F401
    if fn is None:
        plans.require_for_a_process(names)
        if chosen:
            applied_run.for_the_rest_of_the_process(names, plan.models if plan else None)
        return None
    checks.require_plain_callable(fn, "fn")
    if any(remedy.wraps_step for remedy in chosen):  # only a fused step can be captured
        chosen = catalogue.named([*names, "fused-optimizer"])
    return FasterCall(fn, chosen) if chosen else fn
