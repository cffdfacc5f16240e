"""Parsers of the values of options, as people type them: `200ms`, `5%`, `64MiB`, `1,2,4`."""

import re
from argparse import ArgumentTypeError
from typing import Any

_QUANTITY = re.compile(r"\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)\s*(\w*|%)\s*", re.IGNORECASE)
_SECONDS_IN = {
    **dict.fromkeys(("us", "µs", "μs"), 1e-6),
    **dict.fromkeys(("ms", "msec"), 1e-3),
    **dict.fromkeys(("", "s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hour", "hours"), 3600),
}
_SUFFIX = re.compile(r"(?:([kmgtp])(i)?)?(?:b|flops?)?", re.IGNORECASE | re.ASCII)
# Only a leading zero gives a thousands separator away: 1,024 is one number, but 64,128 is two.
_THOUSANDS = re.compile(r"(?<![\w.])[1-9]\d{0,2}(?:,\d{3})*[\s,]+0\d\d(?:,\d{3})*(?![\w.])")


def unicode_text(typed: str) -> str:
    """Read as UTF-8 the bytes that an ASCII locale could not. Not for paths, which need them."""
    return typed.encode(errors="surrogateescape").decode(errors="surrogateescape")


def seconds(typed: str) -> float:
    found = _QUANTITY.fullmatch(unicode_text(typed))
    if not found or found[2].lower() not in _SECONDS_IN:
        raise ArgumentTypeError(f"{typed!r} is not a duration such as 0.5, 2s or 200ms")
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


def refuse_thousands(listed: str) -> None:
    if found := _THOUSANDS.search(listed):
        whole = re.sub(r"\D", "", found[0])
        problem = "commas and spaces separate values"
        raise ArgumentTypeError(f"is {found[0]} one number? Write {whole}, since {problem}")


def counts(text: str) -> list[int]:
    refuse_thousands(text)
    words = re.split(r"[\s,]+", text.strip(" ,[]()"))
    if not all(re.fullmatch(r"[0-9]{1,6}", word) for word in words):
        raise ArgumentTypeError(f"{text!r} is not a list of counts such as 1,2,4")
    return [int(word) for word in words]
