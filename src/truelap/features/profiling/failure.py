"""The profile of a step that ran out of memory: what was in use then, and where it happened."""

import traceback

from truelap.backends import devices, pytorch
from truelap.backends.pytorch.landmarks import Landmark, landmark_of
from truelap.core.errors import first_line
from truelap.features.profiling import peak
from truelap.features.profiling.model_names import ModelNames
from truelap.features.profiling.result import Profile
from truelap.introspect.source_lines import USER, describe, owner_of
from truelap.results import findings
from truelap.results.verdicts import Bound
from truelap.system import environment


def bytes_in_use() -> int | None:
    """What PyTorch has allocated on the current GPU; None if it has started none."""
    torch = pytorch.gpu_started()
    return int(torch.cuda.memory_allocated()) if torch else None


def other_bytes(in_use: int, names: ModelNames) -> int:
    """How many of the bytes in use are no weights, gradients or optimizer state."""
    return max(0, in_use - sum(lasting_bytes(names).values()))


def failed_profile(
    name: str, error: BaseException, names: ModelNames, other: int, own_bytes: int = 0
) -> Profile:
    """The traceback keeps the step's tensors alive. `other` bytes were in use before the step,
    and were no weights, gradients or optimizer state; `own_bytes` are truelap's.
    """
    line, module, caller = None, None, None
    for frame, number in traceback.walk_tb(error.__traceback__):
        if owner_of(frame.f_code.co_filename) == USER:
            line = describe(frame.f_code.co_filename, number)
            names.look_around(frame)
        elif landmark_of(frame) is Landmark.MODULE:
            names.learn(called := frame.f_locals["self"], caller, frame)
            module, caller = names.name_of(called, module), called
    in_use, gpu = bytes_in_use(), current_gpu()
    sizes = lasting_bytes(names)
    memory: peak.Split = {**sizes, peak.ACTIVATIONS: None, "other": None, "peak": None}
    if in_use is not None:
        in_use -= own_bytes
        activations = max(0, in_use - other - sum(sizes.values()))
        memory = peak.with_remainder(sizes | {peak.ACTIVATIONS: activations}, in_use)
    machine = environment.describe(devices.in_use().gpus())
    cause = first_line(error).partition(". GPU")[0].partition(" Error code")[0]
    return Profile(
        name=name,
        clock="host" if gpu is None else "device",
        total=0.0,
        unattributed=0.0,
        step=None,
        steps=0,
        verdict=Bound.UNKNOWN,
        hardware=environment.hardware(machine, list(machine["gpus"])),
        memory=memory,
        methods={"time": "no step could be finished"},
        findings=(findings.out_of_memory(line=line, module=module or None, error=cause),),
        environment=machine,
    )


def current_gpu() -> int | None:
    torch = pytorch.gpu_started()
    return int(torch.cuda.current_device()) if torch else None


def lasting_bytes(names: ModelNames) -> dict[str, int]:
    """The bytes of the weights, the gradients and the optimizers' state."""
    held = peak.held_by(names.all_models(), names.optimizers(), current_gpu())
    return {part: sum(blocks.values()) for part, blocks in held.items()}
