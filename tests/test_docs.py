"""The manual's code and commands, and every example."""

import dataclasses
import inspect
import re
import runpy
import shlex
import sys
from pathlib import Path

import pytest
import torch

import truelap
from tests.helpers import ROOT, run_python, run_truelap, words
from truelap.cli import main
from truelap.cli.parser import build_parser
from truelap.results import findings
from truelap.system.environment import cpu_name

pytestmark = pytest.mark.slow

PAGES = {path.stem: path for path in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md")))}
EXAMPLES = ROOT / "examples"


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path, str(EXAMPLES)])
    monkeypatch.setitem(sys.modules, "__main__", sys.modules["__main__"])
    Path("examples").symlink_to(EXAMPLES)
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", PAGES[page].read_text(), re.S)


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith("truelap ")]


@pytest.mark.parametrize("page", [page for page in PAGES if blocks(page, "python")])
def test_python_runs(page, capsys):
    code = "\n".join(blocks(page, "python"))
    Path("page.py").write_text(code)
    if "def test_" in code:
        print(run_python("import pytest; assert pytest.main(['page.py']) == 0"))
    else:
        runpy.run_path("page.py", run_name="__main__")
    printed = words(capsys.readouterr().out)  # a trace does not name its CPU
    assert any(name in printed for name in (cpu_name(), "NVIDIA", "traces CPU"))


@pytest.mark.parametrize("page", [page for page in PAGES if commands(page)])
def test_commands_parse_and_those_for_any_machine_run(page):
    """Those that take a script are run in tests of their own."""
    for command in commands(page):
        assert build_parser().parse_args(command).command == command[0]
        needs_more = re.search(r"cuda|\*\.json|rank", " ".join(command))
        if command[0] in ("time", "cold", "report", "diff") and not needs_more:
            assert main(command) in (0, *[1] * (command[0] == "diff")), command


def test_links_lead_somewhere():
    for page in PAGES.values():
        for link, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / link if link else page
            assert target.exists(), (page, link)
            if anchor:
                titles = re.findall(r"^#+ (.*)", target.read_text(), re.M)
                known = [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]
                assert anchor in known, (page, link, anchor)


def test_every_finding_is_documented():
    documented = re.findall(r"^## `([\w-]+)`", PAGES["findings"].read_text(), re.M)
    assert sorted(findings.CODES) == sorted(documented)


def test_every_findings_evidence_is_documented():
    sections = re.split(r"^## `([\w-]+)`", PAGES["findings"].read_text(), flags=re.M)[1:]
    evidence = {
        code: text.partition("Evidence:")[2]
        for code, text in zip(sections[::2], sections[1::2], strict=True)
    }
    kinds = [kind for kind in vars(findings).values() if isinstance(kind, findings.FindingKind)]
    keys = [(kind.code, key) for kind in kinds for key in inspect.signature(kind.words).parameters]
    assert len(kinds) == len(findings.CODES)
    assert [(code, key) for code, key in keys if f"`{key}`" not in evidence[code]] == []


def section(page, title):
    return PAGES[page].read_text().partition(f" {title}\n")[2].partition("\n#")[0]


@pytest.mark.parametrize("name", truelap.__all__)
def test_the_reference_has_every_public_name_and_parameter(name):
    public = getattr(truelap, name)
    parameters = inspect.signature(public).parameters.values()
    if dataclasses.is_dataclass(public):
        text = section("reference", f"`{name}`")
        assert text
        if name == "Timing":  # the reference links to its attributes
            text = section("bench", "The result")
        assert [each.name for each in parameters if f"`{each.name}`" not in text] == []
    else:
        bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
        shown = [" ".join(block.split()) for block in blocks("reference", "py")]
        assert f"{name}{bare}".replace("'", '"') in shown


def test_every_example_is_in_a_test():
    tests = "".join(file.read_text() for file in ROOT.glob("tests/**/test_*.py"))
    assert [file.stem for file in EXAMPLES.glob("*.py") if file.stem not in tests] == []


def printed_by(example, capsys):
    runpy.run_path(str(EXAMPLES / f"{example}.py"), run_name="__main__")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("example", "shows"),
    [
        ("first_matmul", "remainder"),
        ("alexnet_or_shufflenet", "1.43 GFLOP"),  # these two come from models
        ("ways_of_timing", "fixed cost"),
    ],
)
def test_examples_run(example, shows, capsys):
    assert shows in printed_by(example, capsys)


def test_the_transpose_example_says_what_it_needs(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    with pytest.raises(SystemExit, match="needs CuPy"):
        printed_by("transpose_in_three_steps", capsys)


def test_the_reduction_example_is_as_exact_as_float32(capsys):
    errors = re.findall(r"^  cpu +(\S+)", printed_by("verify_reduction", capsys), re.M)
    assert [1e-8 < float(error) < 1e-6 for error in errors] == [True, True]
    assert len(list(Path().glob("*.png"))) == 2


def test_the_training_example_names_its_slow_stage_and_tunes():
    printed = run_python("""
        import runpy, truelap
        tune = truelap.tune_loader
        truelap.tune_loader = lambda *args, **options: tune(*args, **options | {"budget": 1})
        runpy.run_module("examples.jpeg_training", run_name="__main__")
    """)
    as_written, *_, cured = printed.split("\n\n")[:4]
    assert ("Blur" in as_written, "decoding" in as_written) == (True, True)
    assert (printed.count("DataLoader(...,"), cured.startswith("cured")) == (2, True)


def test_the_ddp_example_under_torchrun():
    launcher = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    script = ["--nproc-per-node=2", "examples/ddp_training.py", "--steps", 12]
    variables = {"CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo"}
    outputs = ["-o", "job.json", "--perfetto", "trace.json"]
    status, out, err = run_truelap("run", *outputs, *launcher, *script, env=variables)
    assert (status, out.startswith("loss")) == (0, True), err
    assert [member.steps for member in truelap.load("job.json")[0].members] == [12, 12]
    assert "ddp_training.py, rank 1" in Path("trace.json").read_text()
