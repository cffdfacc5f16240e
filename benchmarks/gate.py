"""`truelap diff` on identical pairs and on a planted 10%, beside a 5% limit on a peer's medians.

Each of truelap's results comes from a process of its own. With "cpu" as its argument it uses the
CPU and torch's Timer, else the GPU and do_bench.
"""

import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import truelap
from benchmarks.common import print_table, print_target
from benchmarks.comparing import peer_on_cpu, peer_on_gpu
from truelap.features.regression.analysis import diff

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
PROCESSES = {"cpu": (10, 5), "cuda": (3, 2)}
"""For a side. The first count is judged; smaller ones use the first of the same processes."""
FACTORS = (1, 1, 1.1)


def in_new_process(device: str, factor: float, path: str) -> None:
    action = f"import truelap; truelap.bench(work, name='work').save({path!r})"
    code = CODE[device].format(factor=factor) + action
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def peer_time(device: str, factor: float) -> float:
    made: dict = {}
    exec(CODE[device].format(factor=factor), made)
    return (peer_on_cpu if device == "cpu" else peer_on_gpu)(made["work"])


def sides(device: str, processes: int, folder: Path) -> Iterator[list[dict[str, list]]]:
    """Old, identical and 10% slower, from processes that take turns."""
    for pair in range(PAIRS):
        made = [{}, {}, {}]
        for process in range(processes):
            for number, factor in enumerate(FACTORS):
                path = str(folder / f"{pair}-{number}-{process}.json")
                in_new_process(device, factor, path)
                made[number][path] = truelap.load(path)
        yield made


def regressions(triples: list[list[dict[str, list]]], processes: int) -> list[int]:
    """How many of the identical sides, and of the slower ones, the gate fails."""
    cut = [[dict(list(side.items())[:processes]) for side in triple] for triple in triples]
    return [sum(not diff(triple[0], triple[i], 0.05).ok for triple in cut) for i in (1, 2)]


def main(device: str = "cuda") -> None:
    counts = PROCESSES[device]
    with tempfile.TemporaryDirectory() as folder:
        triples = list(sides(device, counts[0], Path(folder)))
    rows = [(f"diff, {n} processes a side", PAIRS, *regressions(triples, n)) for n in counts]
    alarms, caught = rows[0][2:]
    times = [[peer_time(device, factor) for factor in FACTORS] for _ in range(PAIRS)]
    flagged = [sum(row[i] > 1.05 * row[0] for row in times) for i in (1, 2)]
    rows.append(("peer, back to back in one process", PAIRS, *flagged))
    print_table(("Gate", "Pairs", "False alarms", "10% caught"), rows)
    print_target("no false alarm", str(alarms), alarms == 0)
    print_target("19 of 20 caught", str(caught), caught >= PAIRS - 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
