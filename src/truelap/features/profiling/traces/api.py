"""`read_trace`: the profile of a job that torch.profiler has recorded."""

import glob
import os
from collections.abc import Sequence
from pathlib import Path

from truelap.core.collector import without_full_collections
from truelap.core.log import progress_bar, telling_of_long_work
from truelap.features.profiling.result import Profile
from truelap.features.profiling.traces.analysis import profile_of
from truelap.features.profiling.traces.job_sums import JobSums
from truelap.trace.exported import event_tables
from truelap.trace.exported.stream import NotATrace, has_traces_suffix

_PAUSE = 5.0  # seconds between two lines of progress
_YOUNGEST = 200_000  # new objects between collections, which otherwise take up to 3% of the time


def read_trace(path: str | os.PathLike[str]) -> Profile:
    """The profile of a torch.profiler file (.json or .json.gz), or of a folder with one job's.

    It needs neither a GPU nor PyTorch. Raises ValueError if the files hold no job to profile.
    """
    with telling_of_long_work("the trace", pause=_PAUSE):
        return read([os.fspath(path)])


@without_full_collections(youngest=_YOUNGEST)
def read(patterns: Sequence[str], name: str | None = None) -> Profile:
    """Each pattern is a file, a folder or a glob. Files that are no traces are left out."""
    paths = list({path.resolve(): path for each in patterns for path in _files(each)}.values())
    sums, left_out = JobSums(), dict[Path, str]()
    for done, path in enumerate(paths):
        if len(paths) > 1:
            progress_bar(f"of {len(paths):,} files", done / len(paths))
        try:
            sums.add(path.name, event_tables.read(path))
        except NotATrace as error:
            left_out[path] = str(error)
        except ValueError as error:
            raise ValueError(f"cannot read {path}: {error}") from None
    if not sums.ranks:
        others = f"; nor are the {len(paths) - 1:,} other files traces" if paths[1:] else ""
        raise ValueError(f"cannot read {paths[0]}: {left_out[paths[0]]}{others}")
    given = Path(patterns[0]).expanduser()
    is_one_file = len(patterns) == 1 and given.is_file()
    title = given.name if is_one_file else paths[0].resolve().parent.name
    skipped = {path.name: why for path, why in left_out.items()}
    return profile_of(sums, name or title, is_one_file, skipped)


def _files(pattern: str) -> list[Path]:
    path = Path(pattern).expanduser()
    if path.is_dir():
        if found := sorted(p for p in path.iterdir() if has_traces_suffix(p.name) and p.is_file()):
            return found
        raise FileNotFoundError(f"the folder {pattern} has no .json or .json.gz file")
    if found := [path] if path.exists() else sorted(map(Path, glob.glob(str(path)))):
        return found
    raise FileNotFoundError(f"there is no file {pattern}")
