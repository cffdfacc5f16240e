"""A whole call, optimizer included, as one CUDA graph."""

from truelap.features.optimization.graphed_call import GraphedCall
from truelap.features.optimization.remedy import NO_GPU, Remedy, Survey


def _obstacles(survey: Survey) -> dict[str, bool]:
    needs_backward = survey.records_graph and survey.in_training_mode and not survey.trains
    return {
        NO_GPU: survey.device != "cuda",
        "a script's step is not one call": survey.is_script,
        "generate waits for the GPU at each token": survey.generates,
        "only Adam, AdamW and SGD can be captured": survey.fusable < survey.optimizers,
        "the backward pass is outside the call": needs_backward,
    }


REMEDIES = [
    Remedy(
        "cuda-graph",
        _obstacles,
        wrap=GraphedCall,
        wraps_step=True,
        slots=frozenset({"graph"}),
        needs=("fused-optimizer", "inference-mode"),
    )
]
