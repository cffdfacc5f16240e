"""Starting ranks on this machine through torchrun, and leaving none behind."""

import importlib.util
import math
import os
import signal
import subprocess
import sys
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from truelap.backends.cuda import driver
from truelap.system import cpu, foreground, process_tree
from truelap.watching.startup import boot

_MOST_RANKS = 1024  # processes on one machine; a larger count is surely a mistake


def require_room(sizes: Sequence[int], share: bool) -> int:
    """Raise ValueError unless this machine can run these sizes. Returns its number of GPUs."""
    if not all(1 <= size <= _MOST_RANKS for size in sizes):
        raise ValueError(f"--ranks takes counts from 1 to {_MOST_RANKS}")
    if importlib.util.find_spec("torch") is None:
        raise ValueError("ranks are started by torchrun, and PyTorch is not installed")
    if 0 < (gpus := driver.start()) < max(sizes) and not share:
        raise ValueError(
            f"{max(sizes)} ranks need as many GPUs, and this machine has {gpus}. Give --share to "
            "let them take turns, or set CUDA_VISIBLE_DEVICES= for a script that uses none"
        )
    return gpus


def threads_for(most_ranks: int) -> int:
    """A rank's threads at every size. torchrun gives a lone rank all cores, and others one."""
    given = os.environ.get("OMP_NUM_THREADS", "")
    usual = max(1, math.floor(cpu.cores() / most_ranks))
    return int(given) if given.isdecimal() and int(given) else usual


@contextmanager
def started(
    words: Sequence[str], ranks: int, gpus: int, threads: int, variables: Mapping[str, str]
) -> Iterator["subprocess.Popen[bytes]"]:
    """Run Python with the arguments `words` on each rank. Their output goes to standard error."""
    loopback = dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    own = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    shared_gpus = gpus if ranks > gpus else 0
    own |= {process_tree.MARK: (mark := uuid.uuid4().hex), boot.SHARED: str(shared_gpus)}
    options = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    program = ["--module", "--", *words[1:]] if words[0] == "-m" else ["--", *words]
    launcher = subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *options, *program],
        env={**(loopback if sys.platform == "linux" else {}), **os.environ, **variables, **own},
        stdin=subprocess.DEVNULL,
        stdout=2,
        start_new_session=True,
        preexec_fn=foreground.on_parents_death(signal.SIGTERM),
    )
    try:
        with foreground.termination_as_interrupt():
            yield launcher
    finally:
        with foreground.interrupts_ignored():
            # torchrun is killed first, since asking it to end makes it print a traceback.
            process_tree.end_tree(launcher.pid, grace=3.0, kill_first=True)
            process_tree.kill_all(launcher.pid, mark)
            launcher.poll()
