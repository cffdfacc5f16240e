"""How much of a batch's copy `prefetch` hides behind the GPU's work."""

import time
from collections.abc import Iterable
from itertools import product

import torch

import truelap
from benchmarks.common import print_table, print_target
from benchmarks.workloads import spinner

BATCHES, SKIPPED = 65, 5


def step_time(batches: Iterable, work: object, reads: bool) -> float:
    for number, (images, labels) in enumerate(batches):
        if number == SKIPPED:
            torch.cuda.synchronize()
            began = time.perf_counter()
        images, labels = images.to("cuda", non_blocking=True), labels.to("cuda", non_blocking=True)
        work()
        if reads:
            labels.sum().item()
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / (BATCHES - SKIPPED)


def main() -> None:
    spin, rows, hidden = spinner(), [], []
    for size, pinned, reads in product((128, 16), (True, False), (False, True)):
        batch = torch.randn(size, 3, 224, 224), torch.zeros(size)
        source = [tuple(part.pin_memory() for part in batch) if pinned else batch] * BATCHES
        copy = step_time(source, bool, reads)
        microseconds = round(2e6 * copy)

        def work(microseconds: int = microseconds) -> None:
            spin(microseconds)

        floor = step_time([tuple(part.cuda() for part in batch)] * BATCHES, work, reads)
        plain = step_time(source, work, reads)
        ahead = step_time(truelap.prefetch(source, "cuda"), work, reads)
        hidden.append((plain - ahead) / (plain - floor))
        name = f"{batch[0].nbytes / 1e6:.0f} MB, {'pinned' if pinned else 'pageable'}"
        rows.append(
            [
                name,
                "yes" if reads else "no",
                *(f"{t * 1e3:.2f}" for t in (floor, plain, ahead)),
                f"{hidden[-1]:.0%}",
            ]
        )
    print_table(
        ["batch", "reads a value", "resident, ms", "copied in the loop", "prefetch", "hidden"], rows
    )
    print_target("90% of the copy hidden", f"{min(hidden):.0%} at worst", min(hidden) >= 0.9)


if __name__ == "__main__":
    main()
