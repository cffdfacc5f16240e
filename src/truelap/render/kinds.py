"""The figures of any result."""

from collections.abc import Callable, Iterator
from typing import Any

from truelap.render import calls, contests, curves, loops, ranks, starts
from truelap.render.blocks import Block
from truelap.results.base import Result

_FIGURES: dict[str, Callable[[Any], Iterator[Block]]] = {
    "bench": calls.of_timing,
    "methods": calls.of_methods,
    "compare": contests.of_comparison,
    "diff": contests.of_diff,
    "cold": starts.of_cold_start,
    "doctor": starts.of_checkup,
    "sweep": curves.of_sweep,
    "verify": curves.of_verification,
    "run": loops.of_run,
    "loader": loops.of_tuning,
    "job": ranks.of_job,
    "scale": ranks.of_scaling,
}


def blocks_of(result: Result) -> list[Block]:
    return list(_FIGURES[result.kind](result))
