"""Records what kernels' limits follow from, for the tests that run without a GPU.

TRUELAP_NO_COUNTERS=1 python -m tests.gpu.record_limits tests/data/kernel-limits.json.gz
python -m tests.gpu.record_limits tests/data/kernel-counters.json.gz
"""

import gzip
import json
import sys
from dataclasses import asdict, replace
from unittest.mock import patch

import truelap
from truelap.features.timing import kernel_rates


def recorded(fn, **counts):
    """The timing, and its typical call as plain data."""
    with patch.object(kernel_rates, "explained", wraps=kernel_rates.explained) as explained:
        timing = truelap.bench(fn, explain=True, budget=0.1, **counts)
    call = explained.call_args.args[1]
    if counted := call.demand.counted_call:
        launches = {activity.launch for activity in counted.activities}
        kept = tuple(each for each in counted.api_calls if each.launch in launches)
        call = replace(
            call, demand=replace(call.demand, counted_call=replace(counted, api_calls=kept))
        )
    counters = [(launch, asdict(own)) for launch, own in call.counters.items()]
    return timing, asdict(replace(call, counters={})) | {"counters": counters}


def record(path):
    from benchmarks.limited_kernels import every
    from truelap.features.timing.demo_workloads import _torch_workloads

    calls = {}
    for each in every():
        calls[each.name] = recorded(each.call, **each.counts)[1] | {"known": each.limit}
    for name, fn in _torch_workloads():
        calls[f"demo: {name}"] = recorded(fn)[1]
    with gzip.open(path, "wt") as file:
        json.dump(calls, file)


if __name__ == "__main__":
    record(sys.argv[1])
