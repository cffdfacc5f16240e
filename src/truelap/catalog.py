"""The only registry of the kinds of result, and loading them from a saved file."""

import json
import os
from contextlib import suppress
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from truelap.results.base import Result
from truelap.results.codec import TOO_DEEP, decode
from truelap.results.export import SCHEMA_VERSION
from truelap.trace.exported.stream import looks_like_a_trace

# Each kind's folder in features/, and the class in that folder's result.py.
KINDS = {
    "bench": "timing:Timing",
    "methods": "timers:Methods",
    "cold": "cold:ColdStart",
    "compare": "comparison:Comparison",
    "verify": "correctness:Verification",
    "sweep": "sweeps:Sweep",
    "diff": "regression:Diff",
    "run": "training:Run",
    "loader": "loaders:Tuning",
    "job": "distributed.job:Job",
    "scale": "distributed.scaling:Scaling",
    "profile": "profiling:Profile",
    "profile-diff": "profiling.changes:ProfileDiff",
    "doctor": "doctor:Checkup",
    "optimize": "optimization:Optimization",
}
LARGEST_FILE = 1 << 30  # bytes: about 10,000 results; parsing needs several times as much memory
_CHUNK = 1 << 20  # bytes read at a time, so that the size can be checked while reading
READ_BY_PROFILE = "`truelap profile` reads those, and its -o saves a result"
# Top-level keys that identify other tools' JSON files.
_OTHER_TOOLS = {
    "machine_info": "pytest-benchmark's",
    "traceEvents": "a trace, for ui.perfetto.dev",
    "devices": "NVBench's",
    "context": "Google Benchmark's",
}


class NotResults(ValueError):
    """A file holds something other than saved results, rather than results that cannot be read."""


def class_of(kind: str) -> type[Result]:
    """The class of a kind of result. Its feature is imported only now, when a file needs it."""
    folder, name = KINDS[kind].split(":")
    found: type[Result] = getattr(import_module(f"truelap.features.{folder}.result"), name)
    return found


def load(path: str | os.PathLike[str]) -> list[Any]:
    """The results in a JSON file that truelap saved."""
    with suppress(MemoryError):  # leaving the block frees what was read, for the message's sake
        try:
            if looks_like_a_trace(file := Path(path).expanduser()):
                raise NotResults(f"it is a trace of torch.profiler; {READ_BY_PROFILE}")
            return from_json(_read(file))
        except ValueError as error:
            kind = NotResults if isinstance(error, NotResults) else ValueError
            raise kind(f"cannot read {os.fspath(path)}: {error}") from None
    raise ValueError(f"cannot read {os.fspath(path)}: it is too large for memory")


def _read(path: Path) -> bytes:
    with open(path, "rb") as file:
        size, chunks = os.fstat(file.fileno()).st_size, list[bytes]()
        # A pipe has no size, and may have no end.
        while max(size, len(chunks) * _CHUNK) <= LARGEST_FILE:
            if not (chunk := file.read(_CHUNK)):
                return b"".join(chunks)
            chunks.append(chunk)
    raise ValueError(f"it is larger than {LARGEST_FILE >> 30} GiB, the most that truelap reads")


def from_json(content: bytes) -> list[Result]:
    document = _parse(content)
    if not isinstance(document, dict) or "schema_version" not in document:
        keys = document if isinstance(document, dict) else ()
        whose = next((f"it looks like {_OTHER_TOOLS[k]}" for k in _OTHER_TOOLS if k in keys), None)
        raise NotResults(f"it is JSON, but not truelap's ({whose or 'it has no schema_version'})")
    version = decode(int, document["schema_version"], "schema_version")
    if version > SCHEMA_VERSION:
        problem = f"its schema version is {version}, newer than this truelap's {SCHEMA_VERSION}"
        raise ValueError(f"{problem}; upgrade truelap")
    if version < 1:
        raise ValueError(f"truelap has no schema version {version}")
    shared = decode(dict[str, Any], document.get("environment", {}), "environment")
    entries = decode(list, document.get("results"), "results")
    return [_decode_result(entry, shared, f"results[{i}]") for i, entry in enumerate(entries)]


def _decode_result(entry: Any, environment: dict[str, Any], where: str) -> Result:
    entry = {"environment": environment, **decode(dict, entry, where)}
    kind = decode(str, entry.get("kind"), f"{where}.kind")
    if kind not in KINDS:
        raise ValueError(f"{where} is of kind {kind!r}, which needs a newer truelap")
    result: Result = decode(class_of(kind), entry, where)
    return result


def _parse(content: bytes) -> Any:
    if not content.strip():
        raise NotResults("it is empty")
    try:
        # Given bytes, json detects UTF-8, UTF-16 and byte order marks.
        return json.loads(content, parse_constant=_refuse_non_finite)
    except json.JSONDecodeError as error:
        if error.doc.lstrip().startswith("{"):
            raise ValueError(f"its JSON is cut short or damaged ({error})") from None
        raise NotResults("it is not JSON; only results saved as .json can be loaded") from None
    except UnicodeDecodeError as error:
        if error.reason in ("truncated data", "unexpected end of data"):
            raise ValueError("it is cut short, in the middle of a character") from None
        raise ValueError("it is not text in UTF-8 or UTF-16") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def _refuse_non_finite(constant: str) -> NoReturn:
    raise ValueError(f"it holds {constant}, which truelap never saves")
