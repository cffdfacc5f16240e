"""CUDA graphs: of a whole call, optimizer included, or of each model's two passes."""

from truelap.features.optimization.graphing.graphed_call import GraphedCall
from truelap.features.optimization.remedy import NO_GPU, Remedy, Survey, Target
from truelap.introspect.patching import Function


def _against_any_graph(survey: Survey) -> dict[str, bool]:
    return {
        NO_GPU: survey.device != "cuda",
        "generate waits for the GPU at each token": survey.generates,
    }


def _against_one_graph(survey: Survey) -> dict[str, bool]:
    return {
        **_against_any_graph(survey),
        "a script's step is not one call": survey.is_script,
        "only Adam, AdamW and SGD can be captured": survey.fusable < survey.optimizers,
    }


def _against_model_graphs(survey: Survey) -> dict[str, bool]:
    return {
        **_against_any_graph(survey),
        "no module is called": not survey.model_classes,
        "it is for a script, or a whole training step": not survey.wraps_models,
    }


def _graphed_model(call: Function, target: Target) -> Function:
    return GraphedCall(call, Target(target.modules, target.device, given=target.given))


REMEDIES = [
    Remedy(
        "model-graphs",
        _against_model_graphs,
        wrap=_graphed_model,
        slots=frozenset({"graph"}),
        needs=("inference-mode",),
    ),
    Remedy(
        "cuda-graph",
        _against_one_graph,
        wrap=GraphedCall,
        wraps_step=True,
        slots=frozenset({"graph"}),
        needs=("fused-optimizer", "inference-mode"),
    ),
]
