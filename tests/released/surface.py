"""What users' programs can rely on, read from the code: signatures, attributes and flags.

`python -m tests.released.surface` records it in tests/data. Do that only to add a release's new
names: a line that it removes or changes is a broken promise.
"""

import argparse
import dataclasses
import inspect
import json

import truelap
from tests.helpers import DATA
from truelap.cli.parser import build_parser

RECORDED = DATA / "released-surface.json"
SAVED_FILES = sorted(DATA.glob("v*.json"))
_OPERATORS = {"__iter__", "__getitem__", "__len__", "__enter__", "__call__", "_repr_html_"}


def signature(function):
    """Each parameter as `kind name=default`, in order."""
    parameters = inspect.signature(function).parameters.values()
    return [
        f"{p.kind.name} {p.name}" + ("" if p.default is p.empty else f"={p.default!r}")
        for p in parameters
    ]


def _members(value):
    return {name for name in dir(value) if name in _OPERATORS or not name.startswith("_")}


def _collect_attributes(value, path, found):
    """By the way from a result to them, since the classes' names are not public."""
    if dataclasses.is_dataclass(value):
        found.setdefault(path, set()).update(_members(value))
        for field in dataclasses.fields(value):
            _collect_attributes(getattr(value, field.name), f"{path}.{field.name}", found)
    elif isinstance(value, (tuple, dict)):
        for item in value.values() if isinstance(value, dict) else value:
            _collect_attributes(item, f"{path}[]", found)


def attributes():
    found = {}
    for result in (result for file in SAVED_FILES for result in truelap.load(file)):
        _collect_attributes(result, result.kind, found)
    found |= {name: _members(getattr(truelap, name)) for name in ("watch", "lap", "prefetch")}
    return {path: " ".join(sorted(names)) for path, names in found.items()}


def flags():
    def described(action):
        choices = f" of {', '.join(action.choices)}" if action.choices else ""
        takes = f"takes {action.nargs}{choices}, default {action.default!r}"
        return takes + (", required" if action.required and action.option_strings else "")

    (commands,) = (a for a in build_parser()._actions if isinstance(a, argparse._SubParsersAction))
    return {
        f"{name} {flag}": described(action)
        for name, command in commands.choices.items()
        for action in command._actions
        for flag in action.option_strings or [action.dest]
    }


if __name__ == "__main__":
    signatures = {name: signature(getattr(truelap, name)) for name in truelap.__all__}
    surface = {"signatures": signatures, "attributes": attributes(), "flags": flags()}
    RECORDED.write_text(json.dumps(surface, indent=1, sort_keys=True) + "\n")
