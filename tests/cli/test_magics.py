import pytest
from hypothesis import given
from hypothesis import strategies as st
from IPython.core.error import UsageError
from IPython.core.interactiveshell import InteractiveShell

from truelap.cli.magics import split_options


@pytest.fixture
def shell(monkeypatch, tmp_path):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    made = InteractiveShell.instance()
    made.run_cell("%load_ext truelap\nx = 3")
    yield made
    InteractiveShell.clear_instance()


def test_a_line_sees_the_users_variables_and_its_code_is_not_expanded(shell, capsys):
    outcome = shell.run_cell("%truelap --budget 10ms --name='a b' -x * len('{x} $x') or 1 / 0")
    assert outcome.result.name == "a b"
    assert "CPU: a call takes" in capsys.readouterr().out
    shell.run_cell("def f(y):\n    t = %truelap --budget 0 x = y + 1\n    return t")
    assert (shell.run_cell("f(1)").result.kind, shell.user_ns["x"]) == ("bench", 3)


def test_a_cell_has_a_setup_and_candidates(shell):
    result = shell.run_cell("%%truelap --budget 20ms y = [x] * 9\nsum(y)\n# vs\n9 * x").result
    assert (list(result), result.methods["outputs"]) == (["sum(y)", "9 * x"], "agree")
    assert len(shell.run_cell("%truelap -P n=1,2 --budget 0 x * n").result.rows) == 2


@pytest.mark.parametrize("line", ["", "--budget soon x", "--nothing x", "x +"])
def test_wrong_usage(shell, line):
    assert isinstance(shell.run_cell(f"%truelap {line}").error_in_exec, UsageError)


def test_an_error_in_the_code_is_its_own(shell):
    assert isinstance(shell.run_cell("%truelap x / 0").error_in_exec, ZeroDivisionError)


@given(st.text("-ab '\"\\="))
def test_code_is_always_the_end_of_the_line(line):
    try:
        assert line.strip().endswith(split_options(line, [])[1])
    except UsageError as error:
        assert "cannot read" in str(error)  # noqa: PT017
