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

_FORWARDED = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")
_SET_PARENT_DEATH_SIGNAL = 1  # linux/prctl.h: PR_SET_PDEATHSIG
_POLL = 0.25  # seconds between looks at the running program; rare enough not to slow it
_DELIVERY_TIME = 0.1  # seconds within which a signal to a process group reaches every member


class _Terminated(BaseException):
    """SIGTERM has arrived."""


@contextmanager
def running(
    command: Sequence[str], variables: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    started: list[subprocess.Popen[bytes]] = []
    with _signals_passed_on(lambda number: started[0].send_signal(number) if started else None):
        env = {**os.environ, **variables}
        die_with_us = on_parents_death(getattr(signal, "SIGKILL", 0))
        started.append(subprocess.Popen(command, env=env, close_fds=False, preexec_fn=die_with_us))
        yield started[0]


def wait(child: "subprocess.Popen[bytes]", look: Callable[[int], object]) -> int:
    """Wait for the exit status, negative for a signal. Meanwhile keep calling `look(pid)`."""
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
    """Forward signals so that the child gets each exactly once.

    Ctrl-C goes to the whole process group, and `kill` to truelap alone. An idle shell in the group
    tells them apart: if the signal ends that shell, the child has had the signal too.
    """
    shells = [_idle_shell()] if os.name == "posix" else []

    def pass_on(number: int, _: object) -> None:
        if shells:
            try:
                shells[-1].wait(_DELIVERY_TIME)
            except subprocess.TimeoutExpired:
                send(number)
            else:
                shells.append(_idle_shell())

    try:
        with _handled(_FORWARDED, pass_on):
            yield
    finally:
        for shell in shells:
            shell.communicate()


def _idle_shell() -> "subprocess.Popen[bytes]":
    nowhere = subprocess.DEVNULL
    command = ["/bin/sh", "-c", "ulimit -c 0; read _"]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=nowhere, stderr=nowhere)


def termination_as_interrupt() -> AbstractContextManager[None]:
    return _handled(("SIGTERM", "SIGHUP"), signal.default_int_handler)


@contextmanager
def unwinding_before_termination() -> Iterator[None]:
    """Let the block clean up before SIGTERM ends the process. A program's own handler stays."""

    def terminate(number: int, _: object) -> None:
        raise _Terminated

    is_default = signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    try:
        with _handled(["SIGTERM"] if is_default else [], terminate):
            yield
    except _Terminated:
        die_of(signal.SIGTERM)


def interrupts_ignored() -> AbstractContextManager[None]:
    return _handled(("SIGINT", "SIGTERM", "SIGHUP"), signal.SIG_IGN)


@contextmanager
def _handled(names: Sequence[str], handler: Any) -> Iterator[None]:
    """Handle the named signals in the block, except any that are being ignored, as under nohup."""
    with ExitStack() as cleanup:
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            replaceable = signal.getsignal(number) not in (signal.SIG_IGN, None)
            if replaceable and threading.current_thread() is threading.main_thread():
                cleanup.callback(signal.signal, number, signal.signal(number, handler))
        yield


def die_of(number: int) -> NoReturn:
    """End this process by a signal that it or its child got, for a shell or a scheduler to see."""
    with suppress(ImportError, OSError, ValueError):
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    with suppress(OSError, ValueError):  # SIGKILL has no handler to reset
        signal.signal(number, signal.SIG_DFL)
    os.kill(os.getpid(), number)
    sys.exit(128 + number)
