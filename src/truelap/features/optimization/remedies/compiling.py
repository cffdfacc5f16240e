"""torch.compile and its modes.

Compiled code keeps PyTorch's own random numbers. Inductor's would give dropout other masks, and
shift every later draw, such as the one that shuffles the next epoch.
"""

from functools import partial
from itertools import count
from types import FunctionType
from typing import Any

from truelap.backends.pytorch import loaded, rerouting
from truelap.features.optimization.remedy import NO_GPU, Remedy, Spelling, Survey, Target
from truelap.features.optimization.tensor_results import with_tensors
from truelap.introspect.patching import Function

_GRAPHS = "triton.cudagraphs"
_OPTIONS_OF = {None: {}, "reduce-overhead": {_GRAPHS: True}}
_OPTIONS_OF["max-autotune"] = {_GRAPHS: True, "max_autotune": True}
_numbers = count()


def _compiled(mode: str | None, call: Function, target: Target) -> Function:
    def entry(*args: Any, **kwargs: Any) -> Any:
        return call(*args, **kwargs)

    # Dynamo keeps what it compiles with the code, up to a limit, and remembers its shapes by name.
    code = entry.__code__.replace(co_name=f"compiled_{next(_numbers)}")
    own = FunctionType(code, entry.__globals__, closure=entry.__closure__)
    options = rerouting.compile_options(mode) | {"fallback_random": True}
    compiled: Function = loaded().compile(own, options=options)
    if not options.get(_GRAPHS):
        return compiled
    # A graph writes each call's results to the same memory.
    return lambda *args, **kwargs: with_tensors(loaded().clone, compiled(*args, **kwargs))


def _lines(mode: str | None, spelling: Spelling) -> list[str]:
    lines, more = [], f', mode="{mode}"' if mode else ""
    if spelling.survey.is_random:  # a mode cannot be given beside options
        options = {**_OPTIONS_OF[mode], "fallback_random": True}
        lines, more = [f"options = {options}".replace("'", '"')], ", options=options"
    return lines + [f"{call} = torch.compile({call}{more})" for call in spelling.calls]


def _obstacles(mode: str | None, survey: Survey) -> dict[str, bool]:
    return {
        NO_GPU: bool(mode) and survey.device != "cuda",
        "the program is compiled already": survey.is_compiled,
        "generation is compiled through a static cache": survey.generates,
        "no module is called": survey.is_script and not survey.model_classes,
    }


def _remedy(name: str, mode: str | None, seconds: float) -> Remedy:
    return Remedy(
        name,
        partial(_obstacles, mode),
        partial(_lines, mode),
        wrap=partial(_compiled, mode),
        slots=frozenset({"compile", "graph"} if mode else {"compile"}),
        compiles=seconds,
    )


REMEDIES = [
    _remedy("compile-graphs", "reduce-overhead", 20.0),
    _remedy("compile", None, 20.0),
    _remedy("compile-autotune", "max-autotune", 90.0),
]
