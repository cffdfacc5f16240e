"""`%truelap` and `%%truelap`, which take the options of `truelap time`."""

import argparse
import re
import shlex
from typing import Any, NoReturn

from IPython.core.error import UsageError
from IPython.core.magic import needs_local_scope, no_var_expand

from truelap.cli.statements import add_timing_options, prepare
from truelap.results.base import Result

_WORD = re.compile(r"""\s*((?:[^\s'"]|'[^']*'|"[^"]*")+)""")
_BETWEEN_CANDIDATES = re.compile(r"^[ \t]*#[ \t]*vs\b.*$", re.MULTILINE | re.IGNORECASE)


class _MagicParser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def register(shell: Any) -> None:
    def truelap(line: str, cell: str | None = None, local_ns: Any = None) -> Result | None:
        """Time Python code: `%truelap [options] STMT`, or `%%truelap [options] [SETUP]` and a cell.

        The options are those of `truelap time`. In a cell, a line `# vs` separates candidates.
        """
        parser = _MagicParser(prog="%truelap", add_help=False, allow_abbrev=False)
        actions = add_timing_options(parser)
        if line.strip() in ("-h", "--help"):
            parser.print_help()
            return None
        options, code = split_options(line, actions)
        arguments = parser.parse_args(options)
        arguments.statements = [code] if cell is None else _BETWEEN_CANDIDATES.split(cell)
        arguments.setup += [] if cell is None else [code]
        try:
            run = prepare(arguments, {**shell.user_ns, **(local_ns or {})})
        except (ValueError, TypeError) as error:
            raise UsageError(str(error)) from None
        return run()

    shell.register_magic_function(no_var_expand(needs_local_scope(truelap)), "line_cell")


def split_options(line: str, actions: list[argparse.Action]) -> tuple[list[str], str]:
    """The leading options as words, and the code after them exactly as it was typed."""
    takes_value = {flag: a.nargs != 0 for a in actions for flag in a.option_strings}
    words: list[str] = []
    at, expects_value = 0, False
    while found := _WORD.match(line, at):
        word = found[1]
        if word == "--":
            return words, line[found.end() :].strip()
        # A word such as `-x` starts the code, unless it is a known option.
        if not (expects_value or word in takes_value or re.match("--[a-z]", word)):
            break
        try:
            words += shlex.split(word) or [""]
        except ValueError as error:
            raise UsageError(f"cannot read {word} ({error})") from None
        at, expects_value = found.end(), not expects_value and takes_value.get(word, False)
    return words, line[at:].strip()
