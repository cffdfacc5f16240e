"""Why torch.compile compiles a function again."""

import re
import sys
from collections import Counter
from typing import Any

_LONGEST_GUARD = 200  # characters that are kept of a guard's description
_MOST_KINDS = 64  # of guard that are counted, to bound memory


def _failures() -> dict[Any, list[Any]]:
    """Dynamo's list, for each function, of the guards that have failed."""
    return dict(getattr(sys.modules.get("torch._dynamo.utils"), "guard_failures", {}))


class FailedGuards:
    """The guards that have failed since this object was made."""

    def __init__(self) -> None:
        self._known = {code: len(reasons) for code, reasons in _failures().items()}
        self._counts = Counter[str]()  # by the guard's text without its numbers
        self._by_function = Counter[Any]()
        self._latest: dict[str, str] = {}

    def note_new(self) -> int:
        """Call this after compiling. Returns by how much the count of recompilations has risen.

        That is the count of the function with most: one new shape recompiles all parts of a model.
        """
        failures = _failures()
        new = {code: own[self._known.get(code, 0) :] for code, own in failures.items()}
        before = max(self._by_function.values(), default=0)
        self._by_function.update(code for code in new if new[code])
        self._known = {code: len(reasons) for code, reasons in failures.items()}
        # Each compiled version gives a reason. The first is that of the version used last.
        guards = [_readable(str(reasons[0])) for reasons in new.values() if reasons]
        for guard in guards:
            kind = re.sub(r"\d+", "", guard)
            if kind in self._counts or len(self._counts) < _MOST_KINDS:
                self._counts[kind] += 1
                self._latest[kind] = guard
        return max(self._by_function.values(), default=0) - before

    @property
    def usual(self) -> str | None:
        """The latest failure of the guard that has failed most often."""
        return next((self._latest[kind] for kind, _ in self._counts.most_common(1)), None)


def _readable(reason: str) -> str:
    """Without the compilation's number, and without the comment, which holds a path."""
    text = re.sub(r"^\d+/\d+: ", "", reason.strip().partition("\n")[0]).partition(" # ")[0]
    return text.strip()[:_LONGEST_GUARD]
