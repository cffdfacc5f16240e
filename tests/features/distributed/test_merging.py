from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import truelap
from tests.features.distributed import synthetic
from tests.helpers import codes, words
from truelap.cli import main
from truelap.features.distributed.job.analysis import merge, with_jobs
from truelap.features.distributed.scaling import analysis
from truelap.features.distributed.scaling.result import Size
from truelap.features.training.processes import summarised
from truelap.features.training.result import LastSeen
from truelap.results.findings import listed
from truelap.system.rank_identity import Identity
from truelap.watching.journal import Journal, ProcessFacts


@pytest.mark.parametrize("phase", ["data", "forward", "other"])
def test_the_straggler_waits_least_and_its_delay_is_not_transfer(phase):
    job = merge(synthetic.job(4, slow=2, delay=30, phase=phase), 4)
    assert (job.straggler, job.straggler_phase, codes(job)) == (2, phase, {"straggler"})
    parts = job.compute, job.communication, job.waiting, job.latency.mean
    assert parts == pytest.approx((0.0275, 0.002, 0.0225, 0.052))
    assert (job.process_start, job.group_setup, job.samples) == (2.5, 0.5, 32)


def test_noise_makes_no_straggler_even_among_many():
    assert merge(synthetic.job(128, noise=0.1), 128).straggler is None
    assert merge(synthetic.job(128, noise=0.05, slow=77, delay=2.2), 128).straggler == 77


def test_ranks_that_take_turns_to_be_late_wait_and_do_not_communicate():
    def phases(rank):
        return lambda step: (
            {"forward": 20, "communication": 2}
            | ({"data": 30} if step % 2 == rank else {"communication": 32})
        )

    job = merge([synthetic.rank(n, 2, phases(n), steps=41) for n in (0, 1)], 2)
    assert (job.communication, job.waiting) == pytest.approx((0.002, 0.015))
    assert (job.straggler, "not always for the same rank" in words(job)) == (None, True)


def test_a_rank_that_checkpoints_alone_is_named():
    def phases(pause):
        return lambda step: (
            {"forward": 20, "communication": 2} | {pause: 500}
            if step % 10 == 9
            else {"forward": 20, "communication": 2}
        )

    job = merge(
        [synthetic.rank(0, 2, phases("other")), synthetic.rank(1, 2, phases("communication"))], 2
    )
    assert (job.straggler, job.straggler_phase) == (0, "slow steps")


def test_files_of_two_runs_name_no_straggler():
    job = merge([synthetic.job(2)[0], synthetic.job(2, compute=40)[1]], 2)
    assert (job.straggler, codes(job)) == (None, {"ranks-disagree"})


def test_one_job_after_another_stays_two():
    def journal(number, began):
        identity = Identity(number, 2, "job", "node")
        return Journal(ProcessFacts(rank=identity, group_setup=0.1, started_at=began))

    runs = summarised([journal(n, began) for began in (5, 1) for n in (0, 1)], lambda _: "twice")
    assert [result.kind for result in with_jobs(runs)] == ["job"] * 2 + ["run"] * 4


def sizes(*jobs, stated=None):
    rows = [Size(len(runs), merge(runs, len(runs))) for runs in jobs]
    work = analysis.work_of(rows, stated)
    return work.scaling, analysis.compared(rows, work, bool(stated))


def test_a_fixed_batch_for_each_rank_is_weak_scaling():
    kind, (one, two) = sizes(synthetic.job(1, transfer=0), synthetic.job(2, transfer=5))
    assert (kind, one.throughput, two.speedup, two.efficiency) == pytest.approx(
        ("weak", 400, 1.6, 0.8)
    )
    assert two.lost == pytest.approx({"communication": 0.2, "waiting": 0, "compute": 0})


def test_a_shared_batch_is_strong_scaling_unless_stated_otherwise():
    jobs = [synthetic.job(n, compute=2 + 32 / n, transfer=0, samples=32 / n) for n in (2, 4, 8)]
    kind, rows = sizes(*jobs)
    assert (kind, rows[1].speedup, rows[1].efficiency) == pytest.approx(("strong", 1.8, 0.9))
    assert analysis.projected(rows, kind, [32])[0].speedup == pytest.approx(6)
    assert sizes(*jobs, stated="weak")[1][1].speedup == pytest.approx(3.6)


def test_laps_that_are_shared_out_count_for_each_rank():
    def size(ranks):
        job = merge(synthetic.job(ranks, transfer=0, steps=60 // ranks), ranks)
        return Size(ranks, replace(job, lap="item", samples=None))

    rows = [size(1), size(2)]
    work = analysis.work_of(rows, None)
    assert (work.scaling, analysis.compared(rows, work, False)[1].speedup) == (
        "strong",
        pytest.approx(2),
    )


@given(*[st.floats(0.1, 50)] * 4, st.integers(1, 16))
def test_the_losses_add_up(compute, slower, transfer, delay, samples):
    two = synthetic.job(2, slower, transfer, 1, delay, samples=samples, steps=8)
    row = sizes(synthetic.job(1, compute, steps=8), two)[1][1]
    assert sum(row.lost.values()) == pytest.approx(1 - row.efficiency, abs=1e-9)


def test_ranks_that_share_hardware_are_told_so():
    def found(**facts):
        return codes(merge(synthetic.job(4, **{"cores": 4, "threads": 1, **facts}), 4))

    assert found(cpus=range(4)) == set()
    assert found(cpus=range(4), threads=2) == found(cpus=range(64), cores=2) == {"shared-cores"}
    assert found(cpus=range(4), gpu_uuid="GPU-0") == {"shared-device"}
    pinned = [synthetic.rank(n, 2, {"forward": 1}, cores=1, cpus=(n,), threads=1) for n in (0, 1)]
    assert codes(merge(pinned, 2)) == set()


@pytest.mark.parametrize(
    ("ends", "failed", "says"),
    [
        # Each rank's exit status, its collective's error, its collectives and seconds stalled.
        ([(1, "timeout", 9, 8), (-15, None, 8, 8), (-15, None, 9, 8)], (1,), "hung, at here"),
        ([(-6, None, 9, 600), (-15, None, 8, 600)], (1,), "hung"),
        ([(1, "timeout", 9, 8), (-9, None, 8, 38)], (1,), "hung"),
        ([(1, "closed", 9, 0), (-9, None, 9, 0), (-15, None, 8, 0)], (1,), "died, by SIGKILL"),
        ([(3, None, 9, 30), (-15, None, 8, 30)], (0,), "died, with exit code 3"),
        ([(0, None, 8, 0), (1, "closed", 9, 0)], (0,), "ended while others"),
        ([(-2, None, 9, 0), (-2, None, 8, 0)], (), ""),
        ([(-15, None, 9, 60), (-15, None, 9, 60)], (), ""),
    ],
)
def test_who_failed(ends, failed, says):
    runs = []
    for run, (status, lost, begun, stalled) in zip(synthetic.job(len(ends)), ends, strict=True):
        progress = LastSeen(begun, 5, False, stalled, "here")
        runs.append(
            replace(run, rank=replace(run.rank, status=status, lost_peer=lost, progress=progress))
        )
    job = merge(runs, len(runs))
    assert (job.failed, says in words(job)) == (failed, True)


def test_report_merges_many_files_into_one_screen_and_lists_the_missing(capsys):
    for run in synthetic.job(64, slow=9, delay=5, steps=12):
        if run.rank.number not in (3, 20, 21, 22):
            run.save(f"r.rank{run.rank.number}.json")
    assert main(["report", "r.rank*.json", "-o", "all.json", "-o", "all.md", "-o", "all.csv"]) == 0
    shown = capsys.readouterr().out
    assert len(shown.splitlines()) <= 24
    assert "nothing came from ranks 3, 20-22" in words(shown)
    assert len(Path("all.md").read_text().splitlines()) < 40
    job, *ranks = truelap.load("all.json")
    assert (job.straggler, len(ranks), len({m.node for m in job.members})) == (9, 60, 8)

    assert main(["report", "all.json", "r.rank0.json"]) == 0
    assert capsys.readouterr().out == shown
    assert main(["report", "all.json", "--rank", "9"]) == 0
    assert "rank 9 of 64" in capsys.readouterr().out
    synthetic.job(64, compute=1, steps=3)[0].save("older.json")
    assert main(["report", "all.json", "older.json"]) == 2
    assert "rank 0 is there twice" in capsys.readouterr().err


def test_long_lists_of_ranks_are_cut():
    assert listed(range(0, 1024, 2)).endswith("20, 22 and 500 more")


def test_a_rank_from_an_earlier_run_is_left_out():
    def between(run, *times):
        return replace(run, rank=replace(run.rank, in_group=times))

    first, second, third = synthetic.job(3)
    job = merge([between(first, 100, 900), between(second, 10, 60), between(third, 100.5, 900)], 3)
    assert (job.missing, [member.rank for member in job.members]) == ((1,), [0, 2])
    assert "rank 1 is from an earlier run" in words(job)


def test_ranks_that_never_communicate_do_not_wait():
    job = merge([synthetic.rank(n, 2, {"forward": time}) for n, time in enumerate((10, 40))], 2)
    assert (job.communicates, job.waiting, job.straggler) == (False, 0, None)
    assert "1,000 samples/s" in words(job)
