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

from truelap.catalog import READ_BY_PROFILE, load
from truelap.cli.values import unicode_text
from truelap.trace.exported.stream import looks_like_a_trace


def split_target(target: str) -> tuple[Path, str]:
    file, _, name = target.rpartition(":")
    name = unicode_text(name)
    if not file or not name.isidentifier():
        raise ValueError(f"{target!r} should name a file and a function in it, as in model.py:make")
    if not Path(file).expanduser().is_file():
        raise FileNotFoundError(f"there is no file {file}")
    return Path(file).expanduser().resolve(), name


def import_script(path: Path) -> ModuleType:
    """Import a file, but not as `__main__`, so that only its definitions run."""
    name = path.stem if path.stem.isidentifier() and path.stem not in sys.modules else "_script"
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))  # so that it can import the files beside it
    loader.exec_module(module)
    return module


def function_in(module: ModuleType, name: str) -> Any:
    if not callable(found := getattr(module, name, None)):
        raise ValueError(f"{Path(str(module.__file__)).name} has no function {name!r}")
    return found


def results_in(patterns: Sequence[str]) -> dict[str, list[Any]]:
    return {file: load(file) for file in paths_in(patterns)}


def merged(patterns: Sequence[str]) -> list[Any]:
    """All results in the files, without repeats: a folder may hold a merge of its own files."""
    results: list[Any] = []
    earlier: defaultdict[object, list[Any]] = defaultdict(list)
    for in_file in results_in(patterns).values():
        new = [result for result in in_file if result not in earlier[_lookup_key(result)]]
        for result in new:
            earlier[_lookup_key(result)].append(result)
        results += new
    return results


def _lookup_key(result: Any) -> object:
    """A key that equal results share. Results cannot be hashed, and comparing all pairs is slow."""
    return result.name, result.created, str(result.environment.get("process"))


def paths_in(patterns: Sequence[str]) -> list[str]:
    """Expand each file name, folder of .json files or glob pattern into file names."""
    files = []
    for pattern in patterns:
        path = Path(pattern).expanduser()
        if path.is_dir():
            found = sorted(map(str, path.glob("*.json")))
        else:
            found = [pattern] if path.exists() else sorted(glob.glob(str(path)))
        if not found:
            has_traces = path.is_dir() and any(map(looks_like_a_trace, path.glob("*.gz")))
            hint = f", only traces of torch.profiler; {READ_BY_PROFILE}" if has_traces else ""
            raise FileNotFoundError(f"there are no saved results at {pattern}{hint}")
        files += found
    return files
