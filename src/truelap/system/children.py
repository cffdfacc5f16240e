"""Calling functions in a child process, which may hang or crash without harming the caller."""

import gc
import os
import pickle
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import IO, Any, Generic, TypeVar

from truelap.core.errors import first_line, users_traceback
from truelap.core.log import log
from truelap.core.units import duration
from truelap.system.process_tree import MARK, describe_exit, kill_all

_State = TypeVar("_State")
_Answer = TypeVar("_Answer")
_ForkContext = Callable[[], AbstractContextManager[object]]
_PidAndPoll = tuple[int, Callable[[], int | None]]  # the function is like `Popen.poll`

_POLL = 0.01  # seconds between looks at a mailbox; rare enough not to disturb what is being timed
_ALIVE_INTERVAL = 0.2  # seconds between signs of life, so that they cost next to nothing
_TO_DIE = 2.0  # seconds; a process that takes longer is stuck in a driver
_BOOTSTRAP = """\
import time; started = time.monotonic()
import sys; sys.path[:] = {path!a}
from truelap.system import children; children.started_at = started; children.serve({folder!a})"""

started_at = 0.0  # in a child, the `time.monotonic` at which Python had started
_replies: "Mailbox | None" = None
_folder = ""
_last_alive = 0.0


class ChildError(Exception):
    """A child failed. `problem` is one line; `evidence` is its traceback or output, if any."""

    def __init__(self, problem: str, evidence: str | None = None) -> None:
        super().__init__(f"{problem}\n{evidence}" if evidence else problem)
        self.problem, self.evidence = problem, evidence


class ChildRaised(ChildError, RuntimeError):
    """The child's function raised. `evidence` is the traceback, if the user's code is in it."""

    refusal: str | None = None  # the message of a TypeError or ValueError, which mean bad input


class ChildLost(ChildError, RuntimeError):
    """The child ended without an answer."""


class ChildTimeout(ChildError, TimeoutError):
    """The child gave neither an answer nor a sign of life in time."""


class Mailbox:
    """Messages from one process to another. As files they work on any system, and outlive a crash.

    The folder must be private, since the messages are pickles.
    """

    def __init__(self, folder: str | Path, name: str) -> None:
        self._stem, self._count = os.path.join(folder, name), 0

    def put(self, message: object) -> None:
        Path(f"{self._stem}.new").write_bytes(pickle.dumps(message))
        os.replace(f"{self._stem}.new", f"{self._stem}.{self._count}")
        self._count += 1

    def take(self) -> Iterator[Any]:
        """The messages that have arrived since the last call."""
        while (path := Path(f"{self._stem}.{self._count}")).exists():
            self._count += 1
            yield pickle.loads(path.read_bytes())


class Child(ExitStack, Generic[_State]):
    """A process that keeps what `make()` returns, and calls functions on it.

    Closing it, or the death of this process, kills it with all that it has started.
    """

    def __init__(
        self,
        make: Callable[[], _State],
        variables: Mapping[str, str] | None = None,
        output: IO[bytes] | None = None,
        fork_within: _ForkContext | None = None,
        pause: float = 0.0,
    ) -> None:
        """Start a new Python with this one's `sys.path`, or fork if `fork_within` is given.

        A fork runs inside that context manager, and does not pickle `make`. The child may take
        `pause` seconds to give its first sign of life.
        """
        super().__init__()
        folder = self.enter_context(TemporaryDirectory("", "truelap-", ignore_cleanup_errors=True))
        self._requests, self._replies = Mailbox(folder, "request"), Mailbox(folder, "reply")
        self._pause, mark = pause, os.urandom(16).hex()
        self.paused = 0.0  # seconds that the child has spent in the pauses that it was allowed
        self._variables = {**(variables or {}), MARK: mark}
        if fork_within:
            self.pid, self._status = self._fork(folder, make, fork_within)
        else:
            self._requests.put(make)
            self.pid, self._status = self._spawn(folder, output)
        self.callback(self._reap)
        self.callback(kill_all, self.pid, mark)
        log(f"started child process {self.pid}")

    def _reap(self) -> None:
        """A killed child cannot be reaped until its last thread has ended."""
        deadline = time.monotonic() + _TO_DIE
        while self._status() is None and time.monotonic() < deadline:
            time.sleep(_POLL)

    def _spawn(self, folder: str, output: IO[bytes] | None) -> _PidAndPoll:
        code = _BOOTSTRAP.format(path=list(map(str, sys.path)), folder=folder)
        process = subprocess.Popen(
            [sys.executable, "-u", "-c", code],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, **self._variables},
            start_new_session=True,
        )
        self.enter_context(process.stdin or nullcontext())
        return process.pid, process.poll

    def _fork(self, folder: str, make: Callable[[], _State], context: _ForkContext) -> _PidAndPoll:
        import multiprocessing

        def serve_in_context() -> None:
            with context():
                serve(folder, make, lifeline)

        def in_child() -> None:
            gc.freeze()  # collecting the parent's dead DataLoader iterators would stop its workers
            os.setsid()
            os.close(parents_end)
            os.environ.update(self._variables)
            # Use a new thread: the forking thread's OpenMP pool has lost its threads in the fork.
            (thread := threading.Thread(target=serve_in_context)).start()
            thread.join()

        lifeline, parents_end = os.pipe()
        self.callback(os.close, parents_end)
        (process := multiprocessing.get_context("fork").Process(target=in_child)).start()
        os.close(lifeline)
        return process.pid or 0, lambda: process.exitcode

    def send(self, function: Callable[..., object], *args: object) -> None:
        """Have the child call `function(state, *args)`."""
        self._requests.put((function, args))

    def answer(self, timeout: float) -> Any:
        """Wait for what the call returns. `timeout` counts from the child's last sign of life."""
        heard = time.monotonic()
        while True:
            status = self._status()
            for kind, content in self._replies.take():
                self.paused += time.monotonic() - heard if self._pause else 0.0
                heard, self._pause = time.monotonic(), content if kind == "alive" else 0.0
                if kind == "answer":
                    return content
                if kind == "raised":
                    raise content
            if status is not None:
                how = describe_exit(status) or "with exit code 0"
                raise ChildLost(f"{'crashed, ended' if status < 0 else 'exited'} {how}")
            if time.monotonic() - heard > max(timeout, self._pause):
                raise ChildTimeout(f"had not finished after {duration(timeout)}")
            time.sleep(_POLL)

    def let_exit(self, timeout: float) -> None:
        """Give the child time to end by itself, so that its `atexit` functions run."""
        self._requests.put((None, ()))
        with suppress(ChildError):
            self.answer(timeout)


def call_in_child(
    function: Callable[[], _Answer], timeout: float, to_exit: float = 0.0, **options: Any
) -> _Answer:
    """What `function()` returns in a new process, which then has `to_exit` seconds to end."""
    with Child(function, **options) as child:
        child.send(_itself)
        answer: _Answer = child.answer(timeout)
        child.let_exit(to_exit)
    return answer


def _itself(state: object) -> object:
    return state


def mailbox_folder() -> str:
    """In a child, the folder that it must be able to write to."""
    return _folder


def alive(pause: float = 0.0) -> None:
    """In a child, give a sign of life. With `pause`, the next may take that many seconds."""
    global _last_alive
    if _replies and (pause or time.monotonic() - _last_alive > _ALIVE_INTERVAL):
        _replies.put(("alive", pause))
        _last_alive = 0.0 if pause else time.monotonic()


def serve(folder: str, make: Callable[[], object] | None = None, lifeline: int = 0) -> None:
    """Answer requests, in the child. `lifeline` is a pipe whose other end the parent holds open."""
    global _replies, _folder, _last_alive
    _folder = folder
    _die_with_parent(lifeline)
    requests, _replies, pid = Mailbox(folder, "request"), Mailbox(folder, "reply"), os.getpid()
    try:
        state = (make or next(requests.take()))()
        while True:
            for function, args in requests.take():
                if function is None:
                    return
                _last_alive = 0.0
                alive()
                _replies.put(("answer", function(state, *args)))
            time.sleep(_POLL)
    except BaseException as error:
        if os.getpid() != pid:  # the user's code has forked, and that process is now exiting
            raise
        log("the function in the child process failed", error)
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        raised = ChildRaised(first_line(error), users_traceback(error))
        raised.refusal = str(error) if isinstance(error, (TypeError, ValueError)) else None
        _replies.put(("raised", raised))


def _die_with_parent(pipe: int) -> None:
    """Have the kernel end this whole process group when the pipe closes."""
    if sys.platform != "win32":
        import fcntl

        lifeline = os.dup(pipe)
        fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpgrp())
        fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
