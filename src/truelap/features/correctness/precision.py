"""Evidence of the precision that a version computes in, whatever the type of its result."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from truelap.backends import array_values, arrays, pytorch
from truelap.backends.pytorch import dispatch, modes
from truelap.backends.triton_code import compiled_ptx
from truelap.features.correctness.analysis import precision_of
from truelap.introspect.objects import arrays_in, named_parts
from truelap.introspect.outputs import Output, Outputs

_IN_KERNEL_NAMES = {"tf32": "TF32", "bf16": "bfloat16", "bfloat16": "bfloat16", "e4m3": "float8"}
_MANTISSA_BITS = {"bfloat16": 8, "float16": 11, "float32": 24}  # the coarsest first
_SAMPLED = 4096  # values of an output that are looked at
_FEWEST_DISTINCT = 8  # so few fractions could fit a narrower type by chance


def named_by_kernels(kernel_names: Iterable[str]) -> set[str]:
    names = " ".join(kernel_names).lower()
    return {precision for word, precision in _IN_KERNEL_NAMES.items() if word in names}


def in_triton_kernels(fn: object) -> set[str]:
    """The precisions of the matrix instructions in the Triton kernels that a function refers to."""
    ptx = "\n".join(compiled_ptx(part) for _, part in named_parts("", fn))
    types = " ".join(re.findall(r"mma\S*", ptx))
    return named_by_kernels([types]) | ({"float16"} if ".f16" in types else set())


@contextmanager
def noting_operators(found: set[str]) -> Iterator[None]:
    """Add to `found` the precisions of what PyTorch's operators return within the block."""

    def note(operation: dispatch.Operation) -> None:
        dtypes = map(arrays.dtype_of, arrays_in(operation.result))
        found.update(filter(None, map(precision_of, dtypes)))
        found.update(["quantized int8"] if operation.namespace == "quantized" else [])
        # Convolutions may use TF32 by default, but many do not, so their kernels' names decide.
        if operation.name.endswith("mm") and operation.result.is_cuda:
            is_float32 = arrays.dtype_of(operation.result) == "float32"
            found.update(["TF32"] if is_float32 and modes.allows_tf32(False) else [])

    if not pytorch.loaded():
        yield
        return
    with dispatch.uncompiled(), dispatch.watching_operators(note):
        yield


def shown_by(outputs: Outputs) -> set[str]:
    """The precisions of outputs, and any narrower one that holds all of an output's values."""
    floats = [output for output in outputs.values() if precision_of(output.dtype)]
    found = (p for output in floats for p in (precision_of(output.dtype), _fitting(output)))
    return set(filter(None, found))


def _fitting(output: Output) -> str | None:
    import numpy as np

    flat = output.values.reshape(-1)
    sample = array_values.in_float64(arrays.to_numpy(flat[:: len(flat) // _SAMPLED + 1])).real
    sample = np.unique(sample[np.isfinite(sample) & (sample != sample.round())])
    if len(sample) < _FEWEST_DISTINCT:
        return None
    mantissas, _ = np.frexp(sample)
    fits = (name for name, bits in _MANTISSA_BITS.items() if not (mantissas * 2**bits % 1).any())
    return next(fits, None)
