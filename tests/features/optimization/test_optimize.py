"""`optimize` on callables: the real search, with planted speed-ups."""

import copy
import os
import random
import signal
import subprocess
import sys
import threading
import time
from contextlib import contextmanager
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader

import truelap
from benchmarks import fragile_programs, proofs
from tests.helpers import codes, run_python, words
from truelap.backends import pytorch
from truelap.backends.pytorch import modes
from truelap.features.optimization import investigation, remedies
from truelap.features.optimization.pasting import code_for
from truelap.features.optimization.remedy import Remedy, Survey
from truelap.features.optimization.trials import launching, protection
from truelap.introspect import portable

pytestmark = pytest.mark.slow


@pytest.fixture
def offer(monkeypatch):
    """Narrows the catalogue to the given names and made-up remedies."""
    monkeypatch.setattr(investigation, "_LONGEST_WINDOW", 0.03)
    monkeypatch.setattr(investigation, "_WORTH_REPEATING", 1e9)
    known = dict(remedies.CATALOGUE)

    def narrow(*chosen):
        own = [known[each] if isinstance(each, str) else each for each in chosen]
        monkeypatch.setattr(remedies, "CATALOGUE", {each.name: each for each in own})

    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield narrow
    torch.set_num_threads(threads)


def made_up(name, action):
    """A remedy that passes each result through `action`, and takes the planted delay away."""

    def wrap(call, target):
        def changed(*args):
            with _quick():
                return action(call(*args))

        return changed

    return Remedy(name, lambda survey: {}, wrap=wrap)


@contextmanager
def _quick():
    Slow.is_quick, before = True, Slow.is_quick
    yield
    Slow.is_quick = before


class Slow(nn.Module):
    """It sleeps unless it runs under autocast, or under a made-up remedy."""

    is_quick = False

    def __init__(self, dropout=0.0):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(32, 32), nn.Dropout(dropout), nn.Linear(32, 32))

    def forward(self, x):
        time.sleep(0.001 if torch.is_autocast_enabled("cpu") or Slow.is_quick else 0.02)
        return self.body(x)


def training(model):
    optimizer = torch.optim.AdamW(model.parameters())

    def step(x):
        optimizer.zero_grad()
        (loss := (model(x) - x).square().mean()).backward()
        optimizer.step()
        return loss

    return step, optimizer


def test_a_training_step(offer, tmp_path):
    offer("bfloat16", "channels-last", "cudnn-search")
    step, optimizer = training(model := Slow())
    step(x := torch.randn(8, 32))

    def state():
        own = model.state_dict(), optimizer.state_dict()["state"], model.body[0].weight.grad, x
        return copy.deepcopy((own, torch.get_rng_state()))

    before, flags, draws = state(), modes.global_flags(), random.getstate()
    o = truelap.optimize(step, x)
    torch.testing.assert_close(state(), before, rtol=0, atol=0)
    assert (modes.global_flags(), random.getstate()) == (flags, draws)
    assert (o.remedies, codes(o), set(o.skipped)) == (
        ("bfloat16",),
        set(),
        {"channels-last", "cudnn-search"},
    )
    assert 1 < o.speedup.low <= o.speedup.median <= o.speedup.high
    assert 3 <= len(o.speedup.samples) <= 12  # how many depends on the machine's noise
    for said in (
        "gradients, updates of the weights",
        "on new values",
        "do not prove",
        "peak memory",
    ):
        assert said in words(o)

    dtypes = []
    model.body[0].register_forward_hook(lambda layer, args, y: dtypes.append(y.dtype))
    losses = [o.fn(x) for _ in range(2)] + [step(x)]
    exec(o.code, {"model": model})
    losses.append(step(x))
    assert dtypes == [torch.float32, torch.bfloat16] * 2
    assert sorted(losses, reverse=True) == losses
    o.save(tmp_path / "plan.json")
    (plan,) = truelap.load(tmp_path / "plan.json")
    assert plan == o
    with pytest.raises(AttributeError, match=r"truelap\.apply"):
        plan.fn(x)


def test_exact_leaves_out_lower_precision_and_nothing_helps(offer):
    offer("bfloat16")
    o = truelap.optimize(model := Slow(), torch.randn(8, 32), exact=True)
    assert (o.fn is model, o.remedies, o.code, o.speedup.median) == (True, (), "", 1)
    assert (o.skipped, "Nothing helped" in words(o)) == (
        {"bfloat16": "it lowers the precision"},
        True,
    )


def test_trials_that_fail_are_recorded_and_the_search_goes_on(offer, monkeypatch):
    monkeypatch.setattr(
        investigation.Investigation, "_patience", lambda _, stack=(): 2 if "hangs" in stack else 60
    )
    stale = []
    faults = {
        "raises": (lambda y: torch.empty(1 << 60), "allocate"),
        "dies": (lambda y: os.kill(os.getpid(), signal.SIGKILL), "SIGKILL"),
        "hangs": (lambda y: time.sleep(600), "had not finished"),
        "slightly": (lambda y: y * 1.001, "the result is off by"),
        "replays": (
            lambda y: (stale.append(y.detach()), stale[0] + y - y.detach())[1],
            "the result is off by",
        ),
        "detaches": (lambda y: y.detach() + 0 * y, "the gradient of"),
        "widens": (lambda y: y.double(), "of float64"),
    }
    offer(
        *(made_up(name, fault) for name, (fault, _) in faults.items()),
        made_up("right", lambda y: y),
    )
    others = set(psutil.Process().children())
    o = truelap.optimize(Slow(), torch.randn(8, 32))
    assert o.remedies == ("right",)
    for trial, (name, (_, reason)) in zip(o.trials, faults.items(), strict=False):
        assert (trial.remedies, trial.ok, reason in trial.reason) == ((name,), False, True), trial
    assert set(psutil.Process().children()) <= others


def test_a_fault_that_dropout_hides_is_found_without_it(offer):
    pair = (
        made_up("slightly", lambda y: y * 1.01),
        made_up("right", lambda y: time.sleep(0.003) or y),
    )
    offer(*(replace(each, slots=frozenset("x")) for each in pair))
    o = truelap.optimize(training(Slow(dropout=0.5))[0], torch.randn(8, 32))
    assert (o.remedies, "with dropout and without" in o.checked) == (("right",), True)
    assert o.trials[0].reason.startswith("without dropout")


def test_a_gain_that_does_not_repeat_is_not_claimed(offer, monkeypatch):
    offer(made_up("lucky", lambda y: y))
    launch = launching.CallProcess.run

    def only_in_the_search(process, order, timeout):
        run = launch(process, order, timeout)
        return run if order.checks or not run.step else replace(run, step=0.01)

    monkeypatch.setattr(launching.CallProcess, "run", only_in_the_search)
    o = truelap.optimize(Slow().eval(), torch.randn(8, 32))
    assert (o.trials[0].ok, o.remedies, "Nothing clearly helped" in words(o)) == (True, (), True)


def test_ctrl_c_gives_the_best_so_far(offer):
    parent = os.getpid()
    offer(
        made_up("right", lambda y: y),
        made_up("stop", lambda y: (os.kill(parent, signal.SIGINT), time.sleep(60))),
    )
    o = truelap.optimize(Slow(), torch.randn(8, 32))
    assert (o.interrupted, o.remedies, "from one run" in words(o)) == (True, ("right",), True)


def test_termination_leaves_no_folder_and_still_ends_the_process(tmp_path):
    script = tmp_path / "search.py"
    script.write_text(
        "import os, signal, time, torch, truelap\n"
        "parent = os.getpid()\n"
        "truelap.optimize(lambda: (os.kill(parent, signal.SIGTERM), time.sleep(60)))\n"
    )
    (temporary := tmp_path / "temporary").mkdir()
    variables = {**os.environ, "TMPDIR": str(temporary)}
    ended = subprocess.run([sys.executable, script], env=variables, timeout=50)
    assert (ended.returncode, list(temporary.glob("truelap-*"))) == (-signal.SIGTERM, [])


def test_a_budget_too_small_for_the_original(offer):
    o = truelap.optimize(lambda: time.sleep(600), budget=0.3)
    assert (o.out_of_budget, o.trials, "raise it" in words(o)) == (True, (), True)


def test_what_the_callable_writes_or_reads_stays_as_it_was(offer, tmp_path):
    offer("inference-mode")
    model = nn.Linear(2, 2).eval()
    (tmp_path / "lines").write_text("line\n" * 100_000)
    with (
        open(tmp_path / "log", "w", buffering=1) as log,
        open(tmp_path / "lines", "rb", 0) as lines,
    ):

        def call(x):
            print(lines.read(5), file=log)
            torch.save(x, tmp_path / "lines")
            return model(x)

        assert truelap.optimize(call, torch.ones(2)).trials[0].ok
        assert (len(lines.read()), (tmp_path / "log").read_text()) == (500_000, "")


def test_a_mapped_file_stays_as_it_was(offer, tmp_path):
    offer()
    np.save(tmp_path / "features.npy", np.full(3, 7.0))
    features = np.load(tmp_path / "features.npy", mmap_mode="r+")
    assert truelap.optimize(lambda x: np.copyto(features, x.numpy()), torch.ones(3)).step
    assert np.load(tmp_path / "features.npy").tolist() == [7] * 3


def test_a_schedule_that_ends_is_not_outrun(offer):
    offer("bfloat16")
    step, optimizer = training(Slow())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-3, total_steps=17)
    o = truelap.optimize(lambda x: (step(x), schedule.step()), torch.randn(8, 32))
    assert o.trials[0].ok, o


MODEL = nn.Linear(4, 4)


def uses_a_global(x):
    assert MODEL.bias.sum() == 0
    return MODEL(x)


def test_a_new_process_gets_the_callers_own_weights(offer, monkeypatch):
    """As on a GPU, where a fork will not do."""
    offer()
    monkeypatch.setattr(portable, "_can_fork", lambda *_: False)
    monkeypatch.setattr(investigation, "_WORTH_A_DIAGNOSIS", 1e9)
    nn.init.zeros_(MODEL.bias)
    assert truelap.optimize(uses_a_global, torch.ones(4)).step
    lock = threading.Lock()
    with pytest.raises(TypeError, match=r"cannot be copied.*lock"):
        truelap.optimize(lambda: lock)


def test_values_that_the_original_refuses_are_reported(offer):
    offer("bfloat16")
    model, given = Slow().eval(), torch.randn(8, 32)

    def picky(x):
        assert x.sum() > 900
        return model(x), threading.Lock()

    o = truelap.optimize(picky, given + 4)
    assert "new values were not tried" in words(o)
    assert "the result[1] cannot be read" in words(o)


@pytest.mark.parametrize(
    ("name", "refused"),
    [
        *((name, True) for name in ("cancellation", "distances", "small_residual", "overflow")),
        *((name, False) for name in ("transformer", "normalised_convolutions", "side_effects")),
    ],
)
def test_lower_precision_is_refused_just_where_it_breaks_a_program(name, refused, offer):
    fn, arguments = getattr(fragile_programs, name)("cpu")
    (trial,) = proofs.verdicts(fn, arguments(0), ["bfloat16"]).values()
    assert (trial.step is not None, trial.ok) == (True, not refused), trial
    assert (proofs.error(getattr(fragile_programs, name), ["bfloat16"]) > proofs.WRONG) == refused


def test_a_deep_fresh_network_keeps_its_remedies(offer):
    blocks = [(nn.Conv2d(16, 16, 1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(16)]
    model = nn.Sequential(*(layer for block in blocks for layer in block))
    step, _ = training(model)
    found = proofs.verdicts(step, (torch.randn(8, 16, 4, 4),), ["channels-last bfloat16"])
    assert [trial.reason for trial in found.values()] == ["within bfloat16's rounding"]


def test_compiling_keeps_dropouts_masks_and_the_pasted_lines_run(offer):
    """One small kernel, as the real compiler takes seconds for each."""
    model, x = nn.Sequential(nn.Dropout(0.5), nn.Linear(8, 8, bias=False)), torch.randn(4, 8)
    survey = Survey(False, is_random=True, model_names=("model",))
    code = code_for(remedies.named(["compile"]), survey, "model")
    exec(code, pasted := {"model": copy.deepcopy(model)})
    results, graphs = [], pytorch.compiled_graphs()
    for fn in (model, truelap.apply(["compile"], model), pasted["model"]):
        torch.manual_seed(0)
        with torch.no_grad():
            results.append([fn(x), fn(x), torch.rand(1)])
    torch.testing.assert_close(results[1:], results[:1] * 2)
    assert pytorch.compiled_graphs() == graphs + 2


def test_bad_input(offer):
    batches = iter(DataLoader(range(4), num_workers=1))
    for call, error, message in [
        (lambda: truelap.optimize(3), TypeError, "must be callable"),
        (lambda: truelap.optimize(int, budget="5m"), TypeError, "number of seconds"),
        (lambda: truelap.optimize(int, budget=0), ValueError, "more than zero"),
        (lambda: truelap.optimize(int, exact="no"), TypeError, "True or False"),
        (lambda: truelap.optimize(lambda: next(batches)), TypeError, "would use up"),
        (
            lambda: truelap.optimize(nn.Linear(2, 2), torch.ones(3)),
            RuntimeError,
            "as it is written",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_windows_is_refused_before_its_missing_modules_are_imported():
    code = """
import sys, truelap.features.optimization.api as api
api.sys = type("Windows", (), {"platform": "win32"})
try:
    api.optimize(print)
except ValueError as error:
    print(error, "truelap.system.overlay" in sys.modules)
"""
    assert run_python(code).strip().endswith("as under WSL False")


@pytest.mark.parametrize("is_compiled", [False, True])
def test_trials_share_bytecode_only_if_the_install_has_none(is_compiled, tmp_path, monkeypatch):
    cached = __file__ if is_compiled else str(tmp_path / "missing.pyc")
    monkeypatch.setattr(protection, "find_spec", lambda name: SimpleNamespace(cached=cached))
    monkeypatch.setattr(protection, "_CACHES", [])
    assert ("PYTHONPYCACHEPREFIX" in protection.variables(tmp_path)) != is_compiled
