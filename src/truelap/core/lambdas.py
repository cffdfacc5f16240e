"""A title for a lambda, whose own name says nothing: its source, or else its place."""

import ast
import inspect
import linecache
import os
import re
import warnings
from types import CodeType
from typing import Any

UNTITLED = "<lambda>"  # Python's name for every lambda


def title_of(fn: Any) -> str:
    """Such as `<lambda: x @ x>`, or `<lambda at model.py:12>` if the source cannot be found."""
    fn = inspect.unwrap(fn)
    if not isinstance(code := getattr(fn, "__code__", None), CodeType):
        return UNTITLED
    if node := _source_of(code, getattr(fn, "__globals__", None)):
        return f"<{ast.unparse(node)}>".replace("<lambda :", "<lambda:", 1)  # as 3.10 spells it
    return f"<lambda at {os.path.basename(code.co_filename)}:{code.co_firstlineno}>"


def untitled(name: str) -> str:
    """A benchmark's name without the titles of its lambdas, which change when they are edited."""
    return re.sub(r"<lambda\b.*>", UNTITLED, name)


def _source_of(code: CodeType, namespace: dict[str, Any] | None) -> ast.Lambda | None:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Python gave them when it compiled the file
            tree = ast.parse("".join(linecache.getlines(code.co_filename, namespace)))
    except (SyntaxError, ValueError):  # the file has changed since
        return None
    lambdas = (node for node in ast.walk(tree) if isinstance(node, ast.Lambda))
    on_line = [node for node in lambdas if node.lineno == code.co_firstlineno]
    if len(on_line) == 1:
        return on_line[0]
    # Only columns tell the lambdas of one line apart, and Python 3.10 records none.
    positions: Any = getattr(code, "co_positions", tuple)()
    starts = [(line, column) for line, _, column, end_column in positions if end_column]
    around = [node for node in on_line if starts and all(_holds(node.body, at) for at in starts)]
    return around[-1] if around else None  # the innermost


def _holds(node: ast.expr, place: tuple[int, int]) -> bool:
    return (node.lineno, node.col_offset) <= place < (node.end_lineno, node.end_col_offset)
