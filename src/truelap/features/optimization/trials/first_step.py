"""Looking closely at the original's first step: what it runs, and what each layer gives."""

import time
from collections.abc import Iterable
from contextlib import ExitStack
from typing import Any

from truelap.backends import arrays, debug_modes, pytorch
from truelap.backends.pytorch import gradients, hookpoints, modes, rerouting
from truelap.features.optimization.proof.judging import ROUNDING
from truelap.features.optimization.proof.sketches import Quantity
from truelap.features.optimization.remedies import fused_optimizer
from truelap.features.optimization.remedies.thread_count import cores_for_this_process
from truelap.features.optimization.remedy import Survey
from truelap.features.optimization.trials.observer import Observer, dropout_rates
from truelap.introspect.patching import Function, Patches

_AMPERE = 8  # the first compute capability with bfloat16 and TF32


class FirstStep(ExitStack):
    """Open from the first call of a model until `end`."""

    def __init__(self, observer: Observer, survey: Survey) -> None:
        super().__init__()
        self._observer, self._survey, self._torch = observer, survey, pytorch.loaded()
        self._names: dict[int, str] = {}
        self._precisions: set[str] = set()
        self._debug_modes: set[str] = set()
        hookpoints.never_compile(FirstStep._after_layer, nor_its_callees=True)
        if observer.order.checks and not observer.order.remedies:
            # A hook on a layer itself would turn off the fast path of nn.Transformer.
            hooks = self._torch.nn.modules.module
            self.callback(hooks.register_module_forward_hook(self._after_layer).remove)
        if observer.order.surveys:
            self.enter_context(Patches()).wrap("torch:autocast.__enter__", self._noting_autocast)
            began = time.monotonic()
            self.enter_context(rerouting.noting_operators(survey.operators))
            observer.measured.surveying = time.monotonic() - began

    def name_layers(self, name: str, model: Any) -> None:
        inner = (pair for pair in model.named_modules(prefix=name) if pair[1] is not model)
        self._names |= {id(layer): place for place, layer in inner}

    def note_precisions(self, tensors: Iterable[Any]) -> None:
        self._precisions |= {arrays.dtype_of(tensor) for tensor in tensors} & ROUNDING.keys()

    def _after_layer(self, layer: Any, args: object, output: Any) -> None:
        if self._torch.compiler.is_dynamo_compiling() or pytorch.has_compiled():
            return
        self._debug_modes |= {debug_modes.ANOMALY_DETECTION} & debug_modes.active(False).keys()
        first = output[0] if isinstance(output, tuple) and output else output
        if id(layer) in self._names and pytorch.is_tensor(first) and pytorch.memory(first):
            self._observer.note(Quantity.LAYER, self._names[id(layer)], first)

    def _noting_autocast(self, enter: Function) -> Function:
        def hook(context: Any) -> Any:
            result = enter(context)
            is_traced = self._torch.compiler.is_dynamo_compiling()
            if not is_traced and self._torch.is_autocast_enabled(context.device):
                self._precisions.add(str(context.fast_dtype).removeprefix("torch."))
            return result

        return hook

    def end(self, device: Any, models: list[Any], optimizers: list[Any]) -> None:
        self.close()
        survey, torch, on_gpu = self._survey, self._torch, device.type == "cuda"
        survey.device = device.type
        survey.has_bfloat16 = not on_gpu or torch.cuda.get_device_capability(device)[0] >= _AMPERE
        survey.uses_tf32 = on_gpu and modes.allows_tf32(in_cudnn=False)
        self.note_precisions(self._observer.weights.values())
        in_cudnn = on_gpu and modes.allows_tf32(in_cudnn=True) and survey.runs("cudnn")
        if "float32" in self._precisions and survey.has_bfloat16 and (survey.uses_tf32 or in_cudnn):
            self._precisions.add("tf32")
        survey.precision = max(
            sorted(self._precisions), key=ROUNDING.__getitem__, default="float32"
        )
        survey.in_training_mode |= any(model.training for model in models)
        survey.is_compiled = pytorch.has_compiled() and survey.runs("Torch-Compiled Region")
        survey.has_dropout = survey.is_random and any(any(dropout_rates(m)) for m in models)
        survey.modules = sum(1 for model in models for _ in model.modules())
        self.note_optimizers(optimizers)
        survey.threads, survey.cores = torch.get_num_threads(), cores_for_this_process()
        survey.cudnn_searches = modes.tunes_convolutions()
        survey.debug_modes = tuple(sorted({*debug_modes.active(on_gpu), *self._debug_modes}))

    def note_optimizers(self, optimizers: list[Any]) -> None:
        fusable = list(filter(fused_optimizer.can_fuse, optimizers))
        self._survey.optimizers, self._survey.fusable = len(optimizers), len(fusable)
        self._survey.fused = sum(map(fused_optimizer.is_fused, fusable))


def random_state(device: Any) -> bytes:
    """Equal until PyTorch draws a random number, on the host or on this device."""
    torch = pytorch.loaded()
    own = [torch.cuda.get_rng_state(device)] if device.type == "cuda" else []
    return b"".join(state.numpy().tobytes() for state in (torch.get_rng_state(), *own))


def records_graph(values: Iterable[Any]) -> bool:
    return any(map(gradients.is_in_graph, values))
