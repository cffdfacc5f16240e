"""The files that a command writes: checked before anything is measured, and written after."""

from argparse import Namespace
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from truelap.catalog import load
from truelap.cli import files
from truelap.results.base import Result
from truelap.system.writing import PICTURES, REPORTS, destination

EXPORTS = {
    "perfetto": "export timelines for ui.perfetto.dev",
    "github": "export for github-action-benchmark",
    "bencher": "export for Bencher",
}
_PLOT = "plot"


class Destination(NamedTuple):
    path: Path
    """Absolute, since the code being timed may change the folder."""
    format: str | None = None

    def of_rank(self, number: int | str) -> "Destination":
        return self._replace(path=self.path.with_suffix(f".rank{number}{self.path.suffix}"))


def asked_for(arguments: Namespace) -> list[Destination]:
    named: list[tuple[str, str | None]] = [(path, None) for path in arguments.output]
    named += [(path, key) for key in (*EXPORTS, _PLOT) if (path := getattr(arguments, key, None))]
    for path, key in named:
        destination(path, PICTURES if key == _PLOT else [".json"] if key else REPORTS)
    outputs = [Destination(Path(path).expanduser().absolute(), key) for path, key in named]
    _require_no_loss(outputs, arguments)
    return outputs


def _require_no_loss(outputs: Sequence[Destination], arguments: Namespace) -> None:
    """A diff or an export must not replace results. A merge may replace one of its own parts."""

    def read(*options: str) -> set[Path]:
        places = [place for option in options for place in getattr(arguments, option, ())]
        return {Path(file).expanduser().resolve() for file in files.paths_in(places)}

    saved = {output.path.resolve() for output in outputs if not output.format}
    lost = saved & read("sides", "old", "new")
    if exports := [output.path.resolve() for output in outputs if output.format]:
        kept = saved | read("files")
        lost |= {path for path in exports if path in kept or exports.count(path) > 1}
    if lost:
        raise ValueError(f"{min(lost).name} is named twice, and writing it would lose its content")
    # As after `--perfetto *.json`, where the shell makes the first result the export's name.
    if taken := next(filter(_holds_results, exports), None):
        raise ValueError(
            f"{taken.name} holds saved results, which the export would replace; name another file"
        )


def _holds_results(path: Path) -> bool:
    try:
        return bool(load(path))
    except (OSError, ValueError):
        return False


def write(wanted: Iterable[tuple[Destination, Sequence[Result]]]) -> None:
    """One that fails does not keep the rest from being written."""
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
