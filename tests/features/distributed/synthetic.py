"""Ranks whose journals are made up, with planted times in milliseconds."""

import random

from truelap.features.training.analysis import summarise
from truelap.system.rank_identity import Identity
from truelap.watching import journal
from truelap.watching.journal import COLUMNS, PHASES, Journal, ProcessFacts, StepSums


def rank(number, size, phases, steps=40, samples=8, noise=0.0, **facts):
    """Its clock began at a time of its own."""
    jitter, rows, epoch = random.Random(number), [], 1e6 * (1 + number)
    for step in range(steps):
        sums = [0.0] * COLUMNS
        for phase, time in (phases(step) if callable(phases) else phases).items():
            sums[PHASES.index(phase)] = time / 1e3 * jitter.lognormvariate(0, noise)
        sums[journal.SAMPLES], sums[journal.UPDATES] = samples, 1
        rows.append(StepSums(journal.TRAINING, "", step, 1, sums, {}))
    known = ProcessFacts(
        rank=Identity(number, size, "job", f"node {number // 8}"),
        started_at=epoch,
        group_setup=0.5,
        group_ready_at=epoch + 2,
        first_step_at=epoch + 3,
        **facts,
    )
    return summarise(Journal(known, rows), "train.py")


def job(size, compute=20, transfer=2, slow=None, delay=0, phase="data", **options):
    return [
        rank(
            n,
            size,
            {"forward": compute, "communication": transfer + delay * (n != slow)}
            | {phase: delay * (n == slow) + compute * (phase == "forward")},
            **options,
        )
        for n in range(size)
    ]
