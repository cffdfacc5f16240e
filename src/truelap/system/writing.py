"""Writing a file whole or not at all, and finding out early whether that can be done."""

import os
import shutil
import uuid
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

REPORTS, PICTURES = (".json", ".html", ".md", ".csv"), (".png", ".svg")


def destination(path: str | os.PathLike[str], suffixes: Collection[str] = REPORTS) -> Path:
    """The file that saving to `path` would write. Raises now, before measuring, if it cannot."""
    shown = os.fspath(path)
    if Path(path).suffix.lower() not in suffixes:
        raise ValueError(f"cannot write {shown}: its name must end in {', '.join(suffixes)}")
    target = Path(os.path.realpath(Path(path).expanduser()))
    if os.path.isdir(target):
        raise IsADirectoryError(f"cannot write {shown}: it is a folder")
    if not os.path.isdir(target.parent):
        raise FileNotFoundError(f"cannot write {shown}: there is no folder {target.parent}")
    if os.path.exists(target) and not target.is_file():
        raise OSError(f"cannot write {shown}: it is a device or a pipe")
    if os.path.exists(target) and not os.access(target, os.W_OK):
        raise PermissionError(f"cannot write {shown}: permission denied")
    with _draft_of(target, shown) as draft:  # only trying shows what a file system refuses
        with suppress(FileNotFoundError):
            target.stat()
        draft.touch()
    return target


@contextmanager
def _draft_of(target: Path, shown: str) -> Iterator[Path]:
    draft = target.with_name(f".truelap-{uuid.uuid4().hex}.tmp")
    try:
        yield draft
    except OSError as error:
        raise type(error)(error.errno, f"cannot write {shown}: {error.strerror}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(target: Path, content: bytes) -> None:
    with _draft_of(target, str(target)) as draft:
        with open(draft, "xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
