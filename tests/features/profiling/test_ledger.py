"""Taking the cost of recording out of host times."""

from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

from truelap.features.profiling.compiled import with_modules
from truelap.features.profiling.ledger import remove_overhead
from truelap.trace.cells import PYTHON, Cell, EventCosts, Origin, Spent, Stretch, sliced, tallied
from truelap.trace.model import OperatorCall


def corrected(recorded, undisturbed, is_all_work=True):
    """Microseconds, from each place's recorded microseconds and its units of overhead."""
    tallies = {
        Cell(Origin(), str(place)): Spent(host=host / 1e6, overhead=overhead)
        for place, (host, overhead) in enumerate(recorded)
    }
    remove_overhead(tallies, undisturbed / 1e6, is_all_work)
    return [tally.host * 1e6 for tally in tallies.values()]


def test_the_cost_is_taken_where_the_events_were():
    long, short = corrected([(1010, 10), (600, 500)], undisturbed=1100)
    assert (long, short) == approx((1000, 100), abs=5)


def test_a_small_operator_keeps_some_time_when_recording_is_dearer_elsewhere():
    small, *_ = corrected([(25, 12), (2000, 100), (500, 10)], undisturbed=1000)
    assert 0 < small < 25


def test_a_module_in_a_compiled_graph_takes_its_share_of_the_cost_of_tracing():
    graph, costs, shapes = Origin("", compiled=True), EventCosts(0, 0, 0), ((8, 8), (8, 8))
    products = [OperatorCall("aten::mm", start, start + 1, shapes) for start in (2, 8)]
    slices = sliced([Stretch(0, graph, 80), Stretch(10, None)], products, lambda _: False, costs)
    layers = [Cell(graph._replace(module=name), "aten::mm", shapes) for name in ("mlp.0", "mlp.1")]
    tallies = tallied(with_modules(slices, layers), [], [], costs)
    gaps = {
        c.origin.module: (s.host, s.overhead) for c, s in tallies.items() if c.operator == PYTHON
    }
    assert gaps == {"": (3, 30), "mlp": (5, 50)}


@given(
    st.lists(st.tuples(st.floats(0.1, 1e5), st.integers(0, 1000)), min_size=1, max_size=20),
    st.floats(1, 1e6),
    st.booleans(),
)
def test_all_that_ran_has_time_and_fits_the_step(recorded, undisturbed, is_all_work):
    times = corrected(recorded, undisturbed, is_all_work)
    assert min(times) > 0
    assert sum(times) == approx(undisturbed) or (sum(times) < undisturbed and not is_all_work)
