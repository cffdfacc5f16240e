"""The user's files: a function in a script, or saved results."""

import glob
import importlib.util
import sys
from collections import defaultdict
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from truelap.catalog import load


def split_target(target: str) -> tuple[Path, str]:
    file, _, name = target.rpartition(":")
    if not file or not name.isidentifier():
        raise ValueError(f"{target!r} should name a file and a function in it, as in model.py:make")
    if not Path(file).expanduser().is_file():
        raise FileNotFoundError(f"there is no file {file}")
    return Path(file).expanduser().resolve(), name


def import_script(path: Path) -> ModuleType:
    """Not as `__main__`, so that only its definitions run. It can import its neighbours."""
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "_script"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    loader.exec_module(module)
    return module


def function_in(module: ModuleType, name: str) -> Any:
    if not callable(found := getattr(module, name, None)):
        raise ValueError(f"{Path(str(module.__file__)).name} has no function {name!r}")
    return found


def results_in(places: Sequence[str]) -> dict[str, list[Any]]:
    return {file: load(file) for file in paths_in(places)}


def merged(places: Sequence[str]) -> list[Any]:
    """A result that several files hold counts once, as a folder may hold its own merge."""
    results: list[Any] = []
    earlier: defaultdict[object, list[Any]] = defaultdict(list)
    for in_file in results_in(places).values():
        new = [result for result in in_file if result not in earlier[_origin(result)]]
        for result in new:
            earlier[_origin(result)].append(result)
        results += new
    return results


def _origin(result: Any) -> object:
    """Results cannot be hashed; this keeps the search for an equal one short."""
    return result.name, result.created, str(result.environment.get("process"))


def paths_in(places: Sequence[str]) -> list[str]:
    """A place is a file, a folder of .json files, or a pattern."""
    files = []
    for place in places:
        path = Path(place).expanduser()
        if path.is_dir():
            found = sorted(map(str, path.glob("*.json")))
        else:
            found = [place] if path.exists() else sorted(glob.glob(str(path)))
        if not found:
            raise FileNotFoundError(f"there are no saved results at {place}")
        files += found
    return files
