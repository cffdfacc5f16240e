"""What the benchmark scripts share."""

import time
from collections.abc import Callable, Iterable, Sequence


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    print()
    for row in (header, ["---"] * len(header), *rows):
        print(f"| {' | '.join(map(str, row))} |", flush=True)


def print_target(what: str, figure: str, met: bool) -> None:
    print(f"{'met' if met else 'MISSED'}: {what}: {figure}", flush=True)


def seconds_for(fn: Callable[..., object], *args: object) -> float:
    began = time.perf_counter()
    fn(*args)
    return time.perf_counter() - began
