from pathlib import Path

import pytest
from pytest import approx

import truelap
from tests.helpers import run_truelap

pytestmark = pytest.mark.slow

MODEL = """
import os, sys, time, torch
from torch import nn

class Slow(nn.Module):
    def forward(self, x):
        time.sleep(float(os.environ.get("NAP", 0.03)))
        return x

model = nn.Sequential(nn.Linear(8, 8), Slow(), nn.Linear(8, 1))
data = torch.utils.data.DataLoader(torch.ones(4000, 8), 4)
"""
LOOP = """
optimizer = torch.optim.Adam(model.parameters())
for step, x in enumerate(data):
    model(x).sum().backward()
    if step % {every} == 0:
        optimizer.step()
        optimizer.zero_grad()
    if step == {last}:
        break
print("finished")
"""
LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = model
    def training_step(self, x):
        return self.net(x).sum()
    def validation_step(self, x):
        self.net(x)
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
trainer = lightning.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
trainer.fit(Task(), data, data)
"""
TRAINER = """
import transformers
class Task(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = model
    def forward(self, x):
        return {"loss": self.net(x).sum()}
settings = transformers.TrainingArguments("out", use_cpu=True, report_to=[], save_strategy="no")
transformers.Trainer(Task(), settings, train_dataset=[{"x": torch.ones(8)}] * 999).train()
"""
LATE = """
os.environ["NAP"] = "0.1" if os.environ["RANK"] == "1" else "0.01"
"""
RANKS = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
"""


def profiled(code, *words, output="p.json"):
    Path("train.py").write_text(MODEL + code)
    return run_truelap("profile", "-o", output, *words, "train.py")


@pytest.mark.parametrize("every", [1, 3])
def test_a_plain_loop_is_profiled_and_stopped(every):
    status, out, shown = profiled(LOOP.format(every=every, last=999))
    (found,) = truelap.load("p.json")
    assert (status, out, found.name, found.steps) == (0, "", "train.py", 2 * every), shown
    assert found.modules["1"].time == approx(0.03, rel=0.5)
    assert {"optimizer", "data", "loss"} <= found.parts.keys()
    assert (found.modules["0"].flops, found.memory["optimizer"] > 0) == (4 * 4 * 8 * 8, True)
    assert (next(iter(found.lines)), "CPU: 1 (Slow) takes" in shown) == ("train.py:7", True)


@pytest.mark.parametrize(
    ("code", "needs"),
    [(LIGHTNING, "lightning"), (TRAINER, "accelerate")],
    ids=["lightning", "trainer"],
)
def test_frameworks(code, needs):
    pytest.importorskip(needs)
    status, _, shown = profiled(code)
    (found,) = truelap.load("p.json")
    assert (status, found.modules["net.1"].time) == (0, approx(0.03, rel=0.5)), shown
    assert (found.modules["net.0"].backward > 0, found.parts["optimizer"].time < 0.01) == (
        True,
        True,
    )


def test_a_wait_for_workers_is_seen_and_validation_is_left_out():
    code = """
class Items(torch.utils.data.Dataset):
    def __len__(self): return 7
    def __getitem__(self, index): return time.sleep(0.2) or torch.ones(8)
for epoch in range(9):
    for x in torch.utils.data.DataLoader(Items(), num_workers=2):
        model(x).sum().backward()
    with torch.no_grad():
        for x in torch.utils.data.DataLoader(torch.ones(3, 8)):
            model.eval()(x)
    model.train()
"""
    status, _, shown = profiled(code)
    (found,) = truelap.load("p.json")
    assert (status, found.modules["1"].calls, "Data-bound" in shown) == (0, 1, True), shown
    assert found.modules["1"].time == approx(0.03, rel=0.5)


def test_ranks():
    launcher = "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2"
    status, _, shown = profiled(RANKS + LATE + LOOP.format(every=1, last=999), *launcher)
    found = truelap.load("p.json")
    assert (status, [each.name[-6:] for each in found]) == (0, ["rank 0", "rank 1"]), shown
    assert all(0 < each.modules["0"].backward < 0.02 for each in found)
    assert (found[0].parts["communication"].time > 0.04, "Communication-bound" in shown) == (
        True,
        True,
    )


@pytest.mark.parametrize(
    ("code", "says"),
    [
        ("", "no steps were seen"),
        (LOOP.format(every=1, last=3), "after 4 steps, and a profile needs at least"),
        ("sys.exit(7)", "exit code 7"),
    ],
    ids=["none", "few", "failing"],
)
def test_a_script_without_enough_steps_is_told_so(code, says):
    Path("p.json").write_text("kept")
    status, _, shown = profiled(code)
    assert (status > 0, says in " ".join(shown.split()), Path("p.json").read_text()) == (
        True,
        True,
        "kept",
    ), shown


def test_a_script_that_runs_out_of_memory():
    status, _, shown = profiled("model(torch.ones(8)).new_empty(1 << 55)")
    assert (status, truelap.load("p.json")[0].memory["weights"]) == (1, 81 * 4)
    assert "out-of-memory: The step ran out of memory at train.py:" in " ".join(shown.split())


def test_a_statement_and_a_diff(monkeypatch):
    for output, nap in (("old.json", "0.01"), ("new.json", "0.04")):
        monkeypatch.setenv("NAP", nap)
        status, out, _ = run_truelap(
            "time", "--profile", "-s", MODEL, "model(torch.ones(8))", "-o", output
        )
        assert (status, "not attributed" in out) == (0, True)
    status, out, _ = run_truelap("diff", "old.json", "new.json")
    assert (status, "; 1 takes" in " ".join(out.split())) == (0, True), out
    assert run_truelap("time", "--profile", "1", "2")[0] == 2
