"""What each Python process of a script's trial does at its start."""

import os
import pickle
import posix
import time
from io import FileIO
from typing import Any

from truelap.features.optimization.trials import libraries, protection
from truelap.introspect.imports import when_imported

FOLDER = "TRUELAP_TRIAL_FOLDER"
_RESTRICTED = "TRUELAP_TRIAL_RESTRICTED"  # children inherit Linux's limits, which nest only so far
LIBRARIES, READY, ORDER, MEASURED = "libraries", "ready", "order", "measured"  # files in the folder
POLL = 0.02  # seconds between looks at one of those


def put(folder: object, name: str, value: object) -> None:
    """Write a file at once, and past a trial's private view of the files."""
    with FileIO(own := f"{folder}/{name}.{os.getpid()}", "w") as file:
        file.write(pickle.dumps(value))
    posix.rename(own, f"{folder}/{name}")


def take(folder: object, name: str) -> Any:
    """None if the file is not there yet. The folder is private, so unpickling is safe."""
    try:
        with FileIO(f"{folder}/{name}") as file:
            return pickle.loads(file.readall())
    except FileNotFoundError:
        return None


def begin() -> None:
    folder = os.environ[FOLDER]
    is_first = os.environ.get(_RESTRICTED) != folder
    protection.protect(folder, restricts=is_first)
    os.environ[_RESTRICTED] = folder

    def seed() -> None:
        from truelap.features.optimization.trials.observer import seed_generators

        seed_generators()

    when_imported("torch", seed)  # and not later, as libraries draw while they are imported
    if is_first and (known := take(folder, LIBRARIES)):
        libraries.preload(known)
        put(folder, READY, True)
        while not take(folder, ORDER):
            time.sleep(POLL)
    imports = libraries.ImportLog() if is_first else None

    def observe() -> None:
        from truelap.features.optimization.trials.script_trial import ScriptTrial

        ScriptTrial(take(folder, ORDER), lambda measured: put(folder, MEASURED, measured), imports)

    when_imported("torch", observe)
