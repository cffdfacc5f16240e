"""A CUDA graph for the CPU: it replays the captured operators on the very same tensors."""

from types import SimpleNamespace

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from truelap.backends.cuda import graphs


class _Recording(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls, self.before = [], []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.item.default):
            raise RuntimeError("operation not permitted when stream is capturing")
        if "profiler" not in str(operator):
            given = tree_leaves((args, kwargs))
            self.before += [(t, t.detach().clone()) for t in given if torch.is_tensor(t)]
        result = operator(*args, **(kwargs or {}))
        if "profiler" not in str(operator):
            # Aliases, since autograd takes over a gradient only if nothing else refers to it.
            self.calls.append(
                (operator, args, kwargs or {}, list(map(_alias, tree_leaves(result))))
            )
        return result


def _alias(value):
    return value.data if torch.is_tensor(value) else None


def install(monkeypatch):
    """Returns a list that gets an entry for each replay."""
    replays = []

    def capture(call, device, after=None):
        recording = _Recording()
        try:
            with recording:
                result = call()
        finally:
            with torch.inference_mode():  # a capture runs no kernel
                for tensor, values in reversed(recording.before):
                    if 0 not in tensor.stride():
                        tensor.data.copy_(values)

        def replay():
            replays.append(1)
            with torch.inference_mode():
                for operator, args, kwargs, results in recording.calls:
                    made = tree_leaves(operator(*args, **kwargs))
                    for own, new in zip(results, made, strict=True):
                        if own is not None and own.data_ptr() != new.data_ptr():
                            own.copy_(new)

        return SimpleNamespace(replay=replay), result

    monkeypatch.setattr(graphs, "capture", capture)
    return replays
