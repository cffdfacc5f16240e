"""Changing each tensor in what a model returns."""

from collections.abc import Callable
from typing import Any

from truelap.backends import pytorch
from truelap.introspect.copies import with_data_replaced


def with_tensors(change: Callable[[Any], Any], result: Any) -> Any:
    if pytorch.is_tensor(result):
        return change(result)
    return with_data_replaced(result, lambda a: change(a) if pytorch.is_tensor(a) else a)


def tensors_in(result: Any) -> list[Any]:
    """Those that `with_tensors` would change."""
    found: dict[int, Any] = {}
    with_tensors(lambda tensor: found.setdefault(id(tensor), tensor), result)
    return list(found.values())
