"""Seeing each operator that PyTorch runs, through its private dispatch mode."""

import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

from truelap.backends.pytorch import compiled_graphs
from truelap.core.errors import Unavailable


def uncompiled() -> AbstractContextManager[object]:
    """A context in which compiled functions run eagerly, so that watching them compiles nothing."""
    if "torch._dynamo" not in sys.modules:
        return nullcontext()
    compiler = sys.modules["torch"].compiler
    if not hasattr(compiler, "set_stance"):
        if compiled_graphs():
            raise Unavailable("once code has been compiled, that needs PyTorch 2.6 or later")
        return nullcontext()  # Dynamo is loaded, as by any optimizer, but has nothing to run
    eager: AbstractContextManager[object] = compiler.set_stance("force_eager")
    return eager


class Operation(NamedTuple):
    name: str
    arguments: dict[str, Any]
    written: tuple[str, ...]  # the names of the arguments that the operator writes to
    result: Any
    built_in: bool  # False for a custom operator
    pytorchs_flops: Callable[[], int] | None  # PyTorch's FLOP formula, bound to the arguments
    namespace: str = "aten"
    began: float = 0.0  # by `time.perf_counter`


class _Schema(NamedTuple):
    """What is the same in every call of an operator. Asking PyTorch for it is slow."""

    name: str
    namespace: str
    declared: tuple[str, ...]
    written: tuple[str, ...]
    formula: Any
    may_split: bool


def _has_parts(op: Any) -> bool:
    internals = sys.modules["torch"]._C
    key = internals.DispatchKey.CompositeImplicitAutograd
    return key in op.py_kernels or internals._dispatch_has_kernel_for_dispatch_key(op.name(), key)


def watching_operators(watch: Callable[[Operation], None]) -> AbstractContextManager[object]:
    """A context that calls `watch` for each operator that this thread and its backward passes run.

    FlopCounterMode hooks every module and mixes all dtypes, so only its formulas are used.
    """
    formulas = import_module("torch.utils.flop_counter").flop_registry

    @cache
    def facts_of(op: Any) -> _Schema:
        declared, formula = op._schema.arguments, formulas.get(op.overloadpacket)
        written = tuple(a.name for a in declared if a.alias_info and a.alias_info.is_write)
        may_split = formula is None and op.namespace == "aten" and _has_parts(op)
        names = tuple(argument.name for argument in declared)
        return _Schema(op.overloadpacket.__name__, op.namespace, names, written, formula, may_split)

    def dispatch(mode: Any, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name, namespace, declared, written, formula, may_split = facts_of(op)
        if may_split:
            with mode:  # under inference_mode, composite operators arrive whole
                if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        began = time.perf_counter()
        result = op(*args, **kwargs)
        given = dict(zip(declared, args, strict=False)) | kwargs
        operation = Operation(
            name=name,
            arguments=given,
            written=tuple(name for name in written if name in given),
            result=result,
            built_in=namespace in ("aten", "prim", "profiler"),
            pytorchs_flops=formula and partial(formula, *args, **kwargs, out_val=result),
            namespace=namespace,
            began=began,
        )
        watch(operation)
        return result

    base = import_module("torch.utils._python_dispatch").TorchDispatchMode
    # Without `_should_skip_dynamo`, the first operator would import all of Dynamo.
    members = {"__torch_dispatch__": dispatch, "_should_skip_dynamo": classmethod(lambda _: False)}
    mode: AbstractContextManager[object] = type("Watch", (base,), members)()
    return mode


def watching_saved_tensors(pack: Callable[[Any], Any]) -> AbstractContextManager[object]:
    """A context in which autograd keeps `pack(tensor)` for each tensor that it saves."""
    graph = sys.modules["torch"].autograd.graph
    hooks: AbstractContextManager[object] = graph.saved_tensors_hooks(pack, lambda tensor: tensor)
    return hooks
