"""The files that a command writes: checked before anything is measured, and written after."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from truelap.catalog import load
from truelap.cli import files
from truelap.cli.flags import EXPORTS
from truelap.results.base import Result
from truelap.system.writing import PICTURES, REPORTS, destination

_PLOT = "plot"


class Destination(NamedTuple):
    path: Path  # absolute, since the code being timed may change the working directory
    format: str | None = None  # a key of EXPORTS, or _PLOT; None to go by the file's extension

    def of_rank(self, number: int | str) -> "Destination":
        return self._replace(path=self.path.with_suffix(f".rank{number}{self.path.suffix}"))


def asked_for(arguments: Namespace) -> list[Destination]:
    """The files that the flags name. Raises if one cannot be written, or must not be."""
    named: list[tuple[str, str | None]] = [(path, None) for path in arguments.output]
    named += [(path, key) for key in (*EXPORTS, _PLOT) if (path := getattr(arguments, key, None))]
    for path, key in named:
        destination(path, PICTURES if key == _PLOT else [".json"] if key else REPORTS)
    outputs = [Destination(Path(path).expanduser().absolute(), key) for path, key in named]
    _require_no_overwriting(outputs, arguments)
    return outputs


def _require_no_overwriting(outputs: Sequence[Destination], arguments: Namespace) -> None:
    """A diff or an export must not replace saved results. A merge may replace one of its inputs."""

    def inputs(*options: str) -> set[Path]:
        places = [place for option in options for place in getattr(arguments, option, ())]
        return {Path(file).expanduser().resolve() for file in files.paths_in(places)}

    saved = {output.path.resolve() for output in outputs if not output.format}
    lost = saved & inputs("sides", "old", "new")
    if exports := [output.path.resolve() for output in outputs if output.format]:
        kept = saved | inputs("files")
        lost |= {path for path in exports if path in kept or exports.count(path) > 1}
    if lost:
        raise ValueError(f"{min(lost).name} is named twice, so writing it would lose its content")
    # This happens with `--perfetto *.json`, where the first match becomes the export's name.
    if occupied := next(filter(_holds_results, exports), None):
        problem = f"{occupied.name} holds saved results, which the export would replace"
        raise ValueError(f"{problem}; name another file")


def _holds_results(path: Path) -> bool:
    try:
        return bool(load(path))
    except (OSError, ValueError):
        return False


def write(wanted: Iterable[tuple[Destination, Sequence[Result]]]) -> None:
    """Write every file, even if an earlier one fails; then raise the first error."""
    from truelap.results.export import plot, save

    errors = []
    for (path, key), results in wanted:
        try:
            if key != _PLOT:
                save(results, path, format=key)
            elif results:
                plot(results[0], path)
        except (OSError, ValueError) as error:
            errors.append(error)
    if errors:
        raise errors[0]
