"""Finding a program's models as it calls them, and sending their later calls through a wrapper."""

import threading
from collections.abc import Callable
from typing import Any

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints, rerouting
from truelap.backends.pytorch.rerouting import ROUTE
from truelap.introspect.patching import Function, Patches

Adopt = Callable[[Any, Function], Function | None]


class ModelFinder:
    """A model is a module with parameters that is called from outside any other model.

    The modules inside a model get no hook, so they cost nothing and the compiler sees none.
    """

    def __init__(self, adopt: Adopt, patches: Patches, undoes_routes: bool = False) -> None:
        """`adopt(model, call)` returns what is to run in place of the model's call, if anything."""
        self._adopt, self._undo = adopt, patches if undoes_routes else None
        self._thread = threading.local()
        self._is_compiling = pytorch.loaded().compiler.is_dynamo_compiling

        def first_call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            call = rerouting.plain_call(module) if self._is_compiling() else self._meet(module)
            return call(*args, **kwargs)

        hookpoints.never_compile(first_call, nor_its_callees=False)
        hookpoints.never_compile(ModelFinder._meet, nor_its_callees=True)
        patches.attribute(pytorch.loaded().nn.Module, ROUTE, first_call)

    def _meet(self, module: Any) -> Function:
        plain = rerouting.plain_call(module)
        if rerouting.is_redirected(module):
            return plain
        is_inner = getattr(self._thread, "is_in_model", False)
        if (
            is_inner
            or rerouting.only_passes_on(module)
            or not any(True for _ in module.parameters())
        ):
            self._route(module, None)
            return plain
        for part in module.modules():
            if ROUTE not in vars(part) or hasattr(vars(part)[ROUTE], "is_truelaps"):
                self._route(part, None)
        routed = self._routed(module, self._adopt(module, plain) or plain)
        self._route(module, routed)
        return routed

    def _routed(self, module: Any, call: Function) -> Function:
        plain, thread, is_compiling = rerouting.plain_call(module), self._thread, self._is_compiling

        def routed(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or rerouting.is_redirected(module):
                return plain(*args, **kwargs)
            was_in_model, thread.is_in_model = getattr(thread, "is_in_model", False), True
            try:
                return call(*args, **kwargs)
            finally:
                thread.is_in_model = was_in_model

        hookpoints.never_compile(routed, nor_its_callees=False)
        vars(routed)["is_truelaps"] = True
        return routed

    def _route(self, module: Any, call: Function | None) -> None:
        if self._undo and ROUTE not in vars(module):
            self._undo.callback(vars(module).pop, ROUTE, None)
        vars(module)[ROUTE] = call


def device_of(*holders: Any) -> Any:
    """The first accelerator that one of these tensors, or a module's weights, is on; or the CPU."""
    tensors = (t for h in holders for t in (h.parameters() if pytorch.is_module(h) else [h]))
    devices = (t.device for t in tensors if pytorch.is_tensor(t) and t.device.type != "cpu")
    return next(devices, pytorch.loaded().device("cpu"))
