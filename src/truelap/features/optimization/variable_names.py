"""How the user's own code refers to a model or an optimizer, for the lines to paste."""

from collections.abc import Iterator, Mapping
from types import FrameType
from typing import Any

from truelap.backends import pytorch
from truelap.introspect import objects
from truelap.introspect.control_flow import frames_from
from truelap.introspect.source_lines import USER, owner_of


def users_variables(innermost: FrameType) -> dict[str, Any]:
    """Those of the user's running code, the outermost first."""
    found: dict[str, Any] = {}
    for frame in reversed(list(frames_from(innermost))):
        if owner_of(frame.f_code.co_filename) == USER:
            found = found | {k: v for k, v in frame.f_locals.items() if k not in found}
    return found


def spelled(wanted: object, variables: Mapping[str, Any]) -> str | None:
    """An expression for `wanted` in terms of these variables, if there is a simple one."""
    level = [(name, v) for name, v in variables.items() if name.isidentifier() and name[0] != "_"]
    for _ in range(3):  # as far as `trainer.model.encoder`
        if name := next((name for name, value in level if value is wanted), None):
            return name
        level = [pair for name, value in level for pair in _attributes(name, value)]
    return None


def _attributes(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    if pytorch.is_module(value):
        held = value.named_children()
    elif objects.can_hold_arrays(value) and not pytorch.is_tensor(value):
        held = getattr(value, "__dict__", {}).items()
    else:
        return
    yield from ((f"{name}.{key}", part) for key, part in held if str(key).isidentifier())


def reachable(fn: object, args: tuple[Any, ...]) -> dict[str, Any]:
    """The modules and optimizers that a call can reach, by places that a copy of it shares."""
    found: dict[str, Any] = {}
    for place, part in (*objects.named_parts("fn", fn), *objects.named_parts("args", args)):
        if pytorch.is_module(part):
            found |= dict(part.named_modules(prefix=place))
        elif pytorch.is_optimizer(part):
            found[place] = part
    return found


def place_among(wanted: object, known: Mapping[str, Any]) -> str | None:
    return next((place for place, part in known.items() if part is wanted), None)
