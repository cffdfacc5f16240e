"""The process in which trials run, so that one can hang or crash, and the caller stays as it is."""

import gc
import multiprocessing
import os
import socket
import sys
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection
from typing import Any

from truelap.backends.pytorch import modes
from truelap.core.units import duration, first_line
from truelap.features.loaders import duplicates, portable
from truelap.features.loaders.trial import Rig
from truelap.introspect.statement import users_traceback
from truelap.system import process_tree
from truelap.watching import session
from truelap.watching.startup import boot

Subject = Callable[[], tuple[Any, Callable[[Any], object] | None]]
Start = Callable[[socket.socket, ExitStack], int]
"""Starts a process that serves the socket, and returns its pid. The stack will end it."""

_TO_START = 600.0  # imports, building the dataset, compiling the step
_BETWEEN_SIGNS, _LOOK, _IF_BUSY = 0.2, 0.5, 60.0


class Lost(Exception):
    """The process hung or died."""


class Raised(Exception):
    def __init__(self, message: str, traceback: str | None) -> None:
        super().__init__(message)
        self.traceback = traceback


class Remote:
    def __init__(self, start: Start, patience: float) -> None:
        self._start, self._patience = start, patience
        self._cleanup, self._pid = ExitStack(), 0
        self._link: Connection | None = None
        self.paused = 0.0
        """Seconds spent on starting and warming up."""

    def ask(self, question: str, *arguments: object) -> Any:
        patient = self._link is None
        link = self._link = self._link or self._connect()
        try:
            link.send((question, arguments))
            while True:
                began = time.monotonic()
                self._wait(link, _TO_START if patient else self._patience)
                self.paused += time.monotonic() - began if patient else 0.0
                kind, content = link.recv()
                if kind == "answer":
                    return content
                if kind == "raised":
                    raise Raised(*content)
                patient = content
        except (EOFError, OSError):
            self.close()
            raise Lost("its process crashed or was killed") from None
        except BaseException:
            self.close()
            raise

    def _connect(self) -> Connection:
        ours, theirs = socket.socketpair()
        with theirs:
            link = self._cleanup.enter_context(Connection(ours.detach()))
            self._pid = self._start(theirs, self._cleanup)
        return link

    def _wait(self, link: Connection, patience: float) -> None:
        """Processes that keep a core busy, as spawned workers do while they import, get longer."""
        waited = 0.0
        while not link.poll(patience - _LOOK):
            used, waited = process_tree.cpu_time(self._pid), waited + patience
            if link.poll(_LOOK):
                return
            if process_tree.cpu_time(self._pid) - used < _LOOK / 10 or waited >= _IF_BUSY:
                if process_tree.has_dead_child(self._pid):
                    raise Lost("a worker crashed or was killed")
                raise Lost(
                    f"stuck: no batch or step in {duration(waited)}; a larger budget waits longer"
                )

    def close(self) -> None:
        self._link = None
        self._cleanup.close()


def forked(subject: Subject) -> Start:
    def start(link: socket.socket, cleanup: ExitStack) -> int:
        lifeline, held = os.pipe()
        cleanup.callback(os.close, held)
        callers_modes = modes.of_this_thread()

        def serve_in_thread() -> None:
            with callers_modes():
                serve(subject, link.detach())

        def child() -> None:
            gc.freeze()  # or the caller's dead iterators would shut its workers down from here
            os.setsid()
            os.close(held)
            process_tree.die_with_parent(lifeline)
            # OpenMP's pool belongs to the forking thread, and its threads are gone.
            thread = threading.Thread(target=serve_in_thread)
            thread.start()
            thread.join()

        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        os.close(lifeline)
        assert process.pid
        cleanup.callback(process.join, 10)
        cleanup.callback(process_tree.kill_group, process.pid)
        return process.pid

    return start


def fresh(module: str, arguments: Sequence[str]) -> Start:
    """The module's `main(started, socket, *arguments)` has to call `serve`."""

    def start(link: socket.socket, cleanup: ExitStack) -> int:
        words, unwatched = [str(link.fileno()), *arguments], {boot.FOLDER: ""}
        child = process_tree.started(module, words, unwatched, keep=[link.fileno()])
        return cleanup.enter_context(child).pid

    return start


def main(started: float, link: str, file: str) -> None:
    serve(lambda: portable.unpack(file), int(link))


def serve(subject: Subject, socket_number: int) -> None:
    link, last = Connection(socket_number), 0.0
    os.set_inheritable(socket_number, False)
    os.register_at_fork(after_in_child=link.close)  # or a worker would hide this process's death
    if session.current:
        session.current.abandon()
    warnings.filterwarnings("ignore", "This DataLoader will create|'pin_memory' argument is set")

    def alive(will_pause: bool = False) -> None:
        nonlocal last
        if will_pause or time.monotonic() - last > _BETWEEN_SIGNS:
            link.send(("alive", will_pause))
            last = 0.0 if will_pause else time.monotonic()

    try:
        rig = Rig(*subject(), alive)
        while True:
            question, arguments = link.recv()
            last = 0.0
            alive()
            if question == "duplicates":
                answer = duplicates.evidence(rig.loader, alive, *arguments)
            else:
                answer = getattr(rig, question)(*arguments)
            link.send(("answer", answer))
    except BaseException as error:
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        with suppress(OSError):
            link.send(("raised", (first_line(error), users_traceback(error))))
