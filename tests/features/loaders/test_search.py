"""The search, against a model of a machine."""

from dataclasses import asdict
from itertools import product

from hypothesis import given
from hypothesis import strategies as st

from truelap.features.loaders import search
from truelap.features.loaders.result import Settings, Trial

OWN = Settings(0, None, False, False, 16)


def simulated(settings, load, compute, start, epoch, threaded):
    workers = settings.num_workers
    compute *= 1 if settings.pin_memory else 1.2
    compute *= 1 + threaded * max(0, workers + settings.threads - 16) / 16
    pace = max(compute, load / workers) if workers else compute + load
    startup = load + (0 if settings.persistent_workers else start * workers)
    step = pace + (startup / epoch if workers else 0)
    return Trial(**asdict(settings), step=step, wait=pace - compute, startup=startup)


@given(
    load=st.floats(1e-4, 1),
    compute=st.floats(5e-3, 0.1),
    start=st.floats(1e-3, 0.05),
    epoch=st.integers(100, 10_000),
    threaded=st.floats(0, 1),
)
def test_it_lands_near_the_grids_best_in_a_fraction_of_the_trials(**machine):
    trials, workers = [simulated(OWN, **machine)], search.worker_counts(16)
    needed = machine["load"] / machine["compute"]
    space = search.SearchSpace(
        OWN, workers, 16, True, True, machine["compute"], needed, machine["epoch"]
    )
    search.explore(space, trials[0], lambda s: trials.append(simulated(s, **machine)) or trials[-1])
    grid = [
        Settings(n, ahead, pin, keep and n > 0, threads)
        for n, ahead, pin, keep, threads in product(workers, (2, 4), *[(False, True)] * 2, (1, 16))
    ]
    chosen = search.choose(times := search.means(trials), OWN)
    assert times[chosen] <= 1.05 * min(simulated(s, **machine).step for s in grid)
    assert len(trials) <= len(grid) / 8


@given(load=st.floats(0.01, 1), work=st.floats(0.02, 0.5))
def test_a_step_on_the_cpu_gets_the_cores_that_the_workers_leave(load, work):
    def trial(s):
        crowded = max(1, (s.num_workers + s.threads) / 16) ** 3
        compute = crowded * work / s.threads
        step = max(compute, load / s.num_workers) if s.num_workers else compute + load
        return Trial(**asdict(s), step=step, wait=step - compute, startup=0)

    trials, floor, workers = [trial(OWN)], work / 16, search.worker_counts(16)
    space = search.SearchSpace(OWN, workers, 16, False, True, floor, load / floor, None, True)
    search.explore(space, trials[0], lambda s: trials.append(trial(s)) or trials[-1])
    best = min(trial(space.settings_for(OWN, n)).step for n in workers)
    assert min(each.step for each in trials) <= 1.05 * best


def test_the_cheaper_of_equals_wins():
    few, many = search.with_workers(OWN, 2), search.with_workers(OWN, 8)
    assert search.choose({few: 1.01, many: 1.0, OWN: 3.0}, OWN) == few
    assert search.choose({few: 1.1, many: 1.0}, OWN) == many
    assert search.worker_counts(20) == [0, 1, 2, 3, 4, 6, 8, 12, 16, 20]
