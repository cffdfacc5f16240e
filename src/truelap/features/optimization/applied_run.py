"""`truelap run --apply`: each process of a script applies a plan's remedies. It imports little."""

import json
import os
from collections.abc import Sequence

from truelap.introspect.imports import when_imported
from truelap.watching.startup import boot

_PLAN = "TRUELAP_RUN_PLAN"
_kept: list[object] = []  # collecting the remedies' contexts would undo them


def variables(remedies: Sequence[str], models: Sequence[str]) -> dict[str, str]:
    """Full watching would take back much of the gain, as faster steps are shorter ones."""
    return {boot.PRELUDE: __name__, boot.LIGHT: "1", _PLAN: json.dumps([remedies, models])}


def begin() -> None:
    when_imported("torch", lambda: for_the_rest_of_the_process(*json.loads(os.environ[_PLAN])))


def for_the_rest_of_the_process(names: Sequence[str], models: Sequence[str] | None) -> None:
    from truelap.features.optimization import remedies
    from truelap.features.optimization.treatment import treat_process

    _kept.append(treat_process(remedies.named(names), models))
