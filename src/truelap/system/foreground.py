"""Running the user's program as a shell would: on the same terminal, and with the same signals."""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, NoReturn

_NAMES = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_SET_PARENT_DEATH_SIGNAL = 1
_POLL = 0.25
_DELIVERY = 0.1  # seconds in which a signal to the group has reached all of it


@contextmanager
def running(
    command: Sequence[str], variables: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    started: list[subprocess.Popen[bytes]] = []
    with _signals_passed_on(lambda number: started[0].send_signal(number) if started else None):
        started.append(
            subprocess.Popen(
                command,
                env={**os.environ, **variables},
                close_fds=False,
                preexec_fn=on_parents_death(getattr(signal, "SIGKILL", 0)),
            )
        )
        yield started[0]


def wait(child: "subprocess.Popen[bytes]", look: Callable[[int], object]) -> int:
    """The exit status, negative for a signal. Meanwhile `look` is called with the pid."""
    waiter = threading.Thread(target=child.wait, daemon=True)
    waiter.start()
    while waiter.is_alive():
        look(child.pid)
        waiter.join(_POLL)
    return child.returncode


def on_parents_death(number: int) -> Callable[[], object] | None:
    """For `preexec_fn`: have Linux send the child this signal if its parent is killed."""
    if sys.platform != "linux":
        return None
    control = ctypes.CDLL(None).prctl
    return lambda: control(_SET_PARENT_DEATH_SIGNAL, int(number))


@contextmanager
def _signals_passed_on(send: Callable[[int], object]) -> Iterator[None]:
    """Ctrl-C goes to the whole process group, and `kill` to truelap alone.

    The child must get each signal once, so an idle third member of the group shows which it was.
    """
    witnesses = [_witness()] if os.name == "posix" else []

    def pass_on(number: int, _: object) -> None:
        if witnesses:
            try:
                witnesses[-1].wait(_DELIVERY)
            except subprocess.TimeoutExpired:
                send(number)
            else:
                witnesses.append(_witness())

    try:
        with _handled(_NAMES, pass_on):
            yield
    finally:
        for witness in witnesses:
            witness.communicate()


def _witness() -> "subprocess.Popen[bytes]":
    nowhere = subprocess.DEVNULL
    command = ["/bin/sh", "-c", "ulimit -c 0; read _"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)


def termination_as_interrupt() -> AbstractContextManager[None]:
    return _handled(("SIGTERM", "SIGHUP"), signal.default_int_handler)


def interrupts_ignored() -> AbstractContextManager[None]:
    return _handled(("SIGINT", "SIGTERM", "SIGHUP"), signal.SIG_IGN)


@contextmanager
def _handled(names: Sequence[str], handler: Any) -> Iterator[None]:
    """A signal that is being ignored, as under nohup, stays so."""
    with ExitStack() as cleanup:
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            usual = signal.getsignal(number) not in (signal.SIG_IGN, None)
            if usual and threading.current_thread() is threading.main_thread():
                cleanup.callback(signal.signal, number, signal.signal(number, handler))
        yield


def die_of(number: int) -> NoReturn:
    """End as the child did, so that a shell or a scheduler sees the same."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    sys.exit(128 + number)
