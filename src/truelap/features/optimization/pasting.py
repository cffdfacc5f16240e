"""The lines that apply a set of remedies in the user's own code."""

import json
import re
import textwrap
from collections.abc import Sequence

from truelap.features.optimization.remedy import Remedy, Spelling, Survey

STAND_IN = "fn"  # the name for a callable that the user has in no variable
_WIDTH = 72  # characters, so that a report never has to break a line


def code_for(remedies: Sequence[Remedy], survey: Survey, callable_name: str | None) -> str:
    """Plain PyTorch where that can say it. `callable_name` is None for a script."""
    code = _lines(remedies, survey, callable_name)
    uses_stand_in = callable_name == STAND_IN and re.search(rf"^{STAND_IN}\b", code, re.M)
    return (
        f"# {STAND_IN} is the callable that you gave to optimize.\n{code}"
        if uses_stand_in
        else code
    )


def _lines(remedies: Sequence[Remedy], survey: Survey, callable_name: str | None) -> str:
    models, optimizers = (
        tuple(filter(None, n)) for n in (survey.model_names, survey.optimizer_names)
    )
    models = models if len(models) == len(survey.model_names) else ()
    calls = tuple(f"{model}.forward" for model in models)
    if callable_name and not survey.wraps_models and models != (callable_name,):
        calls = (callable_name,)
    spelling, lines, rest = Spelling(calls, models, optimizers, survey), list[str](), list[str]()
    for remedy in remedies:
        own = remedy.lines(spelling) if calls or not remedy.wrap else []
        lines += own
        rest += [] if own else [remedy.name]
    if not rest:
        return "\n".join(["import torch", *lines]) + "\n" if lines else ""
    if callable_name:
        # With all of them, as its first call would compile the models before they are converted.
        names = json.dumps([remedy.name for remedy in remedies])
        last = _broken(f"{callable_name} = truelap.apply({names}, {callable_name})")
        return "\n".join(["import truelap", *last]) + "\n"
    first = [
        "# At the top of the script:",
        "import torch, truelap",
        *_broken(f"truelap.apply({json.dumps(rest)})"),
    ]
    later = ["# Once the model and the optimizer are made:", *lines] if lines else []
    return "\n".join([*first, *later]) + "\n"


def _broken(line: str) -> list[str]:
    return textwrap.wrap(line, _WIDTH, subsequent_indent="    ", break_on_hyphens=False)
