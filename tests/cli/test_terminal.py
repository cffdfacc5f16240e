"""Any command, on any console."""

import io
import os
import pty
import shlex
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import truelap
from tests.helpers import DATA, words
from truelap.cli import main
from truelap.cli.parser import build_parser, command_names


@pytest.fixture
def console(monkeypatch):
    """Runs a command on an ASCII console, in a wide window. Returns its status and all it wrote."""
    monkeypatch.setenv("COLUMNS", "200")

    def run(*arguments):
        stream = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
        with monkeypatch.context() as patch:
            for name in ("stdout", "stderr"):
                patch.setattr(sys, name, stream)
            try:
                status = main(list(map(str, arguments)))
            except SystemExit as exit:
                status = exit.code
        text = stream.buffer.getvalue().decode()
        assert (max(map(len, text.split("\n"))) <= 80, "\x1b" in text) == (True, False), text
        return status, text

    return run


@pytest.mark.parametrize("command", ["", *command_names()])
def test_help_has_an_example_that_parses(console, command):
    status, text = console(*command.split(), "--help")
    example = shlex.split(text.partition("example:")[2].replace("\\\n", ""))
    assert (status, example[0]) == (0, "truelap")
    assert build_parser().parse_args(example[1:]).command == (command or "demo")


def test_every_kind_of_report_in_ascii(console):
    for path in DATA.glob("v*.json"):
        truelap.save([replace(r, name="名前 é \x1b[2J" * 9) for r in truelap.load(path)], "r.json")
        status, text = console("report", "r.json")
        assert (status, "\\xb5" in text, "\\u2588" in text) == (0, False, False)


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        (["tmie"], "invalid choice: 'tmie'"),
        (["scale", "--ranks", "1;2", "a.py"], "not a list of counts such as 1,2,4"),
        (["run", "--steps", "ten", "a.py"], "'ten' is not a whole number"),
        (["time", "1", "--é\x1b[2J"], "unrecognized arguments: --\\xe9\\x1b[2J"),
        (["time", "-P", "n=1", "n", "--perfetto", "t.json"], "a sweep keeps no timelines"),
    ],
)
def test_errors_fit_too(console, arguments, says):
    status, text = console(*arguments)
    assert (status, says in words(text)) == (2, True)


def test_wide_characters_take_two_columns():
    shown = str(replace(truelap.load(DATA / "v1-bench.json")[0], name="名" * 50))
    assert [line.count("名") for line in shown.split("\n")[:2]] == [40, 10]


@pytest.mark.parametrize(("no_color", "styled"), [("", True), ("1", False)])
def test_a_terminal_gets_colour_unless_told_otherwise(monkeypatch, no_color, styled):
    monkeypatch.setenv("NO_COLOR", no_color)
    monkeypatch.setenv("TERM", "xterm")
    reader, writer = pty.openpty()
    with open(writer, "w", encoding="utf-8") as terminal, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", terminal)
        assert main(["report", str(DATA / "v1-cold.json")]) == 0
        assert (b"\x1b[" in os.read(reader, 4096)) == styled
    os.close(reader)


@pytest.mark.parametrize("name", ["n" * 300 + ".json", "pipe.json", "/proc/version.json"])
def test_an_unwritable_path_is_refused_before_measuring(name):
    os.mkfifo("pipe.json")
    assert main(["time", "-s", "open('ran', 'w').close()", "1", "-o", name]) == 2
    assert [path.name for path in Path().iterdir()] == ["pipe.json"]


def test_one_failing_file_does_not_cost_the_others(capsys):
    os.mkdir("gone")
    code = ["-s", "import os; os.rmdir('gone')", "1", "--budget", "10ms"]
    assert main(["time", *code, "-o", "gone/a.json", "-o", "b.html", "--perfetto", "c.json"]) == 2
    assert "cannot write" in capsys.readouterr().err
    assert sorted(os.listdir()) == ["b.html", "c.json"]
