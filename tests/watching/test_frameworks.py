"""torch.compile, Lightning, Accelerate and Trainer, on the GPU where there is one."""

import time
import warnings
from contextlib import nullcontext

import pytest
import torch
from torch import nn

import truelap
from tests.helpers import codes
from tests.watching.planted import Model, loader

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


class Block(nn.Module):
    def __init__(self, breaks=False):
        super().__init__()
        self.layer, self.breaks = nn.Linear(2, 2), breaks

    def forward(self, x):
        with truelap.lap("layer"):
            x = self.layer(x.to(DEVICE))
        if self.breaks:
            torch._dynamo.graph_break()
        return x.relu()


def whole_step(model, optimizer, compile):
    @compile
    def step(x):
        loss = model(x).sum()
        loss.backward()
        optimizer.step()
        return loss

    return step


def in_parts(prepare, update=lambda step, compile: step):
    def make(model, optimizer, compile):
        forward, stepper = prepare(model, compile), update(optimizer.step, compile)

        def step(x):
            loss = forward(x).sum()
            loss.backward()
            stepper()
            return loss

        return step

    return make


def in_place(model, compile):
    model.compile(**compile.options)
    return model


def with_break(model, compile):
    model[0].breaks = True
    return compile(model)


def with_hook(model, compile):
    model[0].register_forward_hook(lambda module, args, out: out * 2)
    return compile(model)


FORMS = {
    "module": in_parts(lambda model, compile: compile(model)),
    "fullgraph": in_parts(lambda model, compile: compile(model, fullgraph=True)),
    "in place": in_parts(in_place),
    "function": in_parts(lambda model, compile: compile(lambda x: model(x), fullgraph=True)),
    "blocks": in_parts(lambda model, compile: nn.Sequential(*map(compile, model))),
    "break": in_parts(with_break),
    "hook": in_parts(with_hook),
    "optimizer": in_parts(lambda model, _: model, lambda step, compile: compile(lambda: step())),
    "its step": in_parts(lambda model, _: model, lambda step, compile: compile(step)),
    "whole step": whole_step,
}


@pytest.mark.skipif(torch.__version__ < "2.6", reason="watching compiled code needs PyTorch 2.6")
@pytest.mark.parametrize("form", FORMS)
def test_compiled_code_is_compiled_as_it_would_be(form, monkeypatch):
    monkeypatch.setattr("truelap.watching.hooks.training_loop.has_accelerator", lambda: True)

    def train(watch, warm=0):
        torch._dynamo.reset()
        (counters := torch._dynamo.utils.counters).clear()
        torch.manual_seed(0)
        graphs, model = [], nn.Sequential(Block(), Block()).to(DEVICE)

        def compile(code, **options):
            return torch.compile(code, **compile.options, **options)

        compile.options = {"backend": lambda g, _: graphs.append(len(g.graph.nodes)) or g.forward}
        step = FORMS[form](model, torch.optim.SGD(model.parameters(), 0.01), compile)
        losses = [step(x).item() for x in loader(warm)]
        with watch:
            losses += [step(x).item() for x in loader(8)]
        losses += [step(x).item() for x in loader(warm)]
        return losses, graphs, sum(counters["graph_break"].values()), counters["frames"]["total"]

    train(nullcontext())  # PyTorch's own first-time set-up can give Dynamo a frame more
    # Dynamo guards the call of a module with hooks, so it compiles again as a watch begins.
    for warm in (0, 2) if form != "hook" else (0,):
        assert train(w := truelap.watch(), warm) == train(nullcontext(), warm)
        assert (w.result.steps, w.result.updates) == (8, 8)
        assert all(w.result.phases[phase] for phase in ("forward", "backward", "optimizer"))
        assert "watch-failed" not in codes(w.result)


def test_models_can_still_be_traced_exported_and_saved(tmp_path):
    model, x = nn.Sequential(nn.Linear(2, 2), nn.ReLU()), torch.ones(3, 2)
    with truelap.watch() as w, warnings.catch_warnings():
        warnings.simplefilter("error", torch.jit.TracerWarning)
        size = ({0: torch.export.Dim("size")},)
        exported = torch.export.export(model, (x,), dynamic_shapes=size).module()
        torch.save(model, tmp_path / "model")
        made = torch.fx.symbolic_trace(model), torch.jit.trace(model, x), torch.jit.script(model)
        for other in (*made, exported):
            assert torch.equal(other(x[:2]), model(x[:2]))
    assert "watch-failed" not in codes(w.result)


def check(run, steps, updates):
    """10 ms were planted in loading, 20 in forward, and 30 elsewhere."""
    assert (run.steps, run.updates) == (steps, updates)
    for phase, planted in {"data": 0.01, "forward": 0.02, "other": 0.03}.items():
        assert 0.7 * planted < run.phases[phase] < planted + 0.025, run
    assert run.phases["optimizer"] < 0.02
    assert "sleep(0.03)" in f"{run.lines[0].place} {run.lines[0].inside}"


def slow_loader(batches):
    return loader(batches, lambda: time.sleep(0.01))


def test_lightning(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Lit(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = Model(lambda: time.sleep(0.02))

        def training_step(self, x):
            time.sleep(0.03)
            return self.model(x)

        def validation_step(self, x):
            self.model(x)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 1e-3)

    trainer = lightning.Trainer(
        max_epochs=2,
        devices=1,
        accumulate_grad_batches=2,
        default_root_dir=tmp_path,
        logger=False,
        enable_progress_bar=False,
    )
    with truelap.watch() as w:
        trainer.fit(Lit(), slow_loader(10), loader(3))
    check(w.result, 20, 10)
    assert w.result.apart["validation"].count == 2 + 2 * 3


def test_accelerate():
    accelerator = pytest.importorskip("accelerate").Accelerator(gradient_accumulation_steps=2)
    model = Model(lambda: time.sleep(0.02))
    model, optimizer, batches = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), 1e-3), slow_loader(10)
    )
    with truelap.watch() as w:
        for _ in range(2):
            for x in batches:
                with accelerator.accumulate(model):
                    accelerator.backward(model(x))
                    optimizer.step()
                time.sleep(0.03)
    check(w.result, 20, 10)


def test_hugging_face_trainer(tmp_path):
    transformers = pytest.importorskip("transformers")

    class Texts(torch.utils.data.Dataset):
        def __len__(self):
            return 12

        def __getitem__(self, index):
            time.sleep(0.01)
            return {"input_ids": torch.arange(4), "labels": torch.arange(4)}

    class Trainer(transformers.Trainer):
        def training_step(self, *args, **kwargs):
            time.sleep(0.03)
            return super().training_step(*args, **kwargs)

    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
    )
    model.lm_head.register_forward_hook(lambda *_: time.sleep(0.02))
    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=1,
        gradient_accumulation_steps=3,
        num_train_epochs=2,
        save_strategy="no",
        report_to=[],
    )
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    with truelap.watch() as w:
        Trainer(model, arguments, train_dataset=Texts()).train()
    torch.set_num_threads(threads)
    check(w.result, 24, 8)
    assert "`time.sleep(0.03)`" in w.result.lines[0].place  # and not the line that calls train()
