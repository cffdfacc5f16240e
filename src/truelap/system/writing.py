"""Writing a file whole or not at all, and finding out early whether that can be done."""

import os
import shutil
import uuid
from collections.abc import Collection
from pathlib import Path

REPORTS, PICTURES = (".json", ".html", ".md", ".csv"), (".png", ".svg")


def destination(path: str | os.PathLike[str], suffixes: Collection[str] = REPORTS) -> Path:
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
