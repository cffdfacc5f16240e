"""How much of a batch's copy `prefetch` hides behind the GPU's work."""

import time
from collections.abc import Iterable

import torch

import truelap
from benchmarks.common import print_table, print_target
from benchmarks.workloads import spinner

BATCHES, SKIPPED = 45, 5


def step_time(batches: Iterable, work: object) -> float:
    for number, (images, labels) in enumerate(batches):
        if number == SKIPPED:
            began = time.perf_counter()
        images, labels = images.to("cuda", non_blocking=True), labels.to("cuda", non_blocking=True)
        work()
        labels.sum().item()
    return (time.perf_counter() - began) / (BATCHES - SKIPPED)


def main() -> None:
    spin, rows, hidden = spinner(), [], []
    for size, pinned in ((128, True), (128, False), (16, True), (16, False)):
        batch = torch.randn(size, 3, 224, 224), torch.zeros(size)
        source = [tuple(part.pin_memory() for part in batch) if pinned else batch] * BATCHES
        copy = step_time(source, bool)
        microseconds = round(2e6 * copy)

        def work(microseconds: int = microseconds) -> None:
            spin(microseconds)

        floor = step_time([tuple(part.cuda() for part in batch)] * BATCHES, work)
        plain = step_time(source, work)
        ahead = step_time(truelap.prefetch(source, "cuda"), work)
        hidden.append((plain - ahead) / (plain - floor))
        name = f"{batch[0].nbytes / 1e6:.0f} MB, {'pinned' if pinned else 'pageable'}"
        rows.append([name, *(f"{t * 1e3:.2f}" for t in (floor, plain, ahead)), f"{hidden[-1]:.0%}"])
    print_table(["batch", "resident, ms", "copied in the loop", "prefetch", "hidden"], rows)
    print_target("90% of the copy hidden", f"{min(hidden):.0%} at worst", min(hidden) >= 0.9)


if __name__ == "__main__":
    main()
