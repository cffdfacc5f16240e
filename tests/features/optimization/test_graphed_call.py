"""A graphed call does what the plain call does, whatever its caller does in between.

Without a GPU the graph is simulated. tests/gpu runs the same tests on real graphs.
"""

import copy
import random
import warnings
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import truelap
from benchmarks import fragile_programs
from tests.features.optimization import simulated_graph
from truelap.features.optimization import remedies
from truelap.features.optimization.graphing.graphed_call import NoGraphWarning
from truelap.features.optimization.treatment import treat_process


@pytest.fixture
def graphs(monkeypatch):
    return SimpleNamespace(device="cpu", replays=simulated_graph.install(monkeypatch))


def both_ways(program, graphs):
    """Run `program(wrap, device)` plainly and with a graph, and compare what it returns."""
    seen = []
    for names in ([], ["inference-mode", "cuda-graph"]):
        torch.manual_seed(0)
        random.seed(0)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", NoGraphWarning)
            seen.append(program(lambda fn, names=names: truelap.apply(names, fn), graphs.device))
    torch.testing.assert_close(seen[1], seen[0], rtol=1e-3, atol=1e-4)
    return " ".join(str(each.message) for each in caught)


def trainer(device, zeroes="first", kind=torch.optim.AdamW):
    model = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)
    own = SimpleNamespace(model=model, optimizer=kind(model.parameters(), 1e-2), weight=1.0)

    def step(x):
        if zeroes == "first":
            own.optimizer.zero_grad()
        loss = model(x).square().mean() * own.weight
        loss.backward()
        own.optimizer.step()
        if zeroes in ("last", "in place"):
            own.optimizer.zero_grad(set_to_none=zeroes == "last")
        return loss

    own.step, own.batch = step, lambda rows=4: torch.randn(rows, 8).to(device)
    return own


BETWEEN_CALLS = {
    "nothing": lambda own: None,
    "a new rate": lambda own: own.optimizer.param_groups[0].update(lr=0.1),
    "a new decay": lambda own: own.optimizer.param_groups[0].update(weight_decay=5.0),
    "a number that the step reads": lambda own: setattr(own, "weight", -3.0),
    "zero_grad": lambda own: own.optimizer.zero_grad(),
    "a plain call": lambda own: own.step(own.batch()),
    "a frozen layer": lambda own: own.model[0].requires_grad_(False),
    "new memory": lambda own: setattr(own.model[0].weight, "data", own.model[0].weight.data * 2),
    "a hook": lambda own: own.model[0].register_forward_hook(lambda m, x, y: y * 2),
    "a hook on a weight": lambda own: own.model[0].weight.register_hook(lambda grad: -grad),
    "a hook on the optimizer": lambda own: own.optimizer.register_step_post_hook(
        lambda *_: own.model[0].weight.data.mul_(0.5)
    ),
    "another layer": lambda own: own.model.__setitem__(1, nn.Sigmoid()),
    "loaded state": lambda own: own.optimizer.load_state_dict(_scaled(own.optimizer.state_dict())),
}


def _scaled(saved):
    state = {key: {k: v * 2 for k, v in own.items()} for key, own in saved["state"].items()}
    return {**saved, "state": state}


@pytest.mark.parametrize("zeroes", ["first", "last", "in place", "never"])
@pytest.mark.parametrize("change", BETWEEN_CALLS)
def test_training(change, zeroes, graphs):
    def program(wrap, device):
        own, losses = trainer(device, zeroes), []
        step = wrap(own.step)
        for number in range(14):
            losses.append(step(own.batch()).detach())
            if number == 6:
                BETWEEN_CALLS[change](own)
        return losses, [(p.detach(), p.grad) for p in own.model.parameters()]

    assert both_ways(program, graphs) == ""
    assert len(graphs.replays) >= 8


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_a_scheduler_outside_and_other_shapes(kind, graphs):
    def program(wrap, device):
        own, losses = trainer(device, kind=kind), []
        step, schedule = wrap(own.step), torch.optim.lr_scheduler.ExponentialLR(own.optimizer, 0.9)
        for number in range(24):
            losses.append(step(own.batch(3 if number % 4 == 3 else 4)).detach())
            schedule.step()
        return losses, own.optimizer.param_groups[0]["lr"], own.model.state_dict()

    assert both_ways(program, graphs) == ""
    assert len(graphs.replays) >= 18


def test_a_scheduler_inside_keeps_the_step_from_being_captured(graphs):
    def program(wrap, device):
        own = trainer(device)
        schedule = torch.optim.lr_scheduler.ExponentialLR(own.optimizer, 0.5)
        step = wrap(lambda x: (own.step(x), schedule.step())[0])
        return [step(own.batch()).detach() for _ in range(8)], schedule.get_last_lr()

    assert "changes Python state" in both_ways(program, graphs)
    assert not graphs.replays


def test_inference_keeps_earlier_results_and_changes_arguments_in_place(graphs):
    def program(wrap, device):
        model = nn.Linear(8, 8).to(device).eval()
        call = wrap(lambda batch, scale=1: {"y": model(batch["x"].mul_(2)) * scale})
        batches = [{"x": torch.randn(4, 8).to(device)} for _ in range(12)]
        return [
            call(batch, scale=1 + n // 6)["y"].detach() for n, batch in enumerate(batches)
        ], batches

    assert both_ways(program, graphs) == ""
    assert len(graphs.replays) >= 6


@pytest.mark.parametrize(
    ("name", "reason"),
    [("branching", "random numbers"), ("side_effects", "changes Python"), ("changing_shapes", "")],
)
def test_fragile_programs(name, reason, graphs):
    def program(wrap, device):
        fn, arguments = getattr(fragile_programs, name)(device)
        fn = wrap(fn)
        return [fn(*arguments(number)).detach() for number in range(30)]

    assert reason in both_ways(program, graphs)
    assert bool(graphs.replays) == (not reason)


class Branches(nn.Module):
    """Tied weights, a buffer, an unused weight, and several kinds of result."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.unused = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 8)
        self.second.weight, self.norm = self.first.weight, nn.LayerNorm(8)
        self.register_buffer("seen", torch.zeros(8))

    def forward(self, x):
        self.seen.add_(x.mean(0))
        hidden = self.norm(self.first(x)).tanh()
        return {"y": self.second(hidden), "hidden": hidden, "mean": x.mean()}


def _loss(model, x, key="y"):
    return model(x)[key].square().mean()


def _no_gradients(model, x, number):
    with torch.no_grad():
        loss = _loss(model, x)
    return (_loss(model, x) * loss).backward()


LOOPS = {
    "plain": lambda model, x, n: _loss(model, x).backward(),
    "accumulating": lambda model, x, n: [_loss(model, x * k).backward() for k in (1, 2)],
    "two calls before one backward": lambda m, x, n: (_loss(m, x) - _loss(m, x * 2) / 2).backward(),
    "a result that is used at times": lambda m, x, n: sum(
        t.square().mean() for k, t in m(x).items() if k == "y" or n % 3 == 0
    ).backward(),
    "a call without a backward": lambda m, x, n: (m(x * 2), _loss(m, x).backward()),
    "an evaluation in between": _no_gradients,
    "a short batch": lambda model, x, n: _loss(model, x[: 4 - (n % 4 == 3)]).backward(),
    "a checkpoint at times": lambda m, x, n: (
        (checkpoint(m, x, use_reentrant=False) if n % 4 == 3 else m(x))["y"].sum().backward()
    ),
}


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("loop", LOOPS)
def test_a_models_two_passes_in_a_script(loop, in_place, graphs):
    def run(names):
        torch.manual_seed(0)
        model, kept = Branches().to(graphs.device), []
        model.norm.weight.register_hook(lambda gradient: gradient * 3)
        optimizer = torch.optim.SGD(model.parameters(), 0.05, weight_decay=0.1)
        with treat_process(remedies.named(names), None):
            for number in range(16):
                optimizer.zero_grad(set_to_none=not in_place)
                LOOPS[loop](model, torch.randn(4, 8).to(graphs.device), number)
                optimizer.step()
                kept.append([weight.grad for weight in model.parameters()])
        return kept, model.state_dict()

    torch.testing.assert_close(run(["model-graphs"]), run([]), rtol=1e-3, atol=1e-4)
    assert len(graphs.replays) >= 16


def test_a_steps_model_is_captured_only_once(graphs):
    model, x = nn.Linear(8, 8).to(graphs.device), torch.randn(4, 8).to(graphs.device)
    faster = truelap.apply(["model-graphs"], lambda: model(x).sum().backward())
    for _ in range(13):
        faster()
    assert len(graphs.replays) == 2 * 10  # both passes, after three ordinary calls


@pytest.mark.parametrize("name", ["cuda-graph", "model-graphs"])
@pytest.mark.parametrize("misuse", ["twice", "create_graph"])
def test_a_backward_pass_that_a_graph_cannot_give_is_an_error(name, misuse, graphs):
    model, x = nn.Linear(8, 8).to(graphs.device), torch.randn(4, 8).to(graphs.device)
    faster = truelap.apply([name], model)
    for _ in range(5):
        faster(x).sum().backward()
    loss = faster(x).sum()
    if misuse == "twice":
        loss.backward(retain_graph=True)
    with pytest.raises(RuntimeError, match="one backward pass for each call"):
        torch.autograd.grad(loss, model.weight, create_graph=misuse == "create_graph")


def test_a_weight_that_is_no_parameter_keeps_its_gradient(graphs):
    def program(wrap, device):
        model, scale = nn.Linear(8, 8).to(device), torch.ones(8, device=device).requires_grad_()
        call = wrap(lambda x: model(x) * scale)
        for _ in range(8):
            call(torch.randn(4, 8).to(device)).sum().backward()
        return scale.grad, model.weight.grad

    assert "not one of the model's parameters" in both_ways(program, graphs)


def test_tokens_from_a_graph(graphs):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=2, vocab_size=50)
    torch.manual_seed(0)
    model = transformers.LlamaForCausalLM(config).to(graphs.device).eval()
    model.generation_config.compile_config = transformers.CompileConfig()
    model.generation_config.compile_config._compile_all_devices = True
    shapes = [(1, 9), (1, 4), (2, 5), (2, 1100), (2, 7)]
    prompts = [torch.randint(5, 50, shape).to(graphs.device) for shape in shapes]

    def answers():
        options = {"max_new_tokens": 10, "min_new_tokens": 10, "pad_token_id": 0}
        return [model.generate(ids, **options).tolist() for ids in prompts]

    expected = answers()
    with treat_process(remedies.named(["token-graph"]), None):
        assert answers() == expected
    assert len(graphs.replays) == 5 * 9 - 3 * 2  # each of three caches takes two tokens to warm up
    assert copy.deepcopy(model).generate(prompts[0], max_new_tokens=1).shape == (1, 10)


def test_a_failed_capture_loses_no_step(graphs):
    def program(wrap, device):
        own = trainer(device)
        step = wrap(lambda x: own.step(x).item())
        return [step(own.batch()) for _ in range(8)]

    assert "cannot be captured" in both_ways(program, graphs)
