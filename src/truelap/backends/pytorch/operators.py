"""Counting the FLOPs and bytes of the PyTorch operators that a call runs."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import prod
from typing import Any

from truelap.backends import pytorch
from truelap.backends.arrays import dtype_of
from truelap.backends.pytorch import dispatch, modes
from truelap.backends.pytorch.flops import flops_of
from truelap.trace.model import OperatorWork

_NO_TRAFFIC = ("empty", "new_empty", "resize", "set_", "record_stream", "is_", "sym_")
_WRITES_ONLY = ("copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_", "random_")
_GATHERS = ("embedding", "index", "index_select", "gather", "take", "_embedding_bag")
_SCATTERS = ("index_", "_index_put", "scatter", "put_", "masked_")


@dataclass
class Counts:
    # By dtype. Only matmuls, convolutions and attention have a formula.
    flops: Counter[str] = field(default_factory=Counter)
    uncounted: set[str] = field(default_factory=set)  # heavy operators that have no formula
    traffic: list[int] = field(default_factory=list)  # bytes each operator moves, each byte once
    unavoidable: int = 0  # bytes of the call's inputs and results, which even fused kernels move
    # Whether an operator may launch kernels of any name, as custom ones and solvers do.
    launches_anything: bool = False
    footprint: int = 0  # bytes of all the memory that the operators touch
    operators: list[OperatorWork] = field(default_factory=list)  # PyTorch's own that move bytes


def count(call: Callable[[], object], on_gpu: bool) -> tuple[Counts, object]:
    """Run `call` once, uncompiled, and count what it does on the GPU or else on the CPU."""
    tally = WorkTally(on_gpu)
    with dispatch.uncompiled(), dispatch.watching_operators(tally.add):
        result = call()
    return tally.finish(result), result


class WorkTally:
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu
        self._counts = Counts()
        self._touched: dict[int, int] = {}  # bytes by address, of all that was read or written
        self._inputs: dict[int, int] = {}  # the same, for reads of tensors older than the call
        self._updated: dict[int, int] = {}  # the same, for writes to those tensors
        self._made: set[int] = set()  # addresses of the storages that the call allocated

    def add(self, operation: dispatch.Operation) -> None:
        ended, dtype = time.perf_counter(), ""
        self._counts.launches_anything |= not operation.built_in or "linalg" in operation.name
        inputs = list(self._tensors(operation.arguments))
        outputs = list(self._tensors(operation.result))
        if (flops := flops_of(operation) if outputs else 0) is None:
            self._counts.uncounted.add(operation.name)
        elif inputs and flops:
            dtype = arithmetic_dtype(operation.name, inputs[0])
            self._counts.flops[dtype] += flops

        written = list(self._tensors([operation.arguments[name] for name in operation.written]))
        known = set(map(_storage, inputs))
        fresh = [tensor for tensor in outputs if _storage(tensor) not in known]
        self._made.update(map(_storage, fresh))
        if operation.name.startswith(_NO_TRAFFIC) or not (written or fresh):
            return
        reads, writes = self._reads(operation, fresh), _spans([*written, *fresh])
        if written and operation.name.startswith(_SCATTERS):
            # A scatter writes only the indexed elements, which are no more than the values given.
            reads = {at: size for at, size in reads.items() if at not in writes}
            writes = {at: min(size, max(reads.values(), default=0)) for at, size in writes.items()}
        self._counts.traffic.append(nbytes := sum(reads.values()) + sum(writes.values()))
        if operation.built_in:  # a custom operator may touch only a part of its arguments
            has_bias = "conv" in operation.name and operation.arguments.get("bias") is not None
            work = OperatorWork(
                name=f"{operation.namespace}::{operation.name}",
                start=operation.began,
                end=ended,
                dtype=dtype,
                flops=flops if flops and dtype else 0,
                nbytes=nbytes,
                bias_bytes=2 * sum(writes.values()) if has_bias else 0,
            )
            self._counts.operators.append(work)
        self._touched |= reads | writes
        for tensor in (t for t in inputs if _storage(t) not in self._made):
            for moved, spans in ((self._inputs, reads), (self._updated, writes)):
                if (at := tensor.data_ptr()) in spans:
                    moved[at] = spans[at]

    def _reads(self, operation: dispatch.Operation, fresh: list[Any]) -> dict[int, int]:
        name, arguments = operation.name, dict(operation.arguments)
        for output in operation.written:
            if output != "self" or name in _WRITES_ONLY:
                del arguments[output]
        if name.endswith("_like") or name.startswith("new_"):
            return {}
        reads = _spans(list(self._tensors(arguments)))
        if name.removesuffix("_forward_only") in _GATHERS and fresh:
            return {at: min(size, _size(fresh[0])) for at, size in reads.items()}
        return reads

    def finish(self, result: object) -> Counts:
        results = _spans([t for t in self._tensors(result) if _storage(t) in self._made])
        moved = self._inputs, self._updated, results
        self._counts.unavoidable = sum(sum(spans.values()) for spans in moved)
        self._counts.footprint = sum(self._touched.values())
        return self._counts

    def _tensors(self, value: object) -> Iterator[Any]:
        if isinstance(value, (list, tuple, dict)):
            for item in value.values() if isinstance(value, dict) else value:
                yield from self._tensors(item)
        elif pytorch.is_tensor(value) and (memory := pytorch.memory(value)):
            yield from [value] if (memory[0] != "cpu") == self._on_gpu else []


def _spans(tensors: list[Any]) -> dict[int, int]:
    """Bytes by address, so that a tensor given twice counts once."""
    return {tensor.data_ptr(): _size(tensor) for tensor in tensors}


def _size(tensor: Any) -> int:
    """The bytes that reading a tensor touches. A broadcast dimension (stride 0) is read once."""
    lengths = (size for size, step in zip(tensor.shape, tensor.stride(), strict=True) if step)
    return int(prod(lengths) * tensor.element_size())


def _storage(tensor: Any) -> int:
    return int(tensor.untyped_storage().data_ptr())


def arithmetic_dtype(operator: str, tensor: Any) -> str:
    name = dtype_of(tensor)
    in_cudnn = "conv" in operator or "rnn" in operator
    tf32 = name == "float32" and tensor.is_cuda and modes.allows_tf32(in_cudnn)
    return "tf32" if tf32 else name
