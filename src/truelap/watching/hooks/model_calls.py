"""Telling the recorder when a program calls a module or a compiled function."""

import dis
import sys
from collections.abc import Callable
from functools import partial
from threading import get_ident
from types import CodeType, FrameType
from typing import Any

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints
from truelap.backends.pytorch.hookpoints import never_compile
from truelap.introspect import patching
from truelap.introspect.imports import when_imported
from truelap.introspect.patching import Function, Patches
from truelap.watching.hooks.training_loop import before_reraise, claim_thread
from truelap.watching.journal import FORWARD, OTHER
from truelap.watching.recorder import Recorder


def install(recorder: Recorder, patches: Patches) -> Callable[[], None]:
    """Returns a function that must be called before Dynamo compiles anything."""
    patches.callback(_tell_dynamo, sys.modules["torch"].nn.Module.__call__)
    shortcut = _Shortcut()
    patches.wrap(hookpoints.MODULE_CALL, partial(_module_call, recorder, shortcut))
    patches.callback(when_imported(hookpoints.DYNAMO, partial(_hook_compiled, recorder, patches)))
    return shortcut.give_up


class _Shortcut:
    """While a model runs, its hook has PyTorch's own code, so that inner modules pay nothing.

    Dynamo guards on a function's code, so that ends when it first compiles.
    """

    hook: Any
    outer_code: CodeType
    inner_code: CodeType

    def set_up(self, hook: Any, call: Any) -> None:
        self.hook, self.outer_code = hook, hook.__code__
        code = getattr(call, "__code__", None)
        self.inner_code = code if code and _is_portable(call, code) else self.outer_code
        if pytorch.has_compiled():
            self.give_up()

    def give_up(self) -> None:
        self.hook.__code__ = self.inner_code = self.outer_code


def _is_portable(function: Any, code: CodeType) -> bool:
    """Whether a function's code does the same in another function: it uses only its arguments."""
    names_globals = any("GLOBAL" in each.opname for each in dis.get_instructions(code))
    has_defaults = function.__defaults__ or function.__kwdefaults__
    # Python 3.10 reads a function's code twice as it calls it, and another thread may come between.
    return sys.version_info >= (3, 11) and not (names_globals or has_defaults or code.co_freevars)


def _module_call(recorder: Recorder, shortcut: _Shortcut, call: Function) -> Function:
    torch = sys.modules["torch"]

    # It has defaults in place of a closure, which would not fit the shortcut's code.
    def hook(
        module: Any,
        /,
        *args: Any,
        _truelap_call: Function = call,
        _truelap_compiling: Callable[[], bool] = torch.compiler.is_dynamo_compiling,
        _truelap: tuple[Any, ...] = (recorder, shortcut, torch.is_grad_enabled),
        **kwargs: Any,
    ) -> Any:
        if _truelap_compiling():
            return _truelap_call(module, *args, **kwargs)
        outer, (watcher, inside, has_gradients) = None, _truelap
        if watcher.phase == OTHER and (watcher.thread == get_ident() or claim_thread(watcher)):
            trains = has_gradients()
            outer = watcher.begin_work(FORWARD, sys._getframe(1), module, (args, kwargs), trains)
            if outer is not None and inside.inner_code is not inside.outer_code:
                inside.hook.__code__ = inside.inner_code
        try:
            return _truelap_call(module, *args, **kwargs)
        except BaseException as error:
            before_reraise(watcher, error)
            raise
        finally:
            if outer is not None:
                if inside.inner_code is not inside.outer_code:
                    inside.hook.__code__ = inside.outer_code
                if trains:
                    watcher.switch(outer)
                else:
                    watcher.end_inference()

    never_compile(hook, nor_its_callees=False)
    shortcut.set_up(hook, call)
    return hook


def _hook_compiled(recorder: Recorder, patches: Patches) -> None:
    """Time each compiled function as a whole, since no hook sees the modules inside it."""
    torch = sys.modules["torch"]
    running: list[FrameType] = []

    def around(original: Function) -> Function:
        def hook(value: bool) -> Any:
            frame = sys._getframe(1)
            if running and running[-1] is frame:
                running.pop()
                recorder.end_compiled()
            elif recorder.phase == OTHER and recorder.thread == get_ident():
                function = hookpoints.compiled_function(frame)
                if function and recorder.begin_compiled(frame, function, torch.is_grad_enabled()):
                    running.append(frame)
            return original(value)

        never_compile(hook, nor_its_callees=True)
        return hook

    if not patches.wrap(hookpoints.AROUND_COMPILED, around):
        recorder.journal.facts.missing_hooks += ("2.6's hook around compiled functions",)
    _tell_dynamo(torch.nn.Module.__call__)


def _tell_dynamo(module_call: Function) -> None:
    """Set Dynamo's copy of `Module.__call__`, at both ends of a watch: it may load in between."""
    for target in filter(None, map(patching.find, hookpoints.KNOWN_MODULE_CALLS)):
        Patches().attribute(*target, module_call)
