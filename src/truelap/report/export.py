"""Writing results to a file, whole or not at all."""

import os
import shutil
import uuid
from collections.abc import Callable, Collection, Iterable, Sequence
from pathlib import Path

from truelap.report.pages import to_html, to_markdown
from truelap.report.table import to_csv
from truelap.report.trackers import to_bencher, to_github
from truelap.results.base import Result
from truelap.results.store import to_json

_FORMATS: dict[str, Callable[[Sequence[Result]], str]] = {
    ".json": to_json,
    ".html": to_html,
    ".md": to_markdown,
    ".csv": to_csv,
}
_TRACKERS = {"github": to_github, "bencher": to_bencher}


def save(
    results: Result | Iterable[Result], path: str | os.PathLike[str], *, format: str | None = None
) -> None:
    """Write one result or several. The extension picks the format; only .json can be loaded.

    `format` can instead ask for the JSON of "github" (github-action-benchmark) or "bencher".
    """
    items = (
        [results]
        if isinstance(results, Result) or not isinstance(results, Iterable)
        else list(results)
    )
    for item in items:
        if not isinstance(item, Result):
            raise TypeError(f"only truelap's results can be saved, not {type(item).__name__}")
    if format not in (None, *_TRACKERS):
        raise ValueError(f"format must be one of {', '.join(_TRACKERS)}, not {format!r}")
    target = destination(path, [".json"]) if format else destination(path)
    write = _TRACKERS[format] if format else _FORMATS[Path(path).suffix.lower()]
    write_whole(target, write(items).encode())


def destination(path: str | os.PathLike[str], suffixes: Collection[str] = _FORMATS) -> Path:
    """The file that `save` would write. Raises now what would otherwise come after measuring."""
    shown = os.fspath(path)
    if Path(path).suffix.lower() not in suffixes:
        raise ValueError(f"cannot write {shown}: its name must end in {', '.join(suffixes)}")
    target = Path(os.path.realpath(Path(path).expanduser()))
    if target.is_dir():
        raise IsADirectoryError(f"cannot write {shown}: it is a folder")
    if not target.parent.is_dir():
        raise FileNotFoundError(f"cannot write {shown}: there is no folder {target.parent}")
    if not all(os.access(p, os.W_OK) for p in (target, target.parent) if p.exists()):
        raise PermissionError(f"cannot write {shown}: permission denied")
    return target


def write_whole(target: Path, content: bytes) -> None:
    draft = target.with_name(f".truelap-{uuid.uuid4().hex}.tmp")
    try:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    finally:
        draft.unlink(missing_ok=True)
