"""Reports on standard output; progress and errors on standard error."""

import os
import sys
import textwrap
from typing import TextIO

from truelap.core.log import is_logging, log
from truelap.render.text import WIDTH, folded, printable

_ASCII = str.maketrans({"µ": "u", "█": "#"})
_STYLES = {
    r"\A.*": "bold",
    r"█+": "cyan",
    r"(?m)^! [\w-]+:|(WRONG|FAILED|regressed|outputs differ|cached result)$": "bold yellow",
}


class Screen:
    """Shows reports and a progress line. It has no spinner, whose thread would disturb timing."""

    def __init__(self, stream: TextIO | None) -> None:
        self._stream = stream
        self._status = ""
        self._shown = 0
        self._error: OSError | None = None

    def close(self) -> None:
        self._draw("")

    def progress(self, stage: str) -> None:
        log(stage)
        if sys.stderr and not is_logging():
            status = folded(encodable(printable(stage), sys.stderr)).partition("\n")[0]
            self._draw(f"{status[: WIDTH - 5]}... ")

    def show(self, report: object) -> None:
        self._draw("")
        if (stream := self._stream) is None:  # closed
            return
        try:
            if self._shown:
                print(file=stream)
            _print(folded(encodable(str(report), stream)), stream)
        except OSError as error:  # raised later, by require_shown, once the files are saved
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
            # A reader that stops early, such as `head`, is no error.
            self._error = None if isinstance(error, BrokenPipeError) else error
        self._shown += 1

    def require_shown(self) -> None:
        if self._error:
            raise OSError(f"cannot show the report: {self._error.strerror}")

    def _draw(self, status: str) -> None:
        if sys.stderr and sys.stderr.isatty() and (status or self._status):
            sys.stderr.write(f"\r{' ' * len(self._status)}\r{status}")
            sys.stderr.flush()
        self._status = status


def complain(message: str, traceback: str = "") -> None:
    if sys.stderr is None:  # closed
        return
    text = encodable(printable(f"truelap: {message}"), sys.stderr)
    # Long words stay whole, so that a path can be copied.
    wrapped = textwrap.wrap(
        text, WIDTH, subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
    lines = [*map(printable, traceback.splitlines()), *wrapped]
    print(encodable("\n".join(lines), sys.stderr), file=sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    if not stream.isatty() or os.environ.get("NO_COLOR"):
        print(text, file=stream, flush=True)
        return
    from rich.console import Console
    from rich.text import Text

    styled = Text(text)
    for pattern, style in _STYLES.items():
        styled.highlight_regex(pattern, style)
    Console(file=stream).print(styled, soft_wrap=True)


def encodable(text: str, stream: TextIO) -> str:
    """`text` with ASCII in place of what the stream's encoding lacks."""
    encoding = stream.encoding or "utf-8"
    try:
        text.encode(encoding)
    except UnicodeEncodeError:
        return text.translate(_ASCII).encode(encoding, "backslashreplace").decode(encoding)
    return text
