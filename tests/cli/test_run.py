"""`truelap run` and `truelap loader`, as real processes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

import truelap
from tests.helpers import codes, run_truelap, start_truelap, survivors, words
from truelap.cli import main
from truelap.features.training import script as launching

pytestmark = pytest.mark.slow

TRAINING = """\
import sys, time, torch
class Numbers(torch.utils.data.Dataset):
    def __len__(self): return 12
    def __getitem__(self, i): return torch.rand(2) + i
def make(): return torch.utils.data.DataLoader(Numbers(), 2)
def train(epochs=1, **options):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Dropout())
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    with torch.no_grad():
        for _ in range(9): model(torch.ones(2))
    for _ in range(epochs):
        for x in torch.utils.data.DataLoader(Numbers(), 2, shuffle=True, **options):
            (loss := model(x).sum()).backward()
            optimizer.step()
            print(loss.item(), flush=True)
    return model
"""


def script(body, name="my script.py", head=TRAINING):
    Path(name).write_text(f"{head}\nif __name__ == '__main__':\n    {body}\n", encoding="utf-8-sig")
    return name


def test_a_script_in_latin_1_is_quoted_right_and_no_secret_is_saved():
    source = "# coding: latin-1\r\nimport time, torch\r\nf = torch.nn.ReLU()\r\n"
    source += "for _ in range(40):\r\n f(torch.ones(1))\r\n time.sleep(0.01)  # é\r\n"
    Path("a b.py").write_bytes(source.encode("latin-1"))
    outputs = [word for kind in ("json", "html", "csv", "md") for word in ("-o", f"r.{kind}")]
    secrets = dict.fromkeys(("HF_TOKEN", "SLURM_JOB_ID", "USER"), "hunter2")
    status, _, err = run_truelap(
        *("run", *outputs, "--perfetto", "r.trace.json", "a b.py", "--key", "hunter2"),
        env=secrets | {"RANK": "0", "WORLD_SIZE": "1"},
    )
    saved = [file.read_text() for file in Path().glob("r.*")]
    assert (status, "# é`" in words(err), len(saved)) == (0, True, 5)
    assert not any(private in text for text in saved for private in ("hunter2", os.getcwd()))


def test_the_script_runs_as_under_plain_python():
    name = script(
        "print(sys.argv, sys.path, input(), __spec__, sys.modules['sitecustomize'].MINE)\n    "
        "train(num_workers=2); train(num_workers=1, multiprocessing_context='spawn')(None)"
    )
    Path("own").mkdir()
    Path("own/sitecustomize.py").write_text("MINE = 1")
    arguments = [name, "-o", "x", "--steps", "2", "--", "-m"]
    source = str(Path(truelap.__file__).parents[1])
    variables = {"PYTHONPATH": os.pathsep.join([os.path.abspath("own"), source])}
    plain = subprocess.run(
        [sys.executable, *arguments], input="typed", capture_output=True, text=True,
        env=os.environ | variables,
    )  # fmt: skip
    status, out, err = run_truelap("run", "-o", "r.json", *arguments, stdin="typed", env=variables)
    assert (status, out) == (1, plain.stdout)
    assert sys.version_info < (3, 11) or err.startswith(plain.stderr)
    (result,) = truelap.load("r.json")
    assert (result.steps, result.name, result.ended) == (12, name, "with exit code 1")
    assert "Numbers.__getitem__" in result.stages


def test_steps_ends_a_module_cleanly_and_not_during_a_check_before_training():
    script("try: train(10**6, num_workers=1)\n    finally: print('cleaned up')", "trainer.py")
    status, out, err = run_truelap("run", "--steps", 8, "-m", "trainer")
    assert (status, len(out.splitlines()), out.endswith("cleaned up\n")) == (0, 9, True)
    assert "8 training steps" in err
    assert "Traceback" not in err


def test_a_script_that_catches_the_exit_is_ended_anyway(monkeypatch, capfd):
    monkeypatch.setattr(launching, "_TO_CLEAN_UP", 0.3)
    name = script("try: train()\n    except BaseException: time.sleep(500)")
    assert main(["run", "--steps", "3", name]) == 0
    assert "by --steps 3" in capfd.readouterr().err


LAPS = "import signal, sys, time, truelap"
WAITS = """with truelap.lap('set-up'): pass
    try: print('ready', flush=True); time.sleep(100)
    except KeyboardInterrupt: time.sleep(0.5); print('once'); raise"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_a_signal_reaches_the_script_once_and_the_report_is_saved(number, send):
    name = script(WAITS, head=LAPS)
    with start_truelap("run", "-o", "r.json", name, start_new_session=True) as process:
        process.stdout.readline()
        send(process.pid, number)
        out, _ = process.communicate(timeout=60)
    assert (process.returncode, out) == (-number, "once\n" * (number == signal.SIGINT))
    (result,) = truelap.load("r.json")
    assert (list(result.laps), result.ended) == (["set-up"], f"by {number.name}")


def test_the_steps_of_a_killed_script_are_kept():
    name = script("train(2); import os; os.kill(os.getpid(), 9)")
    assert run_truelap("run", "-o", "r.json", "-o", "r.csv", name)[0] == -9
    assert truelap.load("r.json")[0].steps == 12
    assert "host: forward" in Path("r.csv").read_text()


def test_the_script_does_not_outlive_a_killed_truelap(tmp_path):
    name = script(WAITS, head=LAPS)
    with start_truelap("run", tmp_path / name) as process:
        process.stdout.readline()
        process.kill()
        process.communicate(timeout=60)
    assert not survivors(tmp_path / name)


def test_no_steps_is_said_loudly_and_pytorch_is_not_loaded():
    Path("statistics.py").write_text("raise SystemExit('the neighbour was imported')")
    name = script("print('torch' in sys.modules); sys.exit(7)", head="import sys")
    Path("elsewhere").mkdir()
    status, out, err = run_truelap("run", "-o", "r.json", f"../{name}", cwd="elsewhere")
    assert (status, out, codes(truelap.load("elsewhere/r.json")[0])) == (7, "False\n", {"no-steps"})
    assert "! no-steps" in err


def test_a_script_may_have_its_own_watch():
    name = script(
        "import truelap\n    with truelap.watch() as w: train()\n    print(w.result.steps)"
    )
    status, out, err = run_truelap("run", name)
    assert (status, out.split()[-1], "6 training steps" in err) == (0, "6", True)


def test_loader():
    name = script("sys.exit('this is not for truelap loader')")
    status, out, _ = run_truelap("loader", f"{name}:make", "--workers", "0, 1", "--budget", "9s")
    assert (status, "DataLoader(..., num_workers=" in out) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["run"], 2, "give a script"),
        (["run", "python", "a.py"], 2, "leave out the word python"),
        (["run", "--steps", "0", "a.py"], 2, "1 or more"),
        (["run", "-o", "missing/r.json", "a.py"], 2, "no folder"),
        (["loader", "a.py:absent"], 2, "no function 'absent'"),
        (["loader", "a.py:number"], 2, "must return a DataLoader"),
        (["loader", "a.py:broken"], 1, "ZeroDivisionError"),
    ],
)
def test_bad_input(arguments, status, cause, capfd):
    Path("a.py").write_text("def number(): return 3\ndef broken(): 1 / 0")
    assert main(arguments) == status
    assert cause in words(capfd.readouterr().err)


def test_a_script_that_its_model_limits_is_pointed_to_profile():
    slow = "torch.nn.Dropout.forward = lambda self, x: time.sleep(0.02) or x; train()"
    status, _, report = run_truelap("run", script(slow))
    assert (status, "`truelap profile SCRIPT`" in words(report)) == (0, True), report


@pytest.mark.parametrize("hangs", [False, True])
def test_the_saved_file_is_refreshed_and_outlives_a_kill_of_truelap(hangs):
    def is_ready():
        return Path("so far.json").exists() and (
            not hangs or truelap.load("so far.json")[0].stalled
        )

    loop = "while True: m(torch.ones(2)).sum().backward(); time.sleep(0.01)"
    body = f"m = train(3)\n    {'time.sleep(999)' if hangs else loop}"
    with start_truelap("run", "-o", "so far.json", script(body)) as process:
        try:
            deadline = time.monotonic() + 120
            while not is_ready() and time.monotonic() < deadline:
                time.sleep(0.1)
        finally:
            process.kill()
    (run,) = truelap.load("so far.json")
    assert (run.running, run.steps > 1, "UTC, when this was saved" in words(run)) == (
        True,
        True,
        True,
    )
    assert ("Stalled: no step has ended for" in words(run)) >= hangs
