"""The findings of `watch` and `tune_loader`, each with its evidence."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from truelap.core.units import duration, number, percent, plural
from truelap.features.training.result import Line
from truelap.results.base import Finding

_LARGE = 0.2
_WORTH_A_FINDING = 0.1
_SHORTEST_LINE = 1e-3
_CONTENDED, _BUSY_WORKERS = 0.1, 0.3


def about_no_steps(has_laps: bool) -> Iterator[Finding]:
    yield Finding(
        "no-steps",
        "No step was seen: no DataLoader was read, no PyTorch module was called and no backward "
        "pass ran." + (" Only its laps were timed." if has_laps else ""),
        "For a loop that is not PyTorch's, that is all there is; nest laps to split it."
        if has_laps
        else "Check that the program reached its loop. For any other kind of loop, put "
        "`with truelap.lap('step'):` around its body.",
    )


def about_fault(fault: str) -> Iterator[Finding]:
    yield Finding(
        "watch-failed",
        f"truelap stopped watching, and the program ran on ({fault}).",
        "The figures cover the steps before that. Please report this as a bug.",
    )


def about_lines(
    lines: Sequence[Line], step: float, other: float, idle: float | None
) -> Iterator[Finding]:
    large = [
        line
        for line in lines
        if line.time >= max(_WORTH_A_FINDING * step, _SHORTEST_LINE)
        and (line.waits or (line.phase == "other" and other >= _LARGE * step))
        # Beside a GPU that is never idle, only a wait outside the model can mislead.
        and (idle is None or idle >= _WORTH_A_FINDING or (line.waits and line.phase == "other"))
    ]
    for line in large[:3]:
        where = f"{line.place}, in {line.inside}," if line.inside else line.place
        cost = f"{duration(line.time)} a step ({percent(min(1, line.time / step))})"
        if not line.waits:
            message = f"{where} takes {cost}."
            remedy = "Make it cheaper or rarer. If it loads data, read ahead with truelap.prefetch."
        else:
            message = f"{where} waits for the GPU, {cost}, for work that was queued before it."
            remedy = (
                "Copy from pinned memory with non_blocking=True, or use truelap.prefetch."
                if line.phase == "transfer"
                else "Keep values on the GPU, and read them every few steps."
            )
            if idle is not None:
                remedy += f" That can win back only the GPU's idle time, {idle:.0%} of the step."
        yield Finding("slow-line", message, remedy)


class Contention(NamedTuple):
    """For a step, outside its wait for data."""

    compute: float
    ran: float
    queued: float
    workers: int
    worker_cores: float
    threads: int | None
    cores: float


def about_contention(seen: Contention) -> Iterator[Finding]:
    if seen.worker_cores < _BUSY_WORKERS or not seen.queued > _CONTENDED * seen.compute > 0:
        return
    if seen.worker_cores + (seen.threads or 1) < 0.9 * seen.cores:
        return  # there is room for them all, so something else holds the cores
    yield Finding(
        "cpu-contention",
        f"Workers slow the training thread. Of its {duration(seen.compute)} a step, it ran for "
        f"{duration(seen.ran)} and waited {duration(seen.queued)} for a core: "
        f"{plural(seen.workers, 'worker')} used {seen.worker_cores:.1f} of "
        f"{number(seen.cores)} usable cores, beside {plural(seen.threads or 1, 'torch thread')}.",
        "Use fewer workers or fewer threads (torch.set_num_threads), or make samples cheaper. "
        "`truelap loader` searches both.",
    )


def about_duplicates(evidence: str) -> Iterator[Finding]:
    yield Finding(
        "duplicate-samples",
        f"Each worker yields the whole dataset: {evidence}. More workers repeat samples, which "
        "is no speed-up.",
        "In __iter__, yield only this worker's share, by torch.utils.data.get_worker_info().",
    )
