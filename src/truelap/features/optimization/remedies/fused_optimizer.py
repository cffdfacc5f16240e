"""Adam, AdamW and SGD in one kernel. They are fused only while they step, so what they save is
what the plain program would save.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary

from truelap.backends import pytorch
from truelap.backends.pytorch import hookpoints, rerouting
from truelap.features.optimization.remedy import Remedy, Spelling, Survey
from truelap.introspect.patching import Function, Patches


def can_fuse(optimizer: Any) -> bool:
    optim, groups = pytorch.loaded().optim, optimizer.param_groups
    weights = [weight for group in groups for weight in group["params"]]
    return (
        type(optimizer) in (optim.Adam, optim.AdamW, optim.SGD)
        and not any(group.get("differentiable") for group in groups)
        and not any(weight.grad is not None and weight.grad.is_sparse for weight in weights)
        and all(w.is_floating_point() and w.device.type in ("cpu", "cuda") for w in weights)
    )


def is_fused(optimizer: Any) -> bool:
    return all(group.get("fused") for group in optimizer.param_groups)


class _Fusing:
    def __init__(self) -> None:
        self._suits = WeakKeyDictionary[Any, bool]()
        self._own_settings: dict[Any, list[tuple[Any, Any]]] = {}  # of those that are stepping
        for hook in (_Fusing._before, _Fusing._after):
            hookpoints.never_compile(hook, nor_its_callees=True)

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with Patches() as patches:
            patches.callback(rerouting.step_hooks(self._before, self._after))
            patches.wrap("torch.optim:Optimizer.state_dict", self._with_counts_on_host)
            try:
                yield
            finally:
                for optimizer in list(self._own_settings):  # its step has raised
                    self._after(optimizer)

    def _before(self, optimizer: Any, *_: object) -> None:
        if optimizer not in self._suits:
            self._suits[optimizer] = can_fuse(optimizer) and not is_fused(optimizer)
        if not self._suits[optimizer] or optimizer in self._own_settings:
            return
        if _starts_momentum(optimizer):
            return
        groups = optimizer.param_groups
        self._own_settings[optimizer] = [(g.get("fused"), g.get("foreach")) for g in groups]
        for group in groups:
            group.update(fused=True, foreach=None)
        _move_step_counts(optimizer.state)

    def _after(self, optimizer: Any, *_: object) -> None:
        own = self._own_settings.pop(optimizer, ())
        for group, (fused, foreach) in zip(optimizer.param_groups, own, strict=False):
            group.update(fused=fused, foreach=foreach)

    def _with_counts_on_host(self, state_dict: Function) -> Function:
        def hook(optimizer: Any) -> Any:
            saved = state_dict(optimizer)
            is_capturable = any(group.get("capturable") for group in saved["param_groups"])
            for key, state in saved["state"].items():
                if self._suits.get(optimizer) and "step" in state and not is_capturable:
                    saved["state"][key] = {**state, "step": state["step"].cpu()}
            return saved

        return hook


def _starts_momentum(optimizer: Any) -> bool:
    """Fused SGD cannot give momentum to only some weights, as after a layer is unfrozen."""
    groups = (group for group in optimizer.param_groups if group.get("momentum"))
    weights = [weight for group in groups for weight in group["params"] if weight.requires_grad]
    # A closure, as Lightning's, makes the gradients only later.
    stepping = [weight for weight in weights if weight.grad is not None] or weights
    return not all(optimizer.state.get(weight) for weight in stepping)


def _move_step_counts(states: dict[Any, dict[str, Any]]) -> None:
    """The fused kernel reads them on the device. All are there already if the last one is."""
    for weight in reversed(states):
        if (count := states[weight].get("step")) is not None:
            if count.device == weight.device:
                return
            states[weight]["step"] = count.to(weight.device)


def _lines(spelling: Spelling) -> list[str]:
    survey, lines = spelling.survey, list[str]()
    if not len(spelling.optimizers) == survey.optimizers == survey.fusable:
        return []
    for name in spelling.optimizers:
        lines += [
            f"for group in {name}.param_groups:",
            "    group.update(fused=True, foreach=None)",
        ]
        if survey.device != "cpu":  # this moves its step counts to the device
            lines.append(f"{name}.load_state_dict({name}.state_dict())")
    return lines


def _obstacles(survey: Survey) -> dict[str, bool]:
    return {
        "no Adam, AdamW or SGD steps": not survey.fusable,
        "the optimizer is fused already": survey.fused >= survey.fusable,
    }


REMEDIES = [
    Remedy(
        "fused-optimizer",
        _obstacles,
        _lines,
        _Fusing,
        mends=("launch-bound", "compute-bound"),
    )
]
