"""Rules for the source that import-linter cannot hold, and the way to add a kind of result."""

import ast
import re
import sys
from collections import defaultdict
from importlib import import_module
from pathlib import Path

import pytest

import truelap
from tests.gpu import affected
from tests.helpers import DATA, ROOT, run_python, words
from truelap import catalog, features
from truelap.cli import commands, main
from truelap.results import base

SOURCE = ROOT / "src" / "truelap"
FILES = {file.relative_to(SOURCE).as_posix(): file.read_text() for file in SOURCE.rglob("*.py")}
TREES = {name: ast.parse(text) for name, text in FILES.items()}
ROLES = {"api", "analysis", "charts", "diagnosis", "result", "verdict", "view"}


def test_no_two_files_share_a_name_but_for_a_role_in_different_features():
    places = defaultdict(list)
    for path in map(Path, FILES):
        if path.stem != "__init__" and not (path.parts[0] == "features" and path.stem in ROLES):
            places[path.stem].append(str(path))
    assert [paths for paths in places.values() if len(paths) > 1] == []


def test_no_two_classes_or_type_aliases_share_a_name():
    places = defaultdict(list)
    for file, tree in TREES.items():
        for node in tree.body:
            if isinstance(node, ast.ClassDef):
                places[node.name.lstrip("_")].append(file)
            elif alias := re.match(r"_?([A-Z][a-z]\w*) = (?!TypeVar|ParamSpec)", ast.unparse(node)):
                places[alias[1]].append(file)
    assert {name: files for name, files in places.items() if len(files) > 1} == {}


def test_every_tuning_constant_has_a_comment():
    bare = []
    for file, tree in TREES.items():
        lines = FILES[file].splitlines()
        for node in (node for node in tree.body if isinstance(node, ast.Assign)):
            is_number = re.fullmatch(r"[A-Z_\d, ]+ = [\d.e+*/<(), -]+", ast.unparse(node))
            above, own, below = lines[node.lineno - 2], *[*lines, ""][node.end_lineno - 1 :][:2]
            if is_number and not ("#" in own or above.startswith("#") or below.startswith('"""')):
                bare.append(f"{file}: {own}")
    assert bare == []


def test_private_pytorch_names_live_in_one_package():
    inside = {name: text for name, text in FILES.items() if name.startswith("backends/pytorch/")}
    text = "".join(inside.values())
    private = set(re.findall(r"""(?:(?<!self)\.|["':])(_[a-zA-Z]\w{5,})""", text))
    private |= {"auto_collation", "accumulate_grad", "get_compiler_config"}
    assert {"_num_yielded", "_dynamo", "_index_sampler"} <= private
    pattern = (
        rf"""\btorch(?:\.\w+)*\._[a-zA-Z]|(?:(?<!self)(?<!lap)\.|["'])(?:{"|".join(private)})\b"""
    )
    assert [name for name in FILES.keys() - inside if re.search(pattern, FILES[name])] == []


def test_no_error_of_an_unknown_kind_is_dropped_without_a_log():
    def is_silent(node):
        if isinstance(node, ast.Call):
            return ast.unparse(node) == "suppress(Exception)"
        catches_all = isinstance(node, ast.ExceptHandler) and ast.unparse(node.type) == "Exception"
        return catches_all and not re.search(r"raise|log\(|fail(ed)?\(", ast.unparse(node))

    assert [file for file, tree in TREES.items() if any(map(is_silent, ast.walk(tree)))] == []


def test_every_kind_of_result_is_in_the_catalogue():
    modules = (name.removesuffix(".py").replace("/", ".") for name in FILES)
    defined = {
        value
        for name in modules
        if name.endswith(".result")
        for value in vars(import_module(f"truelap.{name}")).values()
        if isinstance(value, type) and issubclass(value, base.Result) and "kind" in vars(value)
    }
    assert {kind: catalog.class_of(kind) for kind in catalog.KINDS} == {c.kind: c for c in defined}


@pytest.mark.slow
def test_showing_saved_results_loads_nothing_that_measures(tmp_path):
    run_python(f"""
        import sys
        from truelap.cli import main
        outputs = [word for name in ("a.html", "a.md", "a.csv") for word in ("-o", name)]
        import os; os.chdir({str(tmp_path)!r})
        assert main(["report", {str(DATA / "v1-*.json")!r}, *outputs]) == 0
        layers = {{name.split(".")[1] for name in sys.modules if name.startswith("truelap.")}}
        assert not layers & {{"backends", "measure", "watching", "introspect"}}, layers
    """)


@pytest.fixture
def new_kind(tmp_path, monkeypatch):
    """The files that docs/contributing.md shows, beside the package's own."""
    page = (ROOT / "docs" / "contributing.md").read_text()
    for name, code in re.findall(r"```py\n# src/truelap/(\S+)\n(.*?)```", page, re.S):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(code)
    for package, folder in ((features, "features"), (commands, "cli/commands")):
        monkeypatch.setattr(package, "__path__", [*package.__path__, str(tmp_path / folder)])
    monkeypatch.setitem(catalog.KINDS, *re.search(r'`"(\w+)": "([\w:]+)"`', page).groups())
    monkeypatch.chdir(tmp_path)
    yield tmp_path / "features" / "naps"
    base._view.cache_clear()
    for name in [name for name in sys.modules if re.match(r"truelap\..*\.naps?\b", name)]:
        del sys.modules[name]


def test_a_new_kind_gets_every_export_and_the_gate(new_kind, capsys):
    outputs = [word for end in ("json", "html", "md", "csv") for word in ("-o", f"old.{end}")]
    assert main(["nap", "1ms", *outputs, "--github", "tracker.json"]) == 0
    assert main(["nap", "80ms", "-o", "new.json"]) == 0
    (nap,) = truelap.load("old.json")
    assert "A nap of 1.00 ms" in words(nap)
    assert all("A nap of 1" in Path(f"old.{end}").read_text() for end in ("html", "md"))
    assert f"wall,{nap.time.median}," in Path("old.csv").read_text()
    assert '"name": "nap"' in Path("tracker.json").read_text()
    assert main(["diff", "old.json", "new.json"]) == 1
    assert "regressed" in capsys.readouterr().out


@pytest.mark.parametrize(
    "wrong", ["View(report)", "View(report, records, None)", "View(nothing, records, benchmarks)"]
)
def test_a_view_without_one_of_its_parts_fails_at_once(new_kind, wrong):
    view = new_kind / "view.py"
    code = view.read_text().replace("import View", "import View, nothing")
    view.write_text(code.replace("View(report, records, benchmarks)", wrong))
    with pytest.raises(TypeError, match="View"):
        main(["nap", "1ms"])


@pytest.mark.parametrize(
    ("changed", "names"),
    [
        (["README.md", "src/truelap/render/text.py"], []),
        (["src/truelap/features/sweeps/api.py", "tests/gpu/test_ranks.py"], ["comparing", "ranks"]),
        (["src/truelap/backends/cuda/cupti.py"], affected.ALL),
        (["src/truelap/features/not_yet_listed/api.py"], affected.ALL),
    ],
)
def test_the_gpu_tests_that_a_change_affects(changed, names):
    assert affected.affected(changed) == [f"tests/gpu/test_{name}.py" for name in names]
    assert all(any(ROOT.glob(pattern)) for pattern in affected.RULES)
    assert set().union(*affected.RULES.values()) == set(affected.ALL)
