"""Each remedy, through `truelap.apply` and as the lines to paste."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import truelap
from truelap.backends.pytorch import modes
from truelap.features.optimization.pasting import code_for
from truelap.features.optimization.remedies import CATALOGUE, named
from truelap.features.optimization.remedy import Survey
from truelap.features.optimization.treatment import treat_process

SDP = torch.backends.cuda


def flags():
    attention = SDP.flash_sdp_enabled(), SDP.cudnn_sdp_enabled()
    return (
        modes.global_flags(),
        attention,
        torch.is_anomaly_enabled(),
        torch.is_autocast_enabled("cpu"),
    )


@pytest.fixture(autouse=True)
def _flags_restored():
    torch.set_num_threads(2)
    before = modes.global_flags()
    yield
    modes.set_global_flags(before)
    SDP.enable_flash_sdp(True), SDP.enable_cudnn_sdp(True), torch.set_anomaly_enabled(False)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution, self.head, self.seen = nn.Conv2d(3, 4, 3), nn.Linear(4, 2), {}

    def forward(self, x):
        x = self.convolution(x)
        self.seen.update(
            bfloat16=x.dtype == torch.bfloat16,
            float16=x.dtype == torch.float16,
            tf32=torch.get_float32_matmul_precision() == "high",
            channels_last=not x.is_contiguous(),
            one_thread=torch.get_num_threads() == 1,
            cudnn_search=torch.backends.cudnn.benchmark,
            no_cudnn_attention=not SDP.cudnn_sdp_enabled(),
            math_attention=not SDP.flash_sdp_enabled(),
            debug_off=not torch.is_anomaly_enabled(),
            inference_mode=x.is_inference(),
        )
        return self.head(x.mean((2, 3)))


def program():
    torch.manual_seed(0)
    model = Net()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-2)

    def step(x):
        optimizer.zero_grad()
        (loss := (model(x) - 1).square().mean()).backward()
        optimizer.step()
        return loss.detach()

    return {"model": model, "optimizer": optimizer, "step": step}


def train(names, steps=4):
    draw = torch.Generator().manual_seed(0)
    return torch.stack(
        [names["step"](torch.randn(4 + n, 3, 6, 6, generator=draw)) for n in range(steps)]
    )


def note_fusing(names):
    def note(optimizer, *_):
        names["model"].seen["fused_optimizer"] = bool(optimizer.param_groups[0]["fused"])

    names["optimizer"].register_step_pre_hook(note)


SURVEY = {"trains": True, "optimizers": 1, "fusable": 1, "debug_modes": ("anomaly detection",)}
SURVEY |= {"model_names": ("model",), "optimizer_names": ("optimizer",), "cores": 2}
IN_TRAINING = ["tf32", "cudnn-search", "no-cudnn-attention", "math-attention", "one-thread"]
IN_TRAINING += ["debug-off", "bfloat16", "float16", "channels-last", "fused-optimizer"]


@pytest.mark.parametrize(
    "way", ["apply", "pasted", "pasted without names", "pasted in a script", "process"]
)
@pytest.mark.parametrize("remedies", [*IN_TRAINING, "bfloat16 channels-last fused-optimizer"])
def test_each_way_has_just_that_effect_and_trains_alike(remedies, way, monkeypatch):
    plain, own, remedies = program(), program(), remedies.split()
    train(plain, 2), train(own, 2)  # so that the optimizer has state, in the usual layout
    note_fusing(own)
    gc.freeze()  # which hides the optimizer from a search
    torch.set_anomaly_enabled(True)
    expected, before = train(plain), flags()
    monkeypatch.setattr("truelap.features.optimization.applied_run._kept", kept := [])
    survey = Survey("script" in way, **SURVEY)
    if "without" in way:
        survey.model_names, survey.optimizer_names = (None,), (None,)
    if way == "apply":
        own["step"] = truelap.apply(remedies, own["step"])
    elif way == "process":
        truelap.apply(remedies)
    else:
        exec(code_for(named(remedies), survey, None if survey.is_script else "step"), own)
    try:
        losses = train(own)
    finally:
        for patches in kept:
            patches.close()
    effects = {name.replace("_", "-") for name, holds in own["model"].seen.items() if holds}
    assert effects == set(remedies)
    rtol = 0.02 if "16" in "".join(remedies) else 1e-5
    torch.testing.assert_close(losses, expected, rtol=rtol, atol=0)
    assert "pasted" in way or flags() == before


def test_a_callables_lines_leave_all_remedies_to_apply_if_one_needs_it():
    code = code_for(named(["compile", "channels-last"]), Survey(False, **SURVEY), "step")
    assert code == 'import truelap\nstep = truelap.apply(["compile", "channels-last"], step)\n'


def test_a_compiled_model_is_compiled_again_for_its_new_layout():
    class Convolving(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = nn.Conv2d(3, 4, 3)

        def forward(self, images):
            return self.layer(images)

    def backend(graph, inputs):
        strides.extend(each.stride(1) for each in inputs if each.shape == (4, 3, 3, 3))
        return graph

    model, strides = Convolving(), []
    model.forward = torch.compile(model.forward, backend=backend)
    for call in (model, model, *[truelap.apply(["channels-last"], model)] * 3):
        call(torch.randn(2, 3, 8, 8))
    assert strides == [9, 1]


def test_the_callable_leaves_nothing_behind_even_if_it_raises():
    own, before = program(), flags()
    saved = copy.deepcopy(own["optimizer"].state_dict()["param_groups"])
    step = truelap.apply(
        [n for n in IN_TRAINING if n not in ("float16", "math-attention")], own["step"]
    )
    train({"step": step})
    own["optimizer"].register_step_pre_hook(lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        train({"step": step})
    assert (flags(), own["optimizer"].state_dict()["param_groups"]) == (before, saved)
    assert set(vars(own["model"])) == set(vars(Net()))


def test_inference_mode_gives_ordinary_tensors_and_yields_to_training():
    model, x = Net().eval(), torch.randn(2, 3, 6, 6)
    faster = truelap.apply(["inference-mode", "channels-last"], model)
    faster(x)
    assert (faster(x).add_(1).requires_grad, model.seen["inference_mode"]) == (False, True)
    assert faster(x.clone().requires_grad_()).requires_grad
    faster.train()
    faster(x).sum().backward()
    assert all(weight.grad is not None for weight in faster.parameters())


@pytest.mark.parametrize("copied", [copy.deepcopy, lambda it: pickle.loads(pickle.dumps(it))])
def test_a_copy_runs_its_own_weights(copied):
    model, x = nn.Linear(2, 2), torch.ones(2)
    faster = truelap.apply(["bfloat16"], model)
    faster(x), faster(x)
    with treat_process(named(["bfloat16"]), None):
        model(x)
        copies = copied(model), copied(faster)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        assert all(each(x).any() for each in (*copies, *copies))


def test_a_plan_leaves_models_of_other_classes_alone():
    class Metric(Net):
        pass

    with treat_process(named(["bfloat16"]), ["Net"]):
        for model in (models := (Net(), Metric())):
            assert model(torch.randn(2, 3, 6, 6)).dtype == torch.float32
    assert [model.seen["bfloat16"] for model in models] == [True, False]


def test_a_flag_that_the_script_sets_at_its_top_is_overruled():
    with treat_process(named(["no-cudnn-search"]), None):
        torch.backends.cudnn.benchmark = True
        (model := Net())(torch.randn(2, 3, 6, 6))
    assert not model.seen["cudnn_search"]


def test_checkpoints_pass_both_ways(tmp_path):
    save = pytest.importorskip("safetensors.torch")
    plain, treated, resumed = program(), program(), program()
    train(plain)
    with treat_process(named(["channels-last", "fused-optimizer"]), None):
        train(treated, 1)
        for name in ("model", "optimizer"):
            treated[name].load_state_dict(copy.deepcopy(plain[name].state_dict()))
        train(treated)
        save.save_file(treated["model"].state_dict(), tmp_path / "model")
        torch.save(treated["optimizer"].state_dict(), tmp_path / "optimizer")
    train(plain)
    resumed["model"].load_state_dict(save.load_file(tmp_path / "model"))
    resumed["optimizer"].load_state_dict(saved := torch.load(tmp_path / "optimizer"))
    assert saved["param_groups"] == plain["optimizer"].state_dict()["param_groups"]
    assert saved["state"][0]["exp_avg"].is_contiguous()
    torch.testing.assert_close(train(resumed), train(plain))


def test_loss_scaling_keeps_small_gradients_and_skips_an_overflow():
    model, x = nn.Linear(4, 4), torch.ones(1, 4)
    with treat_process(named(["float16"]), None):
        for _ in range(2):
            (model(x).sum() * 1e-8).backward()
        assert model.bias.grad.tolist() == pytest.approx([2e-8] * 4, rel=0.01)
        for _ in range(4):
            (model(x).sum() * 600).backward()
            assert model.bias.grad is None
        (model(x).sum() * 600).backward()
    assert model.bias.grad.tolist() == [600] * 4


@pytest.mark.slow
def test_workers_keep_the_order_of_every_epoch():
    def epochs():
        torch.manual_seed(0)
        loader = DataLoader(range(12), 3, shuffle=True)
        return loader.num_workers, [[batch.tolist() for batch in loader] for _ in range(2)]

    with treat_process(named(["loader-workers"]), None):
        workers, order = epochs()
    assert (workers >= 2, order) == (True, epochs()[1])


def test_copies_that_stay_on_the_host_are_left_alone():
    x, method = torch.ones(3), torch.Tensor.to
    with treat_process(named(["overlapped-copies"]), None):
        assert (x.to("cpu") is x, x.to(torch.int8).dtype, torch.Tensor.to) == (
            True,
            torch.int8,
            method,
        )


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ((["bfloat61"], int), ValueError, "did you mean 'bfloat16'"),
        ((["os.system"], int), ValueError, "there are debug-off"),
        ((["compile", "compile-graphs"], int), ValueError, "exclude each other"),
        (("tf32", int), TypeError, "a list of names"),
        ((int, ["tf32"]), TypeError, "a list of names"),
        ((["tf32"], 3), TypeError, "must be callable"),
        ((["cuda-graph"],), ValueError, "whole script"),
    ],
)
def test_bad_input(arguments, error, words):
    with pytest.raises(error, match=words):
        truelap.apply(*arguments)


def test_names_are_never_changed_as_plans_hold_them():
    assert set(CATALOGUE) >= {
        *("debug-off", "loader-workers", "pinned-memory", "overlapped-copies", "tf32"),
        *("cudnn-search", "no-cudnn-search", "no-cudnn-attention", "efficient-attention"),
        *("math-attention", "all-threads", "half-threads", "one-thread", "static-cache"),
        *("compile", "compile-graphs", "compile-autotune", "bfloat16", "float16"),
        *("channels-last", "fused-optimizer", "inference-mode", "cuda-graph"),
    }


@pytest.mark.parametrize("way", ["apply", "pasted"])
def test_a_callables_checkpoints_pass_both_ways(way):
    plain, own, resumed, names = (
        program(),
        program(),
        program(),
        ["channels-last", "fused-optimizer"],
    )
    if way == "apply":
        own["step"] = truelap.apply(names, own["step"])
    else:
        exec(code_for(named(names), Survey(False, **SURVEY), "step"), own)
    train(plain), train(own, 3)
    for source, target in ((plain, own), (own, resumed)):
        for name in ("model", "optimizer"):
            target[name].load_state_dict(copy.deepcopy(source[name].state_dict()))
        torch.testing.assert_close(train(target), train(source))


def test_a_layer_that_is_unfrozen_gets_its_momentum():
    def run(names):
        model = program()["model"]
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9)
        step = lambda x: (optimizer.zero_grad(), model(x).sum().backward(), optimizer.step())  # noqa: E731
        step = truelap.apply(names, step)
        for number in range(6):
            model.convolution.requires_grad_(number > 2)
            step(torch.ones(1, 3, 4, 4))
        return model.state_dict()

    torch.testing.assert_close(run(["fused-optimizer"]), run([]))


def test_attributes_and_methods_reach_the_module():
    faster = truelap.apply(["bfloat16"], model := Net())
    faster.temperature = 2
    assert (faster.eval() is faster, model.training, model.temperature) == (True, False, 2)
