"""No autograd bookkeeping for a model that is only evaluated."""

from typing import Any

from truelap.backends import pytorch
from truelap.features.optimization.remedy import Remedy, Spelling, Survey, Target
from truelap.features.optimization.tensor_results import with_tensors
from truelap.introspect.patching import Function


def _without_autograd(call: Function, target: Target) -> Function:
    torch = pytorch.loaded()

    def infer(*args: Any, **kwargs: Any) -> Any:
        given = filter(pytorch.is_tensor, (*args, *kwargs.values()))
        may_learn = any(m.training for m in target.modules) or any(t.requires_grad for t in given)
        if target.trains or (may_learn and torch.is_grad_enabled()):
            return call(*args, **kwargs)
        with torch.inference_mode():
            result = call(*args, **kwargs)
        # Outside the mode its tensors could be neither changed in place nor used in training.
        return with_tensors(lambda t: t.clone() if t.is_inference() else t, result)

    return infer


def _obstacles(survey: Survey) -> dict[str, bool]:
    return {
        "the program trains": survey.trains or survey.optimizers > 0,
        "the model is in training mode": survey.records_graph and survey.in_training_mode,
        "generate records no gradients": survey.generates,
        "no module is called": survey.is_script and not survey.model_classes,
    }


def _lines(spelling: Spelling) -> list[str]:
    return spelling.wrapped("torch.inference_mode()")


REMEDIES = [
    Remedy(
        "inference-mode",
        _obstacles,
        _lines,
        wrap=_without_autograd,
        mends=("launch-bound", "compute-bound"),
    )
]
