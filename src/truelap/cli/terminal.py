"""Reports on standard output; progress and errors on standard error."""

import os
import sys
from typing import TextIO

from truelap.report.layout import WIDTH, printable

_ASCII = str.maketrans({"µ": "u", "█": "#"})
_STYLES = {
    r"\A.*": "bold",
    r"█+": "cyan",
    r"(?m)^! [\w-]+:|(WRONG|FAILED|regressed|outputs differ)$": "bold yellow",
}


class Screen:
    """Draws only when told to, between passes: a spinner's thread would disturb the clocks."""

    def __init__(self, on_error: bool = False) -> None:
        """`on_error` leaves standard output to the user's program."""
        self._stream = sys.stderr if on_error else sys.stdout
        self._status = ""
        self._shown = 0
        self.error: OSError | None = None

    def __enter__(self) -> "Screen":
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")

    def progress(self, stage: str) -> None:
        self._draw(f"{printable(stage)[: WIDTH - 5]}... ")

    def show(self, report: str) -> None:
        self._draw("")
        if (stream := self._stream) is None:  # closed
            return
        try:
            if self._shown:
                print(file=stream)
            _print(encodable(report, stream), stream)
        except OSError as error:  # files still have to be saved
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            # A reader that stops early, such as `head`, is no error.
            self.error = None if isinstance(error, BrokenPipeError) else error
        self._shown += 1

    def _draw(self, status: str) -> None:
        if sys.stderr and sys.stderr.isatty() and (status or self._status):
            sys.stderr.write(f"\r{' ' * len(self._status)}\r{encodable(status, sys.stderr)}")
            sys.stderr.flush()
        self._status = status


def complain(message: str, traceback: str = "") -> None:
    lines = [*traceback.splitlines(), f"truelap: {message}"]
    print(encodable("\n".join(map(printable, lines)), sys.stderr), file=sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    if not stream.isatty():
        print(text, file=stream, flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    styled = Text(text)
    for pattern, style in _STYLES.items():
        styled.highlight_regex(pattern, style)
    Console(file=stream).print(styled, soft_wrap=True)


def encodable(text: str, stream: TextIO) -> str:
    encoding = stream.encoding or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text
