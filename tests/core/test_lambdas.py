import runpy
import sys
from functools import partial, wraps

import pytest

import truelap
from truelap.core.checks import name_of

needs_columns = pytest.mark.skipif(sys.version_info < (3, 11), reason="3.10 records no columns")


def test_a_lambda_is_titled_by_its_source_however_it_is_laid_out_or_wrapped():
    fn = (  # noqa: E731
        lambda x, y=2: x  # a comment
        + y
    )  # fmt: skip
    wrapper = wraps(fn)(lambda *args: fn(*args))
    names = {name_of(each) for each in (fn, partial(fn, 1), wrapper)}
    assert names == {"<lambda x, y=2: x + y>"}


def test_results_carry_the_title(cpu):
    assert truelap.bench(lambda: cpu.work(1e-3)).name == "<lambda: cpu.work(0.001)>"


@needs_columns
@pytest.mark.parametrize(
    "sources",
    [
        ["lambda: 1", "lambda: 2"],
        ["lambda: 'ééé' * x", "lambda: x", "lambda x: [x + i for i in x]"],
        ["lambda a: a if x else None", "lambda *a, **k: f(*a, **k)"],
    ],
)
def test_lambdas_on_one_line_are_told_apart(sources, tmp_path):
    script = tmp_path / "a.py"
    script.write_text(f"def make(x): return [{', '.join(sources)}]", encoding="utf-8")
    made = runpy.run_path(str(script))["make"](1)
    assert [name_of(fn) for fn in made] == [f"<{source}>" for source in sources]


@needs_columns
def test_a_lambda_within_a_lambda():
    outer = lambda n: lambda: n + 1  # noqa: E731
    assert (name_of(outer), name_of(outer(1))) == ("<lambda n: lambda: n + 1>", "<lambda: n + 1>")


@pytest.mark.parametrize("now", [None, "", "def ("])
def test_without_its_source_a_lambda_is_titled_by_its_place(now, tmp_path):
    script = tmp_path / "gone.py"
    if now is not None:
        script.write_text(now)
    assert name_of(eval(compile("\nlambda: 1", script, "eval"))) == "<lambda at gone.py:2>"
