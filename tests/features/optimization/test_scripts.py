"""`truelap optimize` and `truelap run --apply`. Each trial starts Python anew, so these are few."""

import json
import textwrap
from dataclasses import replace
from pathlib import Path

import pytest
import torch

import truelap
from tests.helpers import DATA, run_truelap, survivors, words
from truelap.cli import main
from truelap.features.optimization import investigation, remedies
from truelap.features.optimization.proof.judging import ROUNDING, judge
from truelap.features.optimization.trials.launching import ScriptProcess
from truelap.features.optimization.trials.orders import Order

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def script(code, name="train.py"):
    Path(name).write_text(textwrap.dedent(code))
    return name


def run_script(words, order, timeout):
    with ScriptProcess(words, None) as process:
        return process.run(order, timeout)


def plan(*names, **more):
    (saved,) = truelap.load(DATA / "v1-optimize.json")
    replace(saved, name="train.py", remedies=names, **more).save("plan.json")
    return "plan.json"


# It has no optimizer, since making one takes PyTorch seconds.
WRITES_FILES = """
    import logging, os, shutil, sqlite3, sys, time, numpy, safetensors.torch, torch
    from torch import save
    assert os.environ.get("WANDB_MODE") == "disabled" or sys.argv[1:] == ["for real"]
    shutil.rmtree("runs")
    os.makedirs("runs/new")
    logging.basicConfig(filename="train.log", level="INFO")
    model = torch.nn.Linear(16, 16)
    for step in range(30):
        y = model(torch.randn(4, 16))
        y.square().mean().backward()
        with torch.no_grad():
            model.weight -= 0.01 * model.weight.grad
        model.zero_grad()
        time.sleep(0.001 if (y == y.bfloat16()).all() else 0.03)
        logging.info("step")
        if step < 2:
            save(model.state_dict(), "last.pt")
            safetensors.torch.save_file(model.state_dict(), "last.safetensors")
            numpy.save("losses.npy", [step])
            sqlite3.connect("log.db").execute(f"create table t{step} (a)")
            assert {*torch.load("last.pt")} == {*safetensors.torch.load_file("last.safetensors")}
    print("in bfloat16:", bool((y == y.bfloat16()).all()))
"""


def test_from_a_script_to_a_plan_to_a_run(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(remedies, "CATALOGUE", {"bfloat16": remedies.CATALOGUE["bfloat16"]})
    for name, value in (("_LONGEST_WINDOW", 0.03), ("_USUAL_PAIRS", 3), ("_WIDE", 3)):
        monkeypatch.setattr(investigation, name, value)
    monkeypatch.setattr(investigation, "_WORTH_REPEATING", 1e9)
    Path("runs").mkdir()
    for name in ("runs/old", "last.pt", "last.safetensors", "losses.npy", "train.log"):
        Path(name).write_text("precious")
    Path("log.db").touch()
    name = script(WRITES_FILES)
    before = {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}
    monkeypatch.setenv("MARKER", str(tmp_path))
    assert main(["optimize", "--budget", "10m", "-o", "plan.json", name]) == 0
    (found,) = truelap.load("plan.json")
    Path("plan.json").rename(plan_file := tmp_path.with_suffix(".json"))
    assert {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")} == before
    assert (found.remedies, found.models, survivors(tmp_path)) == (("bfloat16",), ("Linear",), [])
    assert "time.sleep" in found.advice[0].place
    assert "batches, outputs, losses, gradients, updates" in words(capsys.readouterr().out)
    assert "model.forward = autocast(model.forward)" in found.code

    status, out, err = run_truelap("run", "--apply", plan_file, "-o", "run.json", name, "for real")
    assert (status, out) == (0, "in bfloat16: True\n"), err
    assert (truelap.load("run.json")[0].remedies, Path("runs/old").exists()) == (
        ("bfloat16",),
        False,
    )


def ruling(name, *names, precision="bfloat16"):
    order = Order(models=None)
    original = run_script([name], replace(order, surveys=True), 200)
    order = replace(order, tokens=original.tokens)
    nudged = run_script([name], replace(order, nudge=ROUNDING[precision]), 200)
    version = run_script([name], replace(order, remedies=names), 200)
    assert original.is_complete
    return (
        original,
        version,
        judge(original.steps, nudged.steps, version.steps, ROUNDING[precision]),
    )


def test_workers_that_would_change_the_data_are_refused():
    name = script("""
        import numpy, torch
        class Noisy(torch.utils.data.Dataset):
            def __len__(self): return 99
            def __init__(self): self.visits = numpy.zeros(99)
            def __getitem__(self, i):
                self.visits[i] += 1
                return torch.randn(4) + i
        model = torch.nn.Linear(4, 4)
        for x in torch.utils.data.DataLoader(Noisy(), 4): model(x)
    """)
    original, _, found = ruling(name, "loader-workers", precision="float32")
    assert "is other data" in found.fault
    assert "changes as it is read" in remedies.CATALOGUE["loader-workers"].obstacle(original.survey)


def test_two_models_and_two_optimizers():
    name = script("""
        import torch
        from torch import nn
        G = nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 16))
        D = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 1))
        for_g, for_d = torch.optim.Adam(G.parameters()), torch.optim.SGD(D.parameters(), 0.1)
        for step in range(99):
            fake = G(torch.randn(32, 8))
            for_d.zero_grad()
            (D(torch.randn(32, 16) + 1) - D(fake.detach())).sigmoid().mean().backward()
            for_d.step()
            for_g.zero_grad()
            D(fake).sigmoid().mean().backward()
            for_g.step()
    """)
    original, _, found = ruling(name, "bfloat16", "fused-optimizer")
    survey = original.survey
    assert (found.fault, survey.model_names, survey.optimizer_names) == (
        None,
        ("G", "D"),
        ("for_d", "for_g"),
    )


def test_generation_is_checked_on_the_originals_tokens():
    pytest.importorskip("transformers")
    name = script("""
        import torch
        from transformers import LlamaConfig, LlamaForCausalLM
        sizes = dict(hidden_size=32, intermediate_size=32, num_attention_heads=2, vocab_size=99)
        model = LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes)).eval()
        def check(module, args, options):
            assert "StaticCache" in [type(value).__name__ for value in options.values()]
        model.register_forward_pre_hook(check, with_kwargs=True)
        for length in (9, 5, 12):
            ids = torch.randint(5, 99, (1, length))
            out = model.generate(ids, max_new_tokens=6, min_new_tokens=6, pad_token_id=0)
            assert out[0, length:].tolist() == [7] * 6
    """)
    order = Order(("static-cache",), tokens={number: [7] for number in range(16)})
    run = run_script([name], order, 200)
    assert (run.is_complete, run.survey.generates, len(run.steps)) == (True, True, 16)
    assert [name for _, name in run.steps[7] if "logits" in name] == [
        "the vector of logits for token 8"
    ]


FRAMEWORKS = {
    "lightning": """
        import lightning, torch
        from torch.utils.data import DataLoader
        class Net(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Conv2d(3, 4, 3)
            def forward(self, x): return self.layer(x)
            def training_step(self, x, _):
                assert not self.layer.weight.is_contiguous()
                return self(x).square().mean()
            def validation_step(self, x, _): self(x)
            def configure_optimizers(self): return torch.optim.Adam(self.parameters())
        loader = DataLoader(torch.randn(4, 3, 5, 5), 2)
        lightning.Trainer(max_epochs=9, default_root_dir="out").fit(Net(), loader, loader)
    """,
    "transformers": """
        import torch
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        model = GPT2LMHeadModel(GPT2Config(n_layer=1, n_embd=8, n_head=2, vocab_size=9))
        data = [{"input_ids": x, "labels": x} for x in torch.randint(9, (400, 4))]
        arguments = TrainingArguments("out", save_steps=1, save_total_limit=1, report_to=[])
        Trainer(model, arguments, train_dataset=data).train()
    """,
}


@pytest.mark.parametrize("framework", FRAMEWORKS)
def test_frameworks_are_followed_and_their_checkpoints_kept(framework):
    pytest.importorskip(framework)
    (kept := Path("out/checkpoint-1/model.safetensors")).parent.mkdir(parents=True)
    kept.write_text("precious")
    order = Order(("bfloat16", "channels-last", "fused-optimizer"))
    run = run_script([script(FRAMEWORKS[framework])], order, 200)
    kinds = {kind.name for kind, _ in run.steps[-1]}
    assert (len(run.steps), kinds >= {"BATCH", "RESULT", "GRADIENT", "UPDATE"}) == (5, True)
    assert (kept.read_text(), len(list(Path("out").rglob("*")))) == ("precious", 2)


def test_a_plan_under_torchrun():
    name = script("""
        import torch
        torch.distributed.init_process_group("gloo")
        torch.manual_seed(0)
        inner = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.Conv2d(4, 4, 3))
        inner[0].register_forward_hook(lambda layer, x, y: seen.add((y.dtype, y.is_contiguous())))
        model, seen = torch.nn.parallel.DistributedDataParallel(inner), set()
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(6):
            optimizer.zero_grad()
            model(torch.randn(2, 3, 8, 8) + torch.distributed.get_rank()).square().mean().backward()
            optimizer.step()
        assert seen == {(torch.bfloat16, False)}
        torch.save(inner.state_dict(), f"rank{torch.distributed.get_rank()}")
        torch.distributed.destroy_process_group()
    """)
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    applied = plan("bfloat16", "channels-last", "fused-optimizer", models=("Sequential",))
    status, _, err = run_truelap(
        "run",
        "--apply",
        applied,
        *launcher,
        "--nproc-per-node=2",
        name,
        env={"GLOO_SOCKET_IFNAME": "lo"},
    )
    assert (status, "Warning" in err) == (0, False), err
    torch.testing.assert_close(torch.load("rank0"), torch.load("rank1"), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("code", "message"),
    [
        ("raise KeyError('lr')", "cannot be optimized: KeyError: 'lr'"),
        ("import torch\nm = torch.nn.Linear(1, 1)\nm(m.bias), m(m.bias), 1 / 0", "ZeroDivision"),
        ("print('hello')", "no loop called a PyTorch module"),
        (
            "import torch\nm = torch.nn.Linear(1, 1)\nfor _ in range(4): m(m.bias)",
            "needs at least 8",
        ),
    ],
)
def test_a_script_that_cannot_be_optimized_keeps_the_old_plan(code, message, capsys):
    before = Path(plan("tf32")).read_bytes()
    assert main(["optimize", "-o", "plan.json", script(code)]) == 1
    assert (message in words(capsys.readouterr().err), Path("plan.json").read_bytes()) == (
        True,
        before,
    )


def test_a_file_saved_while_the_script_runs_names_the_remedies():
    name = script("""
        import os, shutil, time, torch
        model = torch.nn.Linear(2, 2)
        while not os.path.exists("run.json"):
            model(torch.ones(2)).sum().backward()
            time.sleep(0.01)
        shutil.copy("run.json", "interim.json")
    """)
    assert run_truelap("run", "--apply", plan("bfloat16"), "-o", "run.json", name)[0] == 0
    (interim,) = truelap.load("interim.json")
    assert (interim.running, interim.remedies) == (True, ("bfloat16",))


def test_bad_plans_start_nothing(capsys):
    name = script("open('started', 'w')")

    def complaint(*flags):
        assert main(["run", *map(str, flags), name]) == 2
        return words(capsys.readouterr().err)

    assert "no remedy named 'os.system'" in complaint("--apply", plan("os.system"))
    assert "whole script" in complaint("--apply", plan("cuda-graph"))
    assert "named twice" in complaint("--apply", plan("tf32"), "-o", "plan.json")
    assert "holds no plan" in complaint("--apply", DATA / "v1-bench.json")
    assert "No such file" in complaint("--apply", "absent.json")
    assert not Path("started").exists()


def test_a_plans_code_is_never_run():
    name = script("import torch; print(torch.is_anomaly_enabled())")
    applied = plan("debug-off", code="open('started', 'w')")
    assert json.loads(Path(applied).read_text())["results"][0]["code"]
    assert run_truelap("run", "--apply", applied, name)[:2] == (
        0,
        f"{torch.is_anomaly_enabled()}\n",
    )
    assert not Path("started").exists()
