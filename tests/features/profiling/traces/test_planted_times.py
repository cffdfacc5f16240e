"""What a trace's events mean, on traces with planted times."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pytest import approx

import truelap
from tests.features.profiling.traces.planted import ALL_REDUCE, AUTOGRAD, Planted
from tests.helpers import codes, words
from truelap.core.stats.series import union_length

LOADER = "enumerate(DataLoader)#_SingleProcessDataLoaderIter.__next__"


@pytest.fixture
def read(tmp_path):
    return lambda trace: truelap.read_trace(trace.write(tmp_path / "trace.json"))


def micros(rows, figure="time"):
    return {name: round(getattr(cost, figure) * 1e6) for name, cost in rows.items()}


def training(loading):
    trace = Planted()
    for number in range(3):
        at = number * (loading + 1000)
        trace.step(number, at, loading + 1000).add("user_annotation", LOADER, at, loading)
        at += loading
        trace.operator("aten::mm", at, 50, number=number).launch(at + 10, at + 20, 300)
        trace.operator("aten::ones_like", at + 60, 5).node(number, at + 100, 100)
        trace.operator("aten::mm", at + 110, 50, AUTOGRAD)
        trace.launch(at + 120, at + 320, 600, thread=AUTOGRAD)
        trace.add("user_annotation", "Optimizer.step#SGD.step", at + 300, 100)
        trace.launch(at + 310, at + 920, 50)
    return trace


def test_phases_and_what_the_host_does_while_the_gpu_is_idle(read):
    found = read(training(loading=2000))
    times = {"data": 0, "forward": 300, "backward": 600, "optimizer": 50, "other": 0}
    assert micros(found.phases) == times
    assert micros(found.phases, "idle")["data"] == 2000
    assert (found.verdict, found.step.median) == ("data-bound", approx(3e-3, 0.01))
    assert "num_workers" in words(found)
    assert read(training(loading=10)).verdict == "compute-bound"


def test_the_names_of_2021(read):
    trace, old = training(2000), {"kernel": "Kernel", "cuda_runtime": "Runtime"}
    expected = micros(read(trace).phases)
    for event in trace.events:
        event |= {"cat": old.get(event["cat"], "Operator"), "tid": str(event["tid"])}
        event["name"] = event["name"].removeprefix("autograd::engine::evaluate_function: ")
    assert micros(read(trace).phases) == expected


def test_launches_whose_thread_has_another_id_than_its_operators(read):
    trace = training(2000)
    expected = micros(read(trace).phases)
    for event in trace.events:
        event["tid"] += 1000 * (event["cat"] == "cuda_runtime")
    assert micros(read(trace).phases) == expected


def test_a_closure_does_not_make_everything_the_optimizers(read):
    trace = Planted().add("user_annotation", "Optimizer.step#SGD.step", 0, 1000).step(0, 0, 1000)
    trace.operator("aten::mm", 100, 50, number=1).launch(110, 120, 300).node(1, 200, 100)
    trace.launch(210, 420, 200, thread=AUTOGRAD).launch(900, 910, 50)
    assert micros(read(trace).phases) == {"forward": 300, "backward": 200, "optimizer": 50}


def test_work_from_before_the_trace_is_left_out_and_is_no_idle_time(read):
    trace = Planted().step(0, 0, 1000).add("kernel", "earlier", 0, 4000, correlation=1)
    found = read(trace.operator("aten::mm", 0, 50).launch(10, 4000, 2000))
    assert (found.total, found.step.mean, found.idle) == approx((2e-3, 2e-3, 0))


def test_the_stub_of_a_step_in_which_the_profiler_stopped_is_left_out(read):
    assert read(training(0).step(3, 3000, 40)).steps == 3


def test_a_long_last_step_with_few_events_counts_and_is_named(read):
    found = read(training(0).step(3, 3000, 50_000))
    (uneven,) = found.findings
    assert (found.steps, uneven.code, uneven.evidence["step"]) == (
        4,
        "uneven-steps",
        "ProfilerStep#3",
    )
    assert words(found).endswith("the mean of uneven steps.")


def test_steps_that_end_between_forward_and_backward_as_lightnings_do(read):
    trace = Planted(deviceProperties=[])
    for number in range(3):
        trace.step(number, at := 1000 * number, 1000).node(2 * number, at, 200, thread=1)
        trace.add("user_annotation", "Optimizer.step#SGD.step", at + 400, 600)
        trace.operator("aten::t", at + 499.9, 0, number=2 * number + 1)
        trace.module("Net_0", at + 500, 500).operator(
            "aten::mm", at + 500, 500, number=2 * number + 2
        )
    found = read(trace)
    assert (found.modules[""].backward, found.unattributed) == (approx(200e-6), 0)
    trace.events = [event for event in trace.events if event["cat"] != "python_function"]
    assert micros(read(trace).phases)["forward"] == 500


def test_compiling_is_a_phase(read):
    trace = Planted(deviceProperties=[]).step(0, 0, 1000).operator("aten::mm", 950, 50)
    found = read(trace.operator("_compile.compile_inner (dynamo_timed)", 0, 900))
    assert "compiling takes 90% of the time" in words(found)


def test_a_long_launch_on_an_idle_gpu_is_no_wait_for_it(read):
    trace = Planted().step(0, 0, 6100).operator("aten::add", 0, 6050)
    found = read(trace.launch(10, 6020, 50, call=6000))
    assert (found.verdict, found.operators["aten::add"].wait) == ("host-bound", 0)


def test_another_threads_work_has_its_own_operator_and_no_host_time(read):
    trace = Planted().step(0, 0, 1000).operator("aten::mm", 0, 900, number=1).launch(5, 10, 400)
    trace.operator("aten::copy_", 100, 50, thread=5).launch(110, 500, 200, thread=5)
    found = read(trace)
    assert micros(found.operators) == {
        "aten::mm": 400,
        "aten::copy_": 200,
        "Python and autograd": 0,
    }
    assert sum(micros(found.operators, "host").values()) == 1000


def test_modules_are_named_by_class_and_numbered_among_their_siblings(read):
    trace = Planted().step(0, 0, 1000).module("DistributedDataParallel_0", 0, 900)
    trace.module("Net_0", 1, 800).module("MSELoss_0", 910, 20)
    for block in range(6):
        trace.module(f"Block_{block}", at := 10 + 100 * block, 90)
        trace.module(f"Linear_{block}", at, 50).launch(at + 1, at + 5, 95)
    found = read(trace)
    assert list(found.modules)[:4] == ["", "Block_0", "Block_0.Linear", "Block_1"]
    assert (micros(found.modules)["Block_5.Linear"], "Block_*" in words(found)) == (95, True)


def test_compiled_code_is_not_split(read):
    trace = Planted().step(0, 0, 500).module("Net_0", 0, 400)
    trace.operator("Torch-Compiled Region: 0/0", 10, 300).operator("aten::mm", 20, 50)
    found = read(trace.launch(25, 30, 200).launch(100, 230, 250, name="triton_poi_fused_0"))
    assert found.modules[""].unsplit == approx(450e-6)
    assert "torch.compile" not in words(found)


def test_communication_is_exposed_only_while_nothing_else_runs(read):
    trace = Planted(0, 2).step(0, 0, 1000).operator("aten::mm", 0, 50).launch(5, 10, 400)
    found = read(trace.launch(60, 110, 850, ALL_REDUCE, stream=9))
    own = found.communication
    assert (own.exposed, own.hidden, own.waiting) == (approx(550e-6), approx(300e-6), None)
    assert (found.verdict, codes(found)) == ("communication-bound", set())
    assert "this is rank 0 of 2" in words(found)


def test_an_idle_gpu_without_host_events_has_no_known_cause(read):
    trace = Planted().add("kernel", "a", 0, 10, stream=7).add("kernel", "b", 990, 10, stream=7)
    found = read(trace)
    assert (found.verdict, found.total, found.step.mean) == ("unknown", approx(2e-5), approx(1e-3))
    assert "no host events to say why" in words(found)


def test_a_job_on_a_gpu_that_was_not_recorded_is_not_called_a_cpus(read):
    found = read(Planted().step(0, 0, 100).operator("aten::mm", 0, 50))
    assert (found.verdict, "ProfilerActivity.CUDA" in words(found)) == ("unknown", True)
    assert read(Planted(deviceProperties=[]).operator("aten::mm", 0, 50)).verdict == "cpu"


@given(st.lists(st.tuples(st.integers(5, 900), st.integers(0, 300), st.booleans()), min_size=1))
def test_busy_time_is_the_union_of_the_work(tmp_path_factory, drawn):
    trace = Planted().step(0, 0, 2000)
    for number, (start, length, communicates) in enumerate(drawn):
        trace.launch(2, start, length, ALL_REDUCE if communicates else "k", stream=number)
    found = truelap.read_trace(trace.write(tmp_path_factory.getbasetemp() / "drawn.json"))
    busy = union_length((start, start + length) for start, length, _ in drawn) * 1e-6
    assert found.clock == "host" if not busy else found.total == approx(busy)
    assert not busy or found.total + found.idle == approx(found.step.mean)
