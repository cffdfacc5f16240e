"""Sending the file operations of Python and of common libraries through an `Overlay`."""

import os
import posix
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial, update_wrapper
from typing import Any

from truelap.introspect.imports import when_imported
from truelap.introspect.patching import Function, find
from truelap.system.overlay import Overlay

# What a function does with a path.
_READS, _READS_LINK, _REPLACES, _EDITS, _OVERWRITES = range(5)
_PathUse = tuple[int, str, int]  # the argument's position, its name, and one of the above

_MOVES = [(0, "src", _REPLACES), (1, "dst", _REPLACES)]
_REDIRECTED: dict[str, list[_PathUse]] = {
    **{f"os:{name}": [(0, "path", _READS)] for name in ("stat", "access", "listdir", "chdir")},
    **{f"os:{name}": [(0, "path", _READS)] for name in ("statvfs", "listxattr", "getxattr")},
    **{f"os:{name}": [(0, "path", _READS_LINK)] for name in ("lstat", "readlink")},
    **{f"os:{name}": [(0, "path", _REPLACES)] for name in ("remove", "unlink", "mkdir", "mkfifo")},
    **{f"os:{name}": [(0, "path", _EDITS)] for name in ("rmdir", "truncate", "utime", "setxattr")},
    **{f"os:{name}": [(0, "path", _EDITS)] for name in ("chmod", "chown")},
    "os:rename": _MOVES,
    "os:replace": _MOVES,
    "os:link": [(0, "src", _EDITS), (1, "dst", _REPLACES)],
    "os:symlink": [(1, "dst", _REPLACES)],
    # These open their files in compiled code.
    "torch:save": [(1, "f", _OVERWRITES)],
    "torch:load": [(0, "f", _READS)],
    "torch:jit.save": [(1, "f", _OVERWRITES)],
    "torch:jit.ScriptModule.save": [(1, "f", _OVERWRITES)],
    "safetensors:serialize_file": [(1, "filename", _OVERWRITES)],
    **{
        f"safetensors.{framework}:{name}": [use]
        for framework in ("torch", "numpy")
        for name, use in (
            ("serialize_file", (1, "filename", _OVERWRITES)),
            ("load_file", (0, "filename", _READS)),
        )
    },
    "sqlite3:connect": [(0, "database", _EDITS)],
    "sqlite3:dbapi2.connect": [(0, "database", _EDITS)],
    "cv2:imwrite": [(0, "filename", _OVERWRITES)],
}
_FOLDER_ARGUMENTS = {"path": "dir_fd", "src": "src_dir_fd", "dst": "dst_dir_fd"}
_NO_FILE = ("", ":memory:")


def redirect(overlay: Overlay) -> None:
    """For the rest of this process."""
    calls = _Calls(overlay)
    hooks: dict[str, Function] = {
        path: partial(calls.with_paths, uses) for path, uses in _REDIRECTED.items()
    }
    hooks |= dict.fromkeys(("builtins:open", "io:open"), calls.open)
    hooks |= {"os:open": calls.open_descriptor, "os:scandir": calls.scan, "os:getcwd": calls.cwd}
    hooks |= {"shutil:rmtree": calls.remove_tree, "h5py:File.__init__": calls.open_hdf5}
    for path, hook in hooks.items():
        when_imported(path.partition(":")[0], partial(_replace, path, hook))
    # Python 3.10's pathlib keeps its own references to these functions.
    accessor = find("pathlib:_NormalAccessor.open")
    for name in vars(accessor[0]).keys() & vars(posix).keys() if accessor else ():
        if accessor and not name.startswith("__"):
            setattr(accessor[0], name, staticmethod(open if name == "open" else getattr(os, name)))
    # A fork may have taken names from these libraries, as by `from torch import save`, already.
    when_imported("torch", partial(_replace, "torch:serialization.save", hooks["torch:save"]))


def _replace(path: str, hook: Function) -> None:
    if point := find(path):
        original = getattr(*point)
        # Unlike a function, and like a built-in one, a partial is no method if a class holds it.
        made: Function = partial(hook, original)
        if isinstance(point[0], type):
            made = lambda *args, **kwargs: hook(original, *args, **kwargs)  # noqa: E731
        setattr(*point, update_wrapper(made, original))


class _Calls:
    def __init__(self, overlay: Overlay) -> None:
        self._overlay = overlay

    def _path(self, given: Any, use: int, folder: int | None = None) -> Any:
        """The path to use in place of one that is given. Anything else stays as it is."""
        if not isinstance(given, (str, bytes, os.PathLike)):
            return given
        if (path := os.fsdecode(given)) in _NO_FILE or path.startswith("file:"):
            return given
        if folder is not None:
            path = os.path.join(posix.readlink(f"/proc/self/fd/{folder}"), path)
        if use == _REPLACES:
            real = self._overlay.to_replace(path)
        elif use in (_EDITS, _OVERWRITES):
            real = self._overlay.to_write(path, keeps_content=use == _EDITS)
        else:
            real = self._overlay.to_read(path, follow=use == _READS)
        if real in (path, os.path.join(posix.getcwd(), path)) and folder is None:
            return given
        return os.fsencode(real) if isinstance(os.fspath(given), bytes) else real

    def with_paths(self, uses: list[_PathUse], call: Function, /, *args: Any, **named: Any) -> Any:
        given = list(args)
        for position, name, use in uses:
            folder = named.get(_FOLDER_ARGUMENTS.get(name, ""), named.get("dir_fd"))
            use = _READS_LINK if use == _READS and named.get("follow_symlinks") is False else use
            if position < len(given):
                given[position] = self._path(given[position], use, folder)
            elif name in named:
                named[name] = self._path(named[name], use, folder)
            elif call is posix.listdir:
                given.append(self._path(".", use))
        return call(*given, **named)

    def open(self, call: Function, /, file: Any, mode: str = "r", *args: Any, **named: Any) -> Any:
        if named.get("opener"):  # which has its own way to the file, through `os.open`
            return call(file, mode, *args, **named)
        return call(self._path(file, _use_of(mode)), mode, *args, **named)

    def open_hdf5(
        self, call: Function, /, own: Any, name: Any, mode: str = "r", *args: Any, **named: Any
    ) -> Any:
        return call(own, self._path(name, _use_of(mode)), mode, *args, **named)

    def open_descriptor(
        self, call: Function, /, path: Any, flags: int, *args: Any, **named: Any
    ) -> Any:
        use = _EDITS if flags & (os.O_WRONLY | os.O_RDWR | os.O_CREAT) else _READS
        use = _REPLACES if flags & os.O_EXCL else _OVERWRITES if flags & os.O_TRUNC else use
        return call(self._path(path, use, named.get("dir_fd")), flags, *args, **named)

    def scan(self, call: Function, /, path: Any = None) -> Any:
        path = "." if path is None else path
        real = self._path(path, _READS)
        return call(path) if real is path else _Listing(os.fspath(path), posix.listdir(real))

    def cwd(self, call: Callable[[], str], /) -> str:
        return self._overlay.outside(call())

    def remove_tree(self, call: Function, /, path: Any, *args: Any, **named: Any) -> None:
        if named.get("dir_fd") is not None or not self._overlay.remove_tree(os.fsdecode(path)):
            call(path, *args, **named)


def _use_of(mode: object) -> int:
    uses = {"x": _REPLACES, "w": _OVERWRITES, "a": _EDITS, "+": _EDITS}
    return next((use for letter, use in uses.items() if letter in str(mode)), _READS)


class _ListedEntry(os.PathLike[Any]):
    """Stands in for `os.DirEntry`, which would show the overlay's links."""

    def __init__(self, folder: Any, name: Any) -> None:
        self.name, self.path = name, os.path.join(folder, name)

    def __fspath__(self) -> Any:
        return self.path

    def is_symlink(self) -> bool:
        return os.path.islink(self.path)

    def is_junction(self) -> bool:
        return False

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path) and (follow_symlinks or not self.is_symlink())

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path) and (follow_symlinks or not self.is_symlink())

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path, follow_symlinks=follow_symlinks)

    def inode(self) -> int:
        return self.stat(follow_symlinks=False).st_ino


class _Listing(ExitStack, Iterator[_ListedEntry]):
    """Stands in for what `os.scandir` returns."""

    def __init__(self, folder: Any, names: list[Any]) -> None:
        super().__init__()
        self._entries = (_ListedEntry(folder, name) for name in names)

    def __next__(self) -> _ListedEntry:
        return next(self._entries)
