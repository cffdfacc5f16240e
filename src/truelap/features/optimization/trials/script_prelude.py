"""What each Python process of a script's trial does at its start."""

import os
import posix
from io import FileIO

from truelap.features.optimization.trials import protection
from truelap.introspect.imports import when_imported

FOLDER = "TRUELAP_TRIAL_FOLDER"
_RESTRICTED = "TRUELAP_TRIAL_RESTRICTED"  # children inherit Linux's limits, which nest only so far
ORDER, MEASURED = "order", "measured"  # files in the folder


def begin() -> None:
    folder = os.environ[FOLDER]
    protection.protect(folder, restricts=os.environ.get(_RESTRICTED) != folder)
    os.environ[_RESTRICTED] = folder

    def report(content: bytes) -> None:
        with FileIO(own := f"{folder}/{MEASURED}.{os.getpid()}", "w") as file:
            file.write(content)
        posix.rename(own, f"{folder}/{MEASURED}")

    def observe() -> None:
        from truelap.features.optimization.trials.script_trial import ScriptTrial

        with FileIO(f"{folder}/{ORDER}") as file:
            ScriptTrial(file.readall(), report)

    when_imported("torch", observe)
