"""`truelap diff` on identical pairs and on a planted 10%, beside a 5% limit on a peer's medians.

Every result comes from a new process of its own. With "cpu" as its argument it uses the CPU and
torch's Timer, and else the GPU and Triton's do_bench.
"""

import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import truelap
from benchmarks.common import print_table, print_target
from truelap.analysis.gate import diff

PAIRS = 20
# The GPU's code goes through the driver alone, which spares each process PyTorch's import.
CODE = {
    "cpu": """
def work(count=round(5000 * {factor})):
    for _ in range(count):
        abs(-1)
""",
    "cuda": """
from ctypes import c_size_t, c_uint64
from truelap.backends.cuda import driver, kernels
driver.start()
context, blocks = driver.open_context(0), round(12000 * {factor})
with context:
    data = driver.fetch(c_uint64, "cuMemAlloc_v2", c_size_t(blocks << 15))
work = kernels.Launch(context, kernels.READ, data, blocks, blocks=blocks, threads=256)
""",
}
PEERS = {
    "cpu": "from torch.utils.benchmark import Timer; "
    "print(Timer('work()', globals=globals()).blocked_autorange().median)",
    "cuda": "from triton.testing import do_bench; print(do_bench(work, return_mode='median'))",
}
OURS = "import truelap; truelap.bench(work, name='work').save({path!r})"


def in_new_process(device: str, factor: float, action: str) -> str:
    code = CODE[device].format(factor=factor) + action
    return subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120)


def sides(device: str, processes: int, folder: Path) -> Iterator[list[dict[str, list]]]:
    """Old, identical and 10% slower, from processes that take turns."""
    for pair in range(PAIRS):
        made = [{}, {}, {}]
        for process in range(processes):
            for number, factor in enumerate((1, 1, 1.1)):
                path = str(folder / f"{pair}-{number}-{process}.json")
                in_new_process(device, factor, OURS.format(path=path))
                made[number][path] = truelap.load(path)
        yield made


def main(device: str = "cuda", processes: str = "5", peer_pairs: str = "20") -> None:
    with tempfile.TemporaryDirectory() as folder:
        statuses = [
            [diff(old, new, 0.05).rows[0].status for new in news]
            for old, *news in sides(device, int(processes), Path(folder))
        ]
    alarms, caught = (column.count("regressed") for column in zip(*statuses, strict=True))
    rows = [(f"truelap diff, {processes} processes a side", PAIRS, alarms, caught)]
    times = [
        [json.loads(in_new_process(device, factor, PEERS[device])) for factor in (1, 1, 1.1)]
        for _ in range(int(peer_pairs))
    ]
    flagged = [sum(row[i] > 1.05 * row[0] for row in times) for i in (1, 2)]
    rows.append(("peer, one process a side", len(times), *flagged))
    print_table(("Gate", "Pairs", "False alarms", "10% caught"), rows)
    print_target("no false alarm", str(alarms), alarms == 0)
    print_target("19 of 20 caught", str(caught), caught >= PAIRS - 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
