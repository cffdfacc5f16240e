"""`watch`: split the steps of a loop in this process."""

from dataclasses import replace

from truelap.core.checks import require_name
from truelap.features.training.analysis import summarise
from truelap.features.training.result import Run
from truelap.watching import session
from truelap.watching.journal import Journal


class watch:
    """Times the training loop in `with watch() as w:`. `w.result` splits its step into phases."""

    def __init__(self, name: str | None = None) -> None:
        require_name(name)
        self._name = name or "watch"
        self._journal = Journal()
        self._result: Run | None = None
        self._ended: str | None = None
        self._crashed = False
        self._open: session.Session | None = None

    def __enter__(self) -> "watch":
        if self._open or (session.current and not session.current.replaceable):
            raise RuntimeError("a watch is running already; use truelap.lap for regions within it")
        self._journal, self._result = Journal(), None
        self._open = session.Session(self._journal.add)
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, _: object) -> None:
        running, self._open = self._open, None
        if running:
            running.stop()
        self._ended = "" if error is None else f"by {type(error).__name__}"
        self._crashed = isinstance(error, Exception)

    @property
    def result(self) -> Run:
        """The result, once the `with` block has ended, even by an exception."""
        if self._open or self._ended is None:
            raise RuntimeError("the result is ready when the `with` block has ended")
        if self._result is None:
            run = summarise(self._journal, self._name, self._ended or None)
            self._result = replace(run, crashed=self._crashed)
        return self._result
