"""Trials whose libraries are imported before their turn find them as the script would."""

import os
import textwrap
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import pytest

from tests.helpers import survivors
from truelap.features.optimization.trials import standby
from truelap.features.optimization.trials.launching import ScriptProcess
from truelap.features.optimization.trials.libraries import Libraries
from truelap.features.optimization.trials.orders import Measured, Order

pytestmark = pytest.mark.slow

LOOP = """
model = torch.nn.Linear(2, 2)
for _ in range(6):
    model(torch.tensor([float(was_early), random.random()]))
"""


@pytest.fixture
def two_trials(tmp_path, monkeypatch):
    """Runs a script twice. Returns whether the second run had PyTorch imported already."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MARKER", str(tmp_path))
    monkeypatch.setattr(standby, "_room", lambda: 2)

    def run(top):
        early = "import os, random, sys\nwas_early = 'torch' in sys.modules\n"
        Path("train.py").write_text(early + textwrap.dedent(top) + LOOP)
        with standby.Standby(partial(ScriptProcess, ["train.py"])) as launch:
            runs = [launch(Order(surveys=surveys), 200) for surveys in (True, False)]
        assert ([run.is_complete for run in runs], survivors(tmp_path)) == ([True, True], [])
        first, second = (next(iter(run.steps[0].values())).sums for run in runs)
        assert (first[0], first[1]) == (0, second[1])
        return bool(second[0])

    return run


def test_each_library_sees_the_variables_that_were_set_before_its_import(two_trials):
    assert "TORCH_COMPILE_DISABLE" not in os.environ
    assert two_trials("""
        assert "MY_FLAGS" not in os.environ
        os.environ["MY_FLAGS"] = "on"
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
        import torch
        os.environ["TORCH_COMPILE_DISABLE"] = "1"
        import torch._dynamo.config
        assert (torch.get_num_threads(), torch._dynamo.config.disable) == (1, True)
    """)


def test_a_module_of_the_scripts_own_is_not_replaced_by_a_librarys(two_trials):
    Path("pickletools.py").write_text("IS_OWN = True")  # which PyTorch imports
    assert not two_trials("""
        import pickletools, torch
        assert pickletools.IS_OWN
    """)


def test_processes_in_which_the_original_has_another_speed_are_not_used(monkeypatch):
    def start(known):
        measured = Measured(step=0.01 if known else 0.1, libraries=Libraries((), {}, frozenset()))
        return SimpleNamespace(is_ready=lambda _: True, run=lambda *_: measured, close=bool)

    monkeypatch.setattr(standby, "_room", lambda: 2)
    with standby.Standby(start) as launch:
        steps = [launch(Order(surveys=not number), 1).step for number in range(3)]
    assert steps == [0.1] * 3
