"""Which of a call's kernels did the work of each PyTorch operator.

Operators are counted in one call, and kernels are timed in others that nothing disturbs.
"""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from operator import attrgetter

from truelap.trace.library_kernels import converts_layout
from truelap.trace.model import Activity, OperatorWork, Trace


def with_their_kernels(
    operators: Sequence[OperatorWork], counted: Trace, timed: Trace
) -> Iterator[tuple[OperatorWork, list[Activity]]]:
    """Each operator of the `counted` call, with its launches as they ran in the `timed` one."""
    twins = _twins(counted, timed)
    for operator, launches in _launched_by(operators, counted):
        if not all(launch in twins for launch in launches):
            continue
        own = [twins[launch] for launch in launches if not converts_layout(launch.name)]
        # PyTorch adds a convolution's bias in a kernel of its own, which reads the result again.
        if operator.bias_bytes and len(own) > 1 and "elementwise_kernel" in own[-1].name:
            name = f"the bias add of {operator.name}"
            yield operator._replace(name=name, flops=0, nbytes=operator.bias_bytes), [own.pop()]
        if own:
            yield operator, own


def _launched_by(
    operators: Sequence[OperatorWork], call: Trace
) -> Iterable[tuple[OperatorWork, list[Activity]]]:
    ordered = sorted(operators, key=attrgetter("start"))
    moments = {api.launch: (api.start + api.end) / 2 for api in call.api_calls}
    found = defaultdict[OperatorWork, list[Activity]](list)
    for launch in _in_order(call):
        if (moment := moments.get(launch.launch)) is None:
            continue
        place = bisect_right(ordered, moment, key=attrgetter("start"))
        if place and moment <= ordered[place - 1].end:
            found[ordered[place - 1]].append(launch)
    return found.items()


def _twins(one: Trace, other: Trace) -> dict[Activity, Activity]:
    """Launches match in their order, if both calls have equally many of a kernel on one grid."""
    others = _by_grid(other)
    return {
        launch: twin
        for grid, launches in _by_grid(one).items()
        if len(launches) == len(others[grid])
        for launch, twin in zip(launches, others[grid], strict=True)
    }


def _by_grid(call: Trace) -> defaultdict[tuple[str, int, int], list[Activity]]:
    found = defaultdict[tuple[str, int, int], list[Activity]](list)
    for launch in _in_order(call):
        found[launch.name, launch.blocks, launch.threads].append(launch)
    return found


def _in_order(call: Trace) -> list[Activity]:
    return sorted(call.activities, key=attrgetter("launch", "start"))
