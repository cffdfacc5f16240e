"""The remedies that need a GPU, and `optimize` on one."""

from types import SimpleNamespace

import pytest
import torch
from torch import nn

import truelap
from benchmarks import fragile_programs, proofs
from tests.features.optimization.test_graphed_call import (  # noqa: F401
    test_a_backward_pass_that_a_graph_cannot_give_is_an_error,
    test_a_failed_capture_loses_no_step,
    test_a_models_two_passes_in_a_script,
    test_a_scheduler_inside_keeps_the_step_from_being_captured,
    test_a_scheduler_outside_and_other_shapes,
    test_a_steps_model_is_captured_only_once,
    test_a_weight_that_is_no_parameter_keeps_its_gradient,
    test_fragile_programs,
    test_inference_keeps_earlier_results_and_changes_arguments_in_place,
    test_tokens_from_a_graph,
    test_training,
)
from tests.features.optimization.test_graphed_state import (  # noqa: F401
    test_a_backward_hook_goes_on_firing,
    test_a_failed_capture_leaves_the_state_as_it_was,
    test_a_gradient_that_one_step_leaves_is_added_to_in_the_next,
    test_a_weight_that_is_a_result_gets_its_gradient,
    test_threads_get_their_own_answers,
    test_what_the_first_call_leaves_out_is_still_followed,
)
from tests.helpers import ROOT, run_truelap
from truelap.features.optimization import remedies
from truelap.features.optimization.treatment import treat_process


@pytest.fixture
def graphs(monkeypatch):
    """Real graphs for the imported tests."""
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda g: (replays.append(1), replay(g)))
    return SimpleNamespace(device="cuda", replays=replays)


def test_a_spoilt_context_fails_only_its_trial():
    model = nn.Embedding(4, 4).cuda()

    def call(x):  # under TF32 it indexes out of range, which ends a CUDA context
        return model(x + 9 * (torch.get_float32_matmul_precision() == "high")) @ model.weight

    found = proofs.verdicts(call, (torch.arange(4).cuda(),), ["tf32", "bfloat16"])
    assert ("CUDA" in found["tf32"].reason, found["bfloat16"].ok) == (True, True), found


def test_a_launch_bound_step_becomes_a_graph(monkeypatch):
    kept = {n: remedies.CATALOGUE[n] for n in ("fused-optimizer", "cuda-graph")}
    monkeypatch.setattr(remedies, "CATALOGUE", kept)
    step, arguments = fragile_programs.transformer("cuda")
    o = truelap.optimize(step, *arguments(0))
    assert (o.remedies, o.speedup.median > 2) == (tuple(kept), True), o
    assert o.retiming.memory_after


def test_compiled_graphs_do_not_overwrite_earlier_results():
    model, batches = nn.Linear(8, 8).cuda().eval(), torch.randn(6, 4, 8).cuda()
    faster = truelap.apply(["compile-graphs", "inference-mode"], model)
    torch.testing.assert_close([faster(x).detach() for x in batches], list(model(batches).detach()))


@pytest.mark.parametrize("size", [1 << 10, 1 << 22])
def test_an_overlapped_copy_does_not_wait_for_earlier_kernels(size, spin):
    source = torch.zeros(size)
    with treat_process(remedies.named(["overlapped-copies"]), None):
        source.cuda(), source.cuda()
        torch.cuda.synchronize()
        spin(500_000)
        copies = [source.fill_(1).cuda(), source.fill_(2).to("cuda")]
        assert not torch.cuda.current_stream().query()
    assert [copy.mean().item() for copy in copies] == [1, 2]


def test_a_script_and_its_plan(tmp_path):
    script, plan = ROOT / "examples" / "plain_training.py", tmp_path / "plan.json"
    status, out, err = run_truelap("optimize", "--budget", "150s", "-o", plan, script)
    assert (status, bool(truelap.load(plan)[0].remedies)) == (0, True), out + err
    status, out, err = run_truelap("run", "--apply", plan, script)
    assert (status, out.startswith("last loss")) == (0, True), err
