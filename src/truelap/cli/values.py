"""Parsers of the values of options, as people type them: `200ms`, `5%`, `64MiB`, `n=1,2,4`."""

import ast
import keyword
import re
from argparse import ArgumentTypeError
from typing import Any

_QUANTITY = re.compile(r"\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(\w*|%)\s*", re.IGNORECASE)
_SECONDS_IN = {
    **dict.fromkeys(("us", "µs", "μs"), 1e-6),
    **dict.fromkeys(("ms", "msec"), 1e-3),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
}
_SUFFIX = re.compile(r"(?:([kmgtp])(i)?)?(?:b|flops?)?", re.IGNORECASE | re.ASCII)
_NOT_PYTHON = (SyntaxError, ValueError, TypeError, MemoryError, RecursionError)


def seconds(text: str) -> float:
    found = _QUANTITY.fullmatch(text)
    if not found or found[2].lower() not in _SECONDS_IN:
        raise ArgumentTypeError(f"{text!r} is not a duration such as 0.5, 2s or 200ms")
    return float(found[1]) * _SECONDS_IN[found[2].lower()]


def quantity(text: str) -> float:
    found = _QUANTITY.fullmatch(text)
    suffix = _SUFFIX.fullmatch(found[2]) if found else None
    if not found or not suffix:
        raise ArgumentTypeError(f"{text!r} is not an amount such as 2e9, 2G or 64MiB")
    power = " kmgtp".index((suffix[1] or " ").lower())
    return float(found[1]) * float(1024 if suffix[2] else 1000) ** power


def amount_at(text: str, point: dict[str, Any]) -> Any:
    """Parse an amount such as `2G`, or evaluate an expression of a sweep's variables at `point`."""
    try:
        return quantity(text)
    except ArgumentTypeError as error:
        if not point:
            raise ValueError(str(error)) from None
    try:
        return eval(text, dict(point))
    except Exception as error:
        problem = f"{text!r} is neither an amount nor an expression of the -P variables"
        raise ValueError(f"{problem} ({error})") from None


def share(text: str) -> float:
    found = _QUANTITY.fullmatch(text)
    if found and found[2] == "%" and 0 <= float(found[1]) < 1e6:
        return float(found[1]) / 100
    # Without a percent sign only values below 1 pass, since 5 could mean 5% or 500%.
    if found and not found[2] and 0 <= float(found[1]) < 1:
        return float(found[1])
    raise ArgumentTypeError(f"{text!r} is not a share such as 5% or 0.05")


def tolerance(text: str) -> float:
    try:
        return share(text) if "%" in text else float(text)
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a relative error such as 1e-3 or 0.1%") from None


def count(text: str) -> int:
    try:
        return int(re.sub(r"(?<=\d),(?=\d{3}\b)", "", text))
    except ValueError:
        raise ArgumentTypeError(f"{text!r} is not a whole number") from None


def counts(text: str) -> list[int]:
    words = re.split(r"[\s,]+", text.strip(" ,[]()"))
    if not all(re.fullmatch(r"[0-9]{1,6}", word) for word in words):
        raise ArgumentTypeError(f"{text!r} is not a list of counts such as 1,2,4")
    return [int(word) for word in words]


def axis(text: str) -> tuple[str, list[Any]]:
    """Parse `n=1,2,4` into a name and its values. A value that is no Python literal stays text."""
    name, equals, listed = (part.strip() for part in text.partition("="))
    if not equals or not name.isidentifier() or keyword.iskeyword(name):
        raise ArgumentTypeError(f"{text!r} is not an axis such as n=1,2,4")
    values, pending = [], ""
    for piece in listed.split(","):
        pending += piece
        if _has_unclosed_bracket_or_quote(pending):
            pending += ","
        elif pending.strip():
            values.append(_literal(pending.strip()))
            pending = ""
    if pending.strip():
        raise ArgumentTypeError(f"{text!r} has a bracket or a quote that is not closed")
    return name, values


def _has_unclosed_bracket_or_quote(text: str) -> bool:
    outside = re.sub(r"""("[^"]*"|'[^']*')""", "", text)
    depth = sum(map(outside.count, "([{")) - sum(map(outside.count, ")]}"))
    return depth > 0 or outside.lstrip().startswith(("'", '"'))


def _literal(text: str) -> Any:
    try:
        return ast.literal_eval(text)
    except _NOT_PYTHON:
        return text
