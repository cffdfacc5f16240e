"""The parser of a sweep's axis, as people type it: `n=1,2,4`, `n=1k 2k`, `dtype=half,float`."""

import ast
import keyword
import re
from argparse import ArgumentTypeError
from typing import Any

from truelap.cli import values

_QUOTED = r"""("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')"""
_DIGITS = r"(?:\d[\d_]*\.?\d*|\.\d+)"
# Stricter than an amount of --flops, so that `720p` and `7b` stay text.
_SHORTHAND = rf"{_DIGITS}(?:e[+-]?\d+|[kmgt]i?b?)"
_QUOTED_OR_SHORTHAND = re.compile(rf"{_QUOTED}|(?<![\w.]){_SHORTHAND}(?![\w.])", re.I | re.ASCII)
_NUMBER = rf"[+-]?(?:{_SHORTHAND}|{_DIGITS})"
_NUMBERS = re.compile(rf"{_NUMBER}(?:[\s,]+{_NUMBER})*,?", re.I | re.ASCII)
_LARGEST_WHOLE = 1e15  # beyond this a number is a limit, such as 1e30, rather than a size
_NOT_PYTHON = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError)


def axis(text: str) -> tuple[str, list[Any]]:
    """Parse `n=1,2,4` into a name and its values. A value that is no Python literal stays text."""
    name, equals, listed = (part.strip() for part in values.unicode_text(text).partition("="))
    if not equals or not name.isidentifier() or keyword.iskeyword(name):
        raise ArgumentTypeError(f"{text!r} is not an axis such as n=1,2,4")
    values.refuse_thousands(re.sub(_QUOTED, "''", listed))
    pieces, pending = [], ""
    for piece in listed.split(","):
        pending += piece
        if _has_unclosed_bracket_or_quote(pending):
            pending += ","
        elif pending.strip():
            pieces += pending.split() if is_numbers(pending) else [pending.strip()]
            pending = ""
    if pending.strip():
        raise ArgumentTypeError(f"{text!r} has a bracket or a quote that is not closed")
    try:
        return name, [ast.literal_eval(_QUOTED_OR_SHORTHAND.sub(_in_full, p)) for p in pieces]
    except _NOT_PYTHON:  # among words, as in `720p,4k`, shorthand is a word too
        return name, [*map(_literal, pieces)]


def is_numbers(text: str) -> bool:
    return bool(_NUMBERS.fullmatch(text.strip()))


def _in_full(found: re.Match[str]) -> str:
    """`1k` and `1e3` as `1000`: an int if it is whole, since most axes are sizes."""
    if found[1]:
        return found[0]
    amount = values.quantity(found[0].replace("_", ""))
    rounded = float(f"{amount:.15g}")  # in floating point, 1.001k falls just short of 1001
    return str(int(rounded)) if rounded.is_integer() and rounded <= _LARGEST_WHOLE else repr(amount)


def _has_unclosed_bracket_or_quote(text: str) -> bool:
    outside = re.sub(_QUOTED, "", text)
    depth = sum(map(outside.count, "([{")) - sum(map(outside.count, ")]}"))
    return depth > 0 or outside.lstrip().startswith(("'", '"'))


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except _NOT_PYTHON:
        return text
