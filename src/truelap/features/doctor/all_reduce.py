"""`truelap doctor --ranks N`: what an all-reduce costs between ranks on this machine."""

import os
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import partial
from pathlib import Path

from truelap.core.log import progress
from truelap.core.units import duration, plural
from truelap.features.distributed import torchrun
from truelap.features.distributed.job.diagnosis import about_sharing
from truelap.features.doctor.result import AllReduce, Checkup
from truelap.features.timing.api import bench
from truelap.features.training import script
from truelap.features.training.result import Rank
from truelap.system import cpu
from truelap.system.children import Mailbox
from truelap.system.process_tree import describe_exit
from truelap.watching.startup import boot

_SIZES = [4 << shift for shift in range(0, 28, 4)] + [256 << 20]  # bytes, from one float32 up
_LARGEST_ON_CPU = 4 << 20  # bytes; larger sizes take too long over gloo
_TIMEOUT = 300.0  # seconds for all sizes and the ranks' start, after which they are taken to hang
_BUDGET = 0.3  # seconds for timing each size, so that all take only a few seconds


def add_to(checkup: Checkup, ranks: int, gpus: int) -> Checkup:
    """The checkup with all-reduce times added. Raises RuntimeError if the ranks fail."""
    progress(f"timing all-reduce between {plural(ranks, 'rank')}")
    with tempfile.TemporaryDirectory(prefix="truelap-") as folder:
        # With no folder to write to, the start-up hook only assigns GPUs, and watches nothing.
        variables = script.variables(Path(folder), None) | {boot.FOLDER: ""}
        with torchrun.started(["-m", __name__, folder], ranks, gpus, 1, variables) as launcher:
            try:
                status = launcher.wait(_TIMEOUT)
            except subprocess.TimeoutExpired:
                raise RuntimeError(f"the ranks did not finish in {duration(_TIMEOUT)}") from None
        if not (answers := list(Mailbox(folder, "rows").take())):
            raise RuntimeError(f"torchrun ended {describe_exit(status)}; its errors are above")
        backend, rows = answers[0]
    placed = [
        Rank(n, ranks, "", "", card=str(n % gpus) if gpus else None, cores=cpu.cores())
        for n in range(ranks)
    ]
    return replace(
        checkup,
        facts=checkup.facts | {"ranks": f"{ranks}, over {backend}"},
        all_reduce=tuple(rows),
        findings=(*checkup.findings, *about_sharing(placed)),
    )


def _as_a_rank(folder: str) -> None:
    import torch
    import torch.distributed as dist

    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
    backend = "gloo" if device.type == "cpu" else "nccl"
    dist.init_process_group(backend)
    ranks, rows = dist.get_world_size(), []
    for size in (size for size in _SIZES if backend == "nccl" or size <= _LARGEST_ON_CPU):
        values = torch.full((size // 4,), dist.get_rank() + 1.0, device=device)
        dist.all_reduce(values)
        if not bool((values == ranks * (ranks + 1) / 2).all()):
            raise RuntimeError(f"an all-reduce of {size} bytes gave a wrong sum")
        call = partial(dist.all_reduce, values.zero_())
        timing = bench(call, group=dist.group.WORLD, budget=_BUDGET)
        time = max(each.pipelined.median for each in timing.ranks or [timing])
        rate = size / time
        rows.append(AllReduce(size, time, rate, rate * 2 * (ranks - 1) / ranks))
    if dist.get_rank() == 0:
        Mailbox(folder, "rows").put((backend, rows))
    # Destroying a gloo group can deadlock in PyTorch 2.4: it keeps the GIL while it waits for a
    # thread that needs the GIL to free the last tensor.
    if backend == "gloo":
        os._exit(0)
    dist.destroy_process_group()


if __name__ == "__main__":
    _as_a_rank(sys.argv[1])
