"""Acting when a module has been imported. This loads at Python's start, so it imports little."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class _ImportWaiter:
    def __init__(self, name: str, action: Callable[[], object]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, *rest: Any) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        found = (finder.find_spec(name, *rest) for finder in later if hasattr(finder, "find_spec"))
        spec = next(filter(None, found), None)
        loader: Any = spec and spec.loader
        if hasattr(loader, "exec_module") and not isinstance(loader, type):
            execute = loader.exec_module

            def execute_and_act(module: ModuleType) -> None:
                execute(module)
                if module.__name__ == name and self in sys.meta_path:
                    self.cancel()
                    self._action()

            loader.exec_module = execute_and_act
        return spec

    def cancel(self) -> None:
        if self in sys.meta_path:
            sys.meta_path.remove(self)


def when_imported(name: str, action: Callable[[], object]) -> Callable[[], None]:
    """Call `action` once a module is imported, or now if it is. Returns a function that cancels."""
    waiter = _ImportWaiter(name, action)
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, waiter)
    return waiter.cancel
