"""`truelap time --processes N`: the same command in new processes, one after another."""

import signal
import sys
import tempfile
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path

from truelap.catalog import load
from truelap.cli import terminal
from truelap.cli.failures import FAILED, WRONG_USAGE, Failure, blaming_code
from truelap.cli.outcome import Outcome, judged
from truelap.cli.parser import build_parser
from truelap.cli.timing import prepare
from truelap.core.units import duration
from truelap.measure.passes import Progress, silent
from truelap.render import text
from truelap.results import summary
from truelap.results.base import Result
from truelap.results.export import save
from truelap.system.process_tree import run_main


def in_processes(arguments: Namespace, screen: terminal.Screen) -> Outcome:
    results: list[Result] = []
    for result in _one_by_one(arguments, screen.progress):
        if not results or not result.ok:
            screen.show(result)
        results.append(result)
    if across := summary.across_processes(results, "the first is shown above"):
        screen.show("\n".join(text.table(across)))
    return judged(results)


def _one_by_one(arguments: Namespace, progress: Progress) -> Iterator[Result]:
    for number in range(1, arguments.processes + 1):
        which = f"process {number} of {arguments.processes}"
        progress(which)
        with tempfile.TemporaryDirectory(prefix="truelap-") as folder:
            file = Path(folder, "result.json")
            status = run_main(__name__, [str(file), *arguments.words], arguments.timeout)
            if status is None:
                raise Failure(
                    f"{which} had not finished after {duration(arguments.timeout)}", FAILED
                )
            if status < 0:
                raise Failure(f"{which} crashed ({signal.strsignal(-status)})", FAILED)
            if status or not file.exists():
                raise Failure(f"{which} failed", WRONG_USAGE if status == WRONG_USAGE else FAILED)
            yield from load(file)


def main(started: float, file: str, *words: str) -> None:
    """The child's side."""
    try:
        with blaming_code():
            save(prepare(build_parser().parse_args(words))(silent), file)
    except Failure as failure:
        terminal.complain(str(failure), failure.traceback)
        sys.exit(failure.exit_code)
