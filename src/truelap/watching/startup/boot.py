"""What each Python process under `truelap run` does at its start. It imports little."""

import os
import sys
import time
from importlib import import_module

from truelap.core.log import log
from truelap.introspect.imports import when_imported

FOLDER, STEPS = "TRUELAP_RUN_FOLDER", "TRUELAP_RUN_STEPS"
SHARED = "TRUELAP_SHARED_GPUS"  # the number of GPUs, if there are more ranks than GPUs
# The module whose `begin` starts the watching, if it is not that of `truelap run`.
WATCHER = "TRUELAP_RUN_WATCHER"
# A module whose `begin` runs in each process before its program, as to apply remedies.
PRELUDE = "TRUELAP_RUN_PRELUDE"
LIGHT = "TRUELAP_RUN_LIGHT"  # set to watch without CUPTI, and with few samples of the lines
SITE = os.path.join(os.path.dirname(__file__), "site")


def watch_on_import() -> None:
    """Begin to watch when the program imports PyTorch or `truelap.lap`."""
    folder, began = os.environ.get(FOLDER, ""), time.monotonic()
    waiting = [True]
    _share_gpus(int(os.environ.get(SHARED) or 0))

    def begin() -> None:
        if waiting and waiting.pop() and os.path.isdir(folder):
            try:
                watcher = import_module(os.environ.get(WATCHER) or f"{__package__}.launched")
                watcher.begin(folder, int(os.environ.get(STEPS) or 0), began)
            except Exception as error:
                log("the watch could not begin", error)
                print(f"truelap: cannot watch this process: {error!r}", file=sys.stderr)

    when_imported("torch", begin)
    when_imported("truelap.watching.lap", begin)
    if prelude := os.environ.get(PRELUDE):
        try:
            import_module(prelude).begin()
        except Exception as error:  # Python would carry on, with the program's files unprotected
            log("the prelude failed", error)
            print(f"truelap: cannot prepare this process: {error!r}", file=sys.stderr, flush=True)
            os._exit(1)


def _share_gpus(gpus: int) -> None:
    """Spread ranks over the GPUs. NCCL allows two on one only if they claim different hosts."""
    if gpus and "LOCAL_RANK" in os.environ:
        os.environ["LOCAL_RANK"] = str(int(os.environ["LOCAL_RANK"]) % gpus)
        os.environ["NCCL_HOSTID"] = f"rank-{os.environ.get('RANK')}"
        os.environ["NCCL_IB_DISABLE"] = "1"
