"""A private view of the file system, in which a program can write and delete without harm.

The view is a tree of folders that mirrors `/`. A folder that the program changes is filled with
links to its real entries. Writing a file then replaces its link, and deleting it removes the link.
"""

import errno
import fcntl
import os
import posix  # the functions of `os`, which stay as they are when those are redirected
import stat
from collections.abc import Collection
from contextlib import ExitStack
from io import FileIO
from shutil import copyfileobj
from typing import NamedTuple

_OWN_LINK = "/./"  # how the targets of the view's links start, unlike those of the program's
_MOST_LINKS = 40  # followed in one path, as in Linux


class _Resolved(NamedTuple):
    seen: str  # the path as the program sees it, with its links resolved
    real: str  # where its content is
    is_shared: bool = False


class Overlay:
    """Gives the real path to use in place of each that the program names."""

    def __init__(self, root: str, shared: Collection[str]) -> None:
        """`root` is made at the first write. Folders in `shared`, such as caches, stay real."""
        self.root, self._shared = root, frozenset(shared)

    def outside(self, path: str) -> str:
        """An absolute path as the program should see it, even if it has learnt of the view's."""
        inside = f"{path}/".startswith(f"{self.root}/")
        return path.removeprefix(self.root) or "/" if inside else path

    def to_read(self, path: str, follow: bool = True) -> str:
        return self._find(path, follow).real if _mode(self.root) else path

    def to_replace(self, path: str) -> str:
        """The path for making, renaming or removing an entry of a folder."""
        with self._changing():
            found = self._find(path, follow=False)
            return found.real if found.is_shared else self._entry(found.seen)

    def to_write(self, path: str, keeps_content: bool) -> str:
        """The path for changing a file itself."""
        with self._changing():
            seen, real, is_shared = self._find(path, follow=True)
            mode = _mode(real)
            if is_shared or (mode and not stat.S_ISREG(mode) and not stat.S_ISDIR(mode)):
                return real  # a device or a pipe has no content to lose
            if stat.S_ISDIR(mode):
                return self._own_folder(self._entry(seen))
            if _own_target(entry := self._entry(seen)):
                posix.unlink(entry)
                with FileIO(entry, "x") as copy:
                    if keeps_content:
                        with FileIO(real) as original:
                            copyfileobj(original, copy)
            return entry

    def remove_tree(self, path: str) -> bool:
        """Remove a folder with all in it. False if it is none, or is not in the view."""
        found = self._find(path, follow=False) if _mode(self.root) else _Resolved(path, path)
        if not stat.S_ISDIR(_mode(found.real)):
            return False
        if is_own := (entry := self.to_replace(path)).startswith(f"{self.root}/"):
            _remove(entry)
        return is_own

    def _changing(self) -> ExitStack:
        """Keep the program's other threads and processes from changing the view meanwhile."""
        with ExitStack() as stack:
            lock = stack.enter_context(FileIO(f"{self.root}.lock", "a"))
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not _mode(self.root):
                _fill(f"{self.root}.new", "")
                posix.rename(f"{self.root}.new", self.root)
            return stack.pop_all()

    def _find(self, path: str, follow: bool) -> _Resolved:
        whole = path if path.startswith("/") else f"{posix.getcwd()}/{path}"
        waiting, trail, links = self.outside(whole).split("/")[::-1], [("", self.root)], 0
        while waiting:
            if (name := waiting.pop()) in ("", ".", ".."):
                del trail[max(1, len(trail) - (name == "..")) :]
                continue
            seen, real = (f"{folder}/{name}" for folder in trail[-1])
            if seen in self._shared and ".." not in waiting:
                seen = "/".join([seen, *reversed(waiting)])
                return _Resolved(seen, seen, True)
            real = _own_target(real) or real
            if not ((follow or any(waiting)) and (target := _target(real))):
                trail.append((seen, real))
            elif (links := links + 1) > _MOST_LINKS:
                raise OSError(errno.ELOOP, os.strerror(errno.ELOOP), path)
            else:
                del trail[1 if target.startswith("/") else len(trail) :]
                waiting += reversed(self.outside(target).split("/"))
        return _Resolved(*trail[-1])

    def _entry(self, seen: str) -> str:
        """A path's place in the view, with all the folders above it made the view's own."""
        place = self.root
        for name in seen.split("/")[1:]:
            place = f"{self._own_folder(place)}/{name}"
        return place

    def _own_folder(self, place: str) -> str:
        if real := _own_target(place):
            if not stat.S_ISDIR(_mode(real)):
                raise NotADirectoryError(errno.ENOTDIR, os.strerror(errno.ENOTDIR), real)
            _fill(f"{self.root}.new", real)
            posix.unlink(place)
            posix.rename(f"{self.root}.new", place)
        elif not _mode(place):  # a shell's `mkdir`, which is not redirected, was to make it
            posix.mkdir(place)
        return place


def _fill(folder: str, real: str) -> None:
    names = posix.listdir(real or "/")
    posix.mkdir(folder)
    for name in names:
        posix.symlink(f"{_OWN_LINK}{real[1:]}/{name}".replace("//", "/"), f"{folder}/{name}")


def _remove(entry: str) -> None:
    if not stat.S_ISDIR(_mode(entry)):
        return posix.unlink(entry)
    for name in posix.listdir(entry):
        _remove(f"{entry}/{name}")
    return posix.rmdir(entry)


def _mode(path: str) -> int:
    """The type and permissions of an entry itself; 0 if there is none."""
    try:
        return posix.lstat(path).st_mode
    except OSError:
        return 0


def _target(path: str) -> str:
    try:
        return posix.readlink(path)
    except OSError:
        return ""


def _own_target(path: str) -> str:
    target = _target(path)
    return target[len(_OWN_LINK) - 1 :] if target.startswith(_OWN_LINK) else ""
