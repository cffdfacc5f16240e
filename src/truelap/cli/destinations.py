"""The files that a command writes: checked before anything is measured, and written after."""

import os
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from truelap.catalog import NotResults, load
from truelap.cli import files
from truelap.cli.flags import EXPORTS
from truelap.results.base import Result
from truelap.system.writing import PICTURES, REPORTS, destination
from truelap.trace.exported.stream import looks_like_a_trace

_PLOT = "plot"
_DERIVED = ("diff", "job")  # kinds of result that are worked out from others, and can be again


class Destination(NamedTuple):
    path: Path  # absolute, since the code being timed may change the working directory
    format: str | None = None  # a key of EXPORTS, or _PLOT; None to go by the file's extension

    def of_rank(self, number: int | str) -> "Destination":
        return self._replace(path=self.path.with_suffix(f".rank{number}{self.path.suffix}"))


def asked_for(arguments: Namespace, words: Sequence[str]) -> list[Destination]:
    """The files that the flags name. Raises if one cannot be written, or must not be."""
    named: list[tuple[str, str | None]] = [(path, None) for path in arguments.output]
    named += [(path, key) for key in (*EXPORTS, _PLOT) if (path := getattr(arguments, key, None))]
    for path, key in named:
        destination(path, PICTURES if key == _PLOT else [".json"] if key else REPORTS)
    outputs = [Destination(Path(path).expanduser().absolute(), key) for path, key in named]
    _require_no_overwriting(outputs, arguments)
    _require_no_first_match(arguments, words)
    return outputs


def _given(arguments: Namespace, *options: str) -> list[str]:
    return [word for option in options for word in getattr(arguments, option, None) or ()]


def _resolved(paths: Iterable[str]) -> set[Path]:
    return {Path(os.path.realpath(os.path.expanduser(path))) for path in paths}


def _require_no_overwriting(outputs: Sequence[Destination], arguments: Namespace) -> None:
    """No file may replace an input, but for a merge, which holds all that its inputs do."""
    read = _resolved(files.paths_in(_given(arguments, "sides", "old", "new")))
    # A script's own arguments may name its files, alone or as in --config=a.json.
    read |= _resolved(word.split("=", 1)[-1] for word in _given(arguments, "program", "module"))
    read |= _resolved(filter(None, [getattr(arguments, "apply", None)]))
    merged = _resolved(files.paths_in(_given(arguments, "files")))
    if getattr(arguments, "rank", None) is not None:
        read |= merged
    saved = {output.path.resolve() for output in outputs if not output.format}
    exports = [output.path.resolve() for output in outputs if output.format]
    kept = saved | read | merged
    if lost := saved & read | {path for path in exports if path in kept or exports.count(path) > 1}:
        raise ValueError(f"{min(lost).name} is named twice, so writing it would lose its content")
    if trace := next(filter(looks_like_a_trace, (output.path for output in outputs)), None):
        raise ValueError(f"{trace.name} is a trace of torch.profiler; name another file to write")
    # This happens with `--perfetto *.json`, where the first match becomes the export's name.
    if occupied := next(filter(_holds_results, exports), None):
        problem = f"{occupied.name} holds saved results, which the export would replace"
        raise ValueError(f"{problem}; name another file")


def _holds_results(path: Path) -> bool:
    if path.suffix.lower() != ".json":
        return False
    try:
        return bool(load(path))
    except (OSError, NotResults):
        return False
    except ValueError:  # results that are damaged, too large, or from a newer truelap
        return True


def _require_no_first_match(arguments: Namespace, words: Sequence[str]) -> None:
    """Refuse `-o *.json`, which a shell turns into an output with the inputs right after it."""
    inputs = _given(arguments, "files", "sides")
    for output, following in pairwise(words):
        is_suspect = output in arguments.output and following in inputs
        if is_suspect and _would_lose(Path(output).expanduser(), _given(arguments, "files")):
            raise ValueError(
                f"-o would replace {output}, and its content would be lost; if a pattern matched "
                "it, name an output first, and to replace it, put -o after the inputs"
            )


def _would_lose(path: Path, merging: Sequence[str]) -> bool:
    """Whether a JSON file holds anything that is not in the files being merged."""
    if path.suffix.lower() != ".json" or not path.exists() or not path.stat().st_size:
        return False
    try:
        held = load(path)
    except ValueError:
        return True
    kept = files.merged(merging)
    return any(result.kind not in _DERIVED and result not in kept for result in held)


def write(
    wanted: Iterable[tuple[Destination, Sequence[Result]]],
    has_measured: Callable[[Sequence[Result]], bool],
) -> None:
    """Write every file, even if an earlier one fails; then raise the first error."""
    from truelap.results.export import plot, save

    errors, spared = [], []
    for (path, key), results in wanted:
        try:
            if path.exists() and path.stat().st_size and not has_measured(results):
                spared.append(path.name)
            elif key != _PLOT:
                save(results, path, format=key)
            elif results:
                plot(results[0], path)
        except (OSError, ValueError) as error:
            errors.append(error)
    if spared:  # an error, or a later `diff` would take the earlier results for new ones
        raise FileExistsError(f"nothing was measured, so {', '.join(spared)} stayed as before")
    if errors:
        raise errors[0]
