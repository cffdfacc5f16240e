"""Code given as text, as functions that `bench` can call."""

import ast
import builtins
import inspect
import linecache
import os
import sys
import textwrap
from collections.abc import Callable
from types import CodeType, FunctionType, ModuleType
from typing import Any


class Program:
    """Setup code, the statements to time, and code to run before each call, in one namespace."""

    def __init__(
        self, setup: str, before_each: str | None, namespace: dict[str, Any] | None = None
    ) -> None:
        """Without a `namespace`, the code gets a `__main__` module of its own, as a script does."""
        self._module = ModuleType("__main__") if namespace is None else None
        self._namespace = vars(self._module) if namespace is None else namespace
        self._setup = compile(_parse(setup, "<setup>"), "<setup>", "exec")
        self._read: set[str] = set()
        self._statements = 0
        self._lone_expressions: list[ast.expr] = []
        self.before_each: Callable[[], Any] | None = None
        if before_each is not None:
            tree = _parse(before_each, "<before-each>")
            self.before_each = self._function(tree, "<before-each>", returns=False)

    def add(self, statement: str) -> Callable[[], Any]:
        self._statements += 1
        filename = f"<statement {self._statements}>" if self._statements > 1 else "<statement>"
        tree = _parse(statement, filename)
        if not tree.body:
            raise ValueError(f"the {filename.strip('<>')} is empty")
        self._read |= _inputs(tree)
        return self._function(tree, filename, returns=True)

    def run_setup(self, /, **variables: object) -> None:
        if self._module:
            if os.getcwd() not in sys.path:
                sys.path.insert(0, os.getcwd())  # as `python -c` would
            sys.modules["__main__"] = self._module  # where pickle finds what the setup defines
        self._namespace.update(variables)
        exec(self._setup, self._namespace)
        self._read &= self._namespace.keys()
        for node in self._lone_expressions:
            if isinstance(node, ast.Lambda):
                raise ValueError("nothing calls this lambda; give its body alone, without `lambda`")
            if callable(self._look_up(node)):
                name = ast.unparse(node)
                remedy = f"write `{name}()` to call it, or `_ = {name}` to time the look-up"
                raise ValueError(f"`{name}` is named but not called; {remedy}")

    def _look_up(self, node: ast.expr) -> object:
        """What a name such as `f` or `model.forward` stands for, found without running any code."""
        if isinstance(node, ast.Name):
            return self._namespace.get(node.id, getattr(builtins, node.id, None))
        if isinstance(node, ast.Attribute) and (owner := self._look_up(node.value)) is not None:
            found = inspect.getattr_static(owner, node.attr, None)
            if isinstance(found, classmethod):
                return found.__func__
            # What a property holds is not known without running it.
            return None if hasattr(type(found), "__get__") and not callable(found) else found
        return None

    def inputs(self) -> dict[str, object]:
        """The setup's variables that the statements read."""
        return {name: self._namespace.get(name) for name in sorted(self._read)}

    def _function(self, tree: ast.Module, filename: str, returns: bool) -> Callable[[], Any]:
        """Compile code into a function, which unlike `exec` adds almost nothing to the time."""
        body = list(tree.body)
        if len(body) == 1 and isinstance(body[0], ast.Expr):
            self._lone_expressions.append(body[0].value)
        local = _compile_function(body, filename)
        assigned = [*dict.fromkeys(local.co_varnames + local.co_cellvars)]
        # Returning what the statement made lets truelap wait for lazy results.
        last = body[-1] if body else None
        if returns and isinstance(last, ast.Expr):
            body[-1] = ast.copy_location(ast.Return(last.value), last)
        elif returns and isinstance(last, ast.Assign) and isinstance(last.targets[0], ast.Name):
            body.append(ast.Return(ast.Name(last.targets[0].id, ast.Load())))
        elif returns and isinstance(last, ast.AugAssign) and isinstance(last.target, ast.Name):
            body.append(ast.Return(ast.Name(last.target.id, ast.Load())))
        if assigned:
            body.insert(0, ast.Global(assigned))
        return FunctionType(_compile_function(body, filename), self._namespace)


def modules_named(code: str) -> set[str]:
    """The modules that the import statements in `code` name."""
    nodes = list(ast.walk(_parse(code, "<imports>")))
    plain = {alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names}
    return plain | {node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)}


def one_line(code: str) -> str:
    return " ".join(code.split())


def _inputs(tree: ast.Module) -> set[str]:
    """The names that a statement reads, except those that it only passes as `out=`."""
    nodes = list(ast.walk(tree))
    outputs = {node.value for node in nodes if isinstance(node, ast.keyword) and node.arg == "out"}
    updated = {node.target for node in nodes if isinstance(node, ast.AugAssign)}
    names = (node for node in nodes if isinstance(node, ast.Name) and node not in outputs)
    return {name.id for name in names if isinstance(name.ctx, ast.Load) or name in updated}


def _parse(source: str, filename: str) -> ast.Module:
    source = textwrap.dedent(source.removeprefix("\ufeff").replace("\r\n", "\n")) + "\n"
    # Tracebacks show these lines, and Triton reads its kernels from them.
    linecache.cache[filename] = (len(source), None, source.splitlines(keepends=True), filename)
    _compile(source, filename)
    return ast.parse(source, filename)


class _DropAnnotations(ast.NodeTransformer):
    """Removes variable annotations, because a function cannot annotate a global name."""

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        plain = ast.Assign([node.target], node.value) if node.value else ast.Pass()
        return ast.copy_location(plain, node)

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        return node


def _compile_function(body: list[ast.stmt], filename: str) -> CodeType:
    module = ast.parse("def statement(): pass")
    function = module.body[0]
    assert isinstance(function, ast.FunctionDef)
    function.body = body or function.body
    code = _compile(ast.fix_missing_locations(_DropAnnotations().visit(module)), filename)
    return next(constant for constant in code.co_consts if isinstance(constant, CodeType))


def _compile(source: str | ast.Module, filename: str) -> CodeType:
    try:
        return compile(source, filename, "exec")
    except UnicodeEncodeError:
        raise ValueError(f"the {filename.strip('<>')} has bytes that are not UTF-8") from None
    except SyntaxError as error:
        line = linecache.getline(filename, error.lineno or 1).strip()
        what = filename.strip("<>")
        if "import *" in error.msg:
            raise ValueError(f"the {what} cannot use `import *`; put that in -s") from None
        raise ValueError(f"the {what} is not valid Python ({error.msg}): {line}") from None
