"""Mixed precision in a model's forward pass. Its weights and its results stay float32."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

from truelap.backends.pytorch import gradients, hookpoints, loaded, rerouting
from truelap.features.optimization.remedy import Remedy, Spelling, Survey, Target
from truelap.features.optimization.tensor_results import with_tensors
from truelap.introspect.patching import Function, Patches

# GradScaler starts at 2**16 and skips steps until that fits, which would change the first steps.
_FIRST_SCALE = 2.0**10
_STEPS_TO_GROW = 2000  # backward passes without overflow that double the scale, as in GradScaler


def _mixed(precision: str, call: Function, target: Target) -> Function:
    torch = loaded()
    dtype, kind = getattr(torch, precision), target.device.type

    def widened(tensor: Any) -> Any:
        return tensor.float() if tensor.dtype == dtype else tensor

    def mixed(*args: Any, **kwargs: Any) -> Any:
        # A CUDA graph must not capture a cast of the weights that was cached before it.
        with torch.autocast(kind, dtype, cache_enabled=False):
            result = call(*args, **kwargs)
        return with_tensors(widened, result)

    return mixed


class _LossScale:
    """Scales each backward pass so that small gradients survive float16.

    The program sees only unscaled gradients, so it may clip or accumulate them as it did. After an
    overflow there are none, and an optimizer's step changes nothing.
    """

    def __init__(self) -> None:
        self._scale, self._good_passes = _FIRST_SCALE, 0

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with Patches() as patches:
            patches.wrap(hookpoints.BACKWARD, lambda run: partial(self._backward, run))
            yield

    def _backward(self, run: Function, roots: Any, seeds: Any, *args: Any, **options: Any) -> Any:
        if not hookpoints.accumulates_gradients(options):
            return run(roots, seeds, *args, **options)
        found = (leaf for root in roots for leaf in gradients.leaves_behind(root))
        leaves = list({id(leaf): leaf for leaf in found}.values())
        for leaf in leaves:
            if leaf.grad is not None:
                leaf.grad.mul_(self._scale)
        result = run(roots, tuple(seed * self._scale for seed in seeds), *args, **options)
        made = [leaf.grad for leaf in leaves if leaf.grad is not None]
        if rerouting.unscale_and_check(made, self._scale):
            self._good_passes += 1
            self._scale *= 2 if self._good_passes % _STEPS_TO_GROW == 0 else 1
        else:
            self._scale, self._good_passes = self._scale / 2, 0
            for leaf in leaves:
                leaf.grad = None
        return result


def _lines(precision: str, spelling: Spelling) -> list[str]:
    if precision == "float16" and spelling.survey.trains:
        return []
    wrap = f'torch.autocast("{spelling.survey.device}", torch.{precision})'
    lines = [f"autocast = {wrap}", *spelling.wrapped("autocast")]
    if spelling.models and not spelling.survey.generates:
        widen = f"widen = lambda t: t.float() if t.dtype == torch.{precision} else t"
        hook = f"    {rerouting.MAP_TENSORS.format(change='widen')})"
        lines.append(widen)
        for model in spelling.models:
            lines += [f"{model}.register_forward_hook(lambda module, args, output:", hook]
    return lines


def _obstacles(precision: str, survey: Survey) -> dict[str, bool]:
    is_own = survey.precision not in ("float32", "tf32")
    needs_scaling = precision == "float16" and survey.records_graph and not survey.trains
    return {
        f"the program computes in {survey.precision}": is_own,
        "this GPU has no bfloat16": precision == "bfloat16" and not survey.has_bfloat16,
        "it is for GPUs without bfloat16": precision == "float16" and survey.has_bfloat16,
        "the backward pass is outside the call": needs_scaling and survey.in_training_mode,
        "there are no matrix products": not survey.runs("mm", "matmul", "linear", "convolution"),
        "no module is called": survey.is_script and not survey.model_classes,
    }


def _remedy(
    precision: str, setting: Callable[[], Callable[[], AbstractContextManager[object]]] | None
) -> Remedy:
    return Remedy(
        precision,
        partial(_obstacles, precision),
        partial(_lines, precision),
        setting,
        wrap=partial(_mixed, precision),
        precision=precision,
        slots=frozenset({"autocast"}),
        after_graphs=not setting,  # scaling waits for the GPU, which a whole step's graph cannot
        mends=("device-bound", "compute-bound"),
    )


REMEDIES = [_remedy("bfloat16", None), _remedy("float16", _LossScale)]
