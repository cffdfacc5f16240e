"""What `truelap run` has each Python of the program do at its start. It imports little."""

import os
import sys
import time

from truelap.watching.imports import when_imported

FOLDER, STEPS = "TRUELAP_RUN_FOLDER", "TRUELAP_RUN_STEPS"
STOPPED = ".stopped"
"""Ends the name of the file that a process leaves when --steps has stopped it."""
SITE = os.path.join(os.path.dirname(__file__), "site")


def arm() -> None:
    """Watching begins when the program imports PyTorch, or first makes a lap."""
    folder, began = os.environ.get(FOLDER, ""), time.monotonic()
    waiting = [True]

    def begin() -> None:
        if waiting and waiting.pop() and os.path.isdir(folder):
            try:
                from truelap.watching import launched

                launched.begin(folder, int(os.environ.get(STEPS) or 0), began)
            except Exception as error:
                print(f"truelap: cannot watch this process: {error!r}", file=sys.stderr)

    when_imported("torch", begin)
    when_imported("truelap.watching.lap", begin)
