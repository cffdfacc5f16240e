"""The libraries that the original imports, which later trials import before their turn comes.

Importing takes most of a short trial. It has to leave a process as the program's own imports would.
"""

import os
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module

from truelap.backends import pytorch
from truelap.core.log import tolerating
from truelap.introspect.imports import when_imported
from truelap.introspect.patching import Function, Patches
from truelap.introspect.source_lines import USER, owner_of

_FROM_THE_START = {"__main__", "__mp_main__", "sitecustomize"}  # in every process, and no library


@dataclass(frozen=True)
class Libraries:
    modules: tuple[str, ...]
    variables: dict[str, str]  # of the environment, which the program set before importing PyTorch
    own: frozenset[str]  # the program's modules, of which some may stand in for a library


class ImportLog:
    """Follows imports until the program changes its environment, which later ones may read."""

    def __init__(self) -> None:
        self._at_start, self._variables = dict(os.environ), dict[str, str]()
        self._names: list[str] | None = None
        when_imported("torch", self._begin)

    def _begin(self) -> None:
        self._variables = dict(os.environ.items() - self._at_start.items())
        self._patches = Patches()
        for name in ("os:putenv", "os:unsetenv"):
            self._patches.wrap(name, self._noticing)

    def _noticing(self, change: Function) -> Function:
        def hook(*args: object) -> None:
            if _is_by_the_program():
                self._names = list(sys.modules)
                self._patches.close()
            change(*args)

        return hook

    def libraries(self) -> Libraries:
        own = _users_among(list(sys.modules))
        modules = (name for name in self._names or list(sys.modules) if name not in own)
        return Libraries(tuple(modules), self._variables, own - _FROM_THE_START)


def _is_by_the_program() -> bool:
    """Whether a call comes neither from PyTorch, nor from a library that is being imported."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_globals.get("__name__", "").partition(".")[0] == "torch":
            return False
        if frame.f_code.co_name == "<module>":
            return owner_of(frame.f_code.co_filename) == USER
    return True


def _users_among(names: Iterable[str]) -> frozenset[str]:
    """`vars` is used, as a lazy module would import something for an attribute that it lacks."""
    held = {name: getattr(sys.modules.get(name), "__dict__", {}) for name in names}
    files = {name: attributes.get("__file__") for name, attributes in held.items()}
    return frozenset(n for n, f in files.items() if isinstance(f, str) and owner_of(f) == USER)


def preload(libraries: Libraries) -> None:
    """Raises RuntimeError if the program would not find this process as it expects."""
    before = {name: os.environ.get(name) for name in libraries.variables}
    os.environ.update(libraries.variables)
    generator = (torch := import_module("torch")).get_rng_state()
    packages = {name.partition(".")[0] for name in libraries.own} - sys.modules.keys()
    for name in libraries.modules:
        if name not in sys.modules and name.partition(".")[0] not in packages:
            with tolerating(f"importing {name} early"):
                import_module(name)
    for name, value in before.items():  # the program may read them before it sets them
        os.environ.pop(name, None)
        os.environ.update({} if value is None else {name: value})
    if taken := (libraries.own & sys.modules.keys()) - _users_among(libraries.own):
        raise RuntimeError(f"the program has its own {min(taken)}")
    if pytorch.gpu_started() or not generator.equal(torch.get_rng_state()):
        raise RuntimeError("importing takes memory on the GPU, or draws from PyTorch's generator")
