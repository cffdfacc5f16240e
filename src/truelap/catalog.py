"""The saved file: one JSON object with a schema version, the environment and the results."""

import json
import os
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NoReturn

from truelap.features.cold.result import ColdStart
from truelap.features.comparison.result import Comparison
from truelap.features.correctness.result import Verification
from truelap.features.distributed.job.result import Job, Scaling
from truelap.features.doctor.result import Checkup
from truelap.features.loaders.result import Tuning
from truelap.features.regression.result import Diff
from truelap.features.sweeps.result import Sweep
from truelap.features.timers.result import Methods
from truelap.features.timing.result import Timing
from truelap.features.training.result import Run
from truelap.results.base import Result
from truelap.results.codec import TOO_DEEP, decode

SCHEMA_VERSION = 1
LARGEST_FILE, _PART = 1 << 30, 1 << 20
# Keys by which other tools' files are known.
_OTHER_TOOLS = {
    "machine_info": "pytest-benchmark's",
    "traceEvents": "a trace, for ui.perfetto.dev",
    "devices": "NVBench's",
    "context": "Google Benchmark's",
}
_KINDS = {
    kind.kind: kind
    for kind in (
        *(Timing, Checkup, ColdStart, Methods, Comparison, Verification, Sweep, Diff),
        *(Run, Tuning, Job, Scaling),
    )
}


def to_json(results: Sequence[Result]) -> str:
    shared = results[0].environment if results else {}
    entries = [{"kind": result.kind, **_fields(result)} for result in results]
    for entry in entries:
        # A result from another machine, as in a merged file, keeps its own.
        if entry["environment"] == shared:
            del entry["environment"]
    document = {"schema_version": SCHEMA_VERSION, "environment": shared, "results": entries}
    return json.dumps(document, allow_nan=False, default=_fields) + "\n"


def _fields(record: Any) -> dict[str, Any]:
    """Unlike `asdict`, this does not copy every sample."""
    return {field.name: getattr(record, field.name) for field in fields(record)}


def load(path: str | os.PathLike[str]) -> list[Any]:
    """The results in a JSON file that truelap saved."""
    try:
        return from_json(_read(Path(path).expanduser()))
    except ValueError as error:
        raise ValueError(f"cannot read {os.fspath(path)}: {error}") from None


def _read(path: Path) -> bytes:
    with open(path, "rb") as file:
        size, parts = os.fstat(file.fileno()).st_size, list[bytes]()
        # A pipe has no size, and may have no end.
        while max(size, len(parts) * _PART) <= LARGEST_FILE:
            if not (part := file.read(_PART)):
                return b"".join(parts)
            parts.append(part)
    raise ValueError(f"it is larger than {LARGEST_FILE >> 30} GiB, the most that truelap reads")


def from_json(content: bytes) -> list[Result]:
    document = _parse(content)
    if not isinstance(document, dict) or "schema_version" not in document:
        keys = document if isinstance(document, dict) else ()
        whose = next((f"it looks like {_OTHER_TOOLS[k]}" for k in _OTHER_TOOLS if k in keys), None)
        raise ValueError(f"it is JSON, but not truelap's ({whose or 'it has no schema_version'})")
    version = decode(int, document["schema_version"], "schema_version")
    if version > SCHEMA_VERSION:
        raise ValueError(
            f"its schema version is {version}, newer than this truelap's {SCHEMA_VERSION}; "
            "upgrade truelap"
        )
    if version < 1:
        raise ValueError(f"truelap has no schema version {version}")
    shared = decode(dict[str, Any], document.get("environment", {}), "environment")
    entries = decode(list, document.get("results"), "results")
    return [_result(entry, shared, f"results[{i}]") for i, entry in enumerate(entries)]


def _result(entry: Any, environment: dict[str, Any], where: str) -> Result:
    entry = {"environment": environment, **decode(dict, entry, where)}
    kind = decode(str, entry.get("kind"), f"{where}.kind")
    if kind not in _KINDS:
        raise ValueError(f"{where} is of kind {kind!r}, which needs a newer truelap")
    result: Result = decode(_KINDS[kind], entry, where)
    return result


def _parse(content: bytes) -> Any:
    if not content.strip():
        raise ValueError("it is empty")
    try:
        # Given bytes, json detects UTF-8, UTF-16 and byte order marks.
        return json.loads(content, parse_constant=_refuse)
    except json.JSONDecodeError as error:
        if error.doc.lstrip().startswith("{"):
            raise ValueError(f"its JSON is cut short or damaged ({error})") from None
        raise ValueError("it is not JSON; only results saved as .json can be loaded") from None
    except UnicodeDecodeError as error:
        if error.reason in ("truncated data", "unexpected end of data"):
            raise ValueError("it is cut short, in the middle of a character") from None
        raise ValueError("it is not text in UTF-8 or UTF-16") from None
    except RecursionError:
        raise ValueError(TOO_DEEP) from None


def _refuse(constant: str) -> NoReturn:
    raise ValueError(f"it holds {constant}, which truelap never saves")
