"""Keeping a trial from changing its program's checkpoints, logs and experiment trackers."""

import ctypes
import getpass
import mmap
import os
import re
import sys
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

from truelap.introspect import file_calls
from truelap.system import landlock
from truelap.system.overlay import Overlay
from truelap.watching.startup import boot

_MAP_FIXED = 0x10  # sys/mman.h
_SYSTEM = ("/dev", "/proc", "/sys")
# Each cache's variable, its usual place, and the package that needs it to be there. Downloading or
# compiling in each trial would be slow, and compilers do not see the private view of the files.
_CACHES = [
    ("HF_HOME", "{cache}/huggingface", "huggingface_hub"),
    ("HF_HUB_CACHE", "", "huggingface_hub"),
    ("HF_DATASETS_CACHE", "", "datasets"),
    ("TORCH_HOME", "{cache}/torch", "torch"),
    ("TORCH_EXTENSIONS_DIR", "{cache}/torch_extensions", "ninja"),
    ("TORCHINDUCTOR_CACHE_DIR", "", "torch"),
    ("TRITON_CACHE_DIR", "~/.triton", "triton"),
    ("CUDA_CACHE_PATH", "~/.nv", "triton"),
    ("CUPY_CACHE_DIR", "~/.cupy", "cupy"),
]


def _caches() -> Iterator[tuple[str, str]]:
    cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    for name, usual, package in _CACHES:
        if place := os.environ.get(name) or usual.format(cache=cache):
            yield os.path.expanduser(place), package


def variables(folder: Path) -> dict[str, str]:
    """The environment of a trial that may write to `folder`."""
    (temporary := folder / "tmp").mkdir()
    os.makedirs(usual := _usual_compile_cache(), exist_ok=True)
    # Inductor keeps some files below the temporary folder, wherever its cache is said to be.
    (temporary / os.path.basename(usual)).symlink_to(usual)
    for place in (
        place for place, package in _caches() if package in sys.modules or find_spec(package)
    ):
        with suppress(OSError):  # a trial could not make it, and the program could not either
            os.makedirs(place, exist_ok=True)
    return {
        **_for_bytecode(os.path.join(usual, "bytecode")),
        "TMPDIR": str(temporary),
        "TORCHINDUCTOR_CACHE_DIR": os.environ.get("TORCHINDUCTOR_CACHE_DIR") or usual,
        "PYTHONHASHSEED": os.environ.get("PYTHONHASHSEED") or "0",
        boot.FOLDER: "",  # so that `truelap run` neither watches trials, nor applies a plan to them
        boot.PRELUDE: "",
        "WANDB_MODE": "disabled",
        "SWANLAB_MODE": "disabled",
        "NEPTUNE_MODE": "debug",
        "COMET_AUTO_LOG_DISABLE": "1",
        "COMET_START_ONLINE": "0",
        "CLEARML_OFFLINE_MODE": "1",
        "MLFLOW_TRACKING_URI": f"sqlite:///{temporary}/mlflow.db",
        "DISABLE_MLFLOW_INTEGRATION": "TRUE",
    }


def _for_bytecode(place: str) -> dict[str, str]:
    """Many installs have no .pyc files. A trial cannot add them, so each would compile PyTorch."""
    spec = find_spec("torch")
    if spec and spec.cached and os.path.exists(spec.cached):
        return {}
    return {"PYTHONPYCACHEPREFIX": place, "PYTHONDONTWRITEBYTECODE": ""}


def _usual_compile_cache() -> str:
    user = f"uid_{os.getuid()}"
    with suppress(KeyError, OSError):  # as in a container whose user has no name
        user = re.sub(r'[\\/:*?"<>|]', "_", getpass.getuser())
    return os.path.join(tempfile.gettempdir(), f"torchinductor_{user}")


def protect(folder: str, *writable: str, restricts: bool = True) -> None:
    """Give this process a private view of the files. With `restricts`, Linux holds it to that."""
    temporary = os.path.join(folder, "tmp")
    links = [entry.path for entry in os.scandir(temporary) if entry.is_symlink()]
    places = [*(place for place, _ in _caches()), *links, *writable]
    shared = [*_SYSTEM, *map(os.path.realpath, places)]
    # A cache that holds the working directory holds the program's own files too.
    shared = [place for place in shared if not Path.cwd().is_relative_to(place)]
    if restricts:
        landlock.allow_writes_only_in([*shared, folder])
    tempfile.tempdir = None
    file_calls.redirect(Overlay(os.path.join(folder, "view"), [*shared, temporary]))


def detach_open_files() -> None:
    """In a fork, part with the files that the caller has open, and whose positions it shares."""
    import psutil

    _make_maps_private()
    for file in psutil.Process().open_files():
        if file.fd > 2:
            with suppress(OSError):
                own = os.open(file.path if file.mode == "r" else os.devnull, _flags(file.mode))
                os.lseek(own, file.position, os.SEEK_SET)
                os.dup2(own, file.fd)
                os.close(own)


def _make_maps_private() -> None:
    """Writing to a file that the caller has mapped into memory would change the file itself."""
    maps = Path("/proc/self/maps")
    for line in maps.read_bytes().splitlines() if maps.exists() else ():
        span, access, offset, _, _, *name = line.split(maxsplit=5)
        if access == b"rw-s" and name and os.path.isfile(name[0]):
            start, end = (int(edge, 16) for edge in span.split(b"-"))
            with open(name[0], "rb") as file:
                how = mmap.PROT_READ | mmap.PROT_WRITE, mmap.MAP_PRIVATE | _MAP_FIXED, file.fileno()
                place = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
                if ctypes.CDLL(None).mmap(*place, *how, ctypes.c_long(int(offset, 16))) == -1:
                    raise OSError(f"cannot keep the trial from changing {os.fsdecode(name[0])}")


def _flags(mode: str) -> int:
    return os.O_RDONLY if mode == "r" else os.O_RDWR
