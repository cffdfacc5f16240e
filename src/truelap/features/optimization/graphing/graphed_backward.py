"""The backward pass of a graphed call, as a second graph that autograd replays."""

import weakref
from collections.abc import Callable, Sequence
from functools import cache
from itertools import chain
from typing import Any

from truelap.backends import pytorch
from truelap.backends.cuda import graphs
from truelap.backends.pytorch import gradients, hookpoints, rerouting
from truelap.features.optimization.tensor_results import tensors_in, with_tensors

_ONLY_ONCE = (
    "a model that runs as a CUDA graph allows one backward pass for each call, without "
    "create_graph; leave the remedy that makes the graph out of the plan"
)


class GraphedBackward:
    def __init__(self, forward: Any, result: Any, weights: Sequence[tuple[Any, Any]]) -> None:
        """Capture the backward pass from the `result` of the graph `forward`.

        `weights` pairs each weight with the stand-in that the forward pass has used for it.
        """
        torch = pytorch.loaded()
        outputs = [tensor for tensor in tensors_in(result) if tensor.requires_grad]
        stand_ins = [stand_in for _, stand_in in weights]
        behind = (gradients.leaves_behind(output) or [output] for output in outputs)
        leaves = set(map(id, chain.from_iterable(behind)))
        if not leaves <= set(map(id, stand_ins)):
            raise ValueError("a tensor that needs a gradient is not one of the model's parameters")
        self._seeds = [torch.zeros_like(output) for output in outputs]
        self._is_seeded = [False] * len(outputs)
        device = outputs[0].device
        with torch.autocast(device.type, enabled=False):
            self._graph, found = graphs.capture(
                lambda: torch.autograd.grad(outputs, stand_ins, self._seeds, allow_unused=True),
                device,
                after=forward,
            )
        if any(stand_in.grad is not None for stand_in in stand_ins):
            raise ValueError("its backward pass runs another backward pass")
        if any(gradient is not None and gradient.is_sparse for gradient in found):
            raise ValueError("a gradient is sparse")
        used = [(own, it) for (own, _), it in zip(weights, found, strict=True) if it is not None]
        self._weights, self._gradients = [own for own, _ in used], [it for _, it in used]
        self._outputs = outputs
        self._waiting: Callable[[], Any] = lambda: None  # the node of the last call, until it runs

    @property
    def is_due(self) -> bool:
        """Whether the last call's backward pass may still come, and need what that call saved."""
        return self._waiting() is not None

    def attached(self, result: Any) -> Any:
        """A copy of the forward graph's result, from which autograd reaches the weights."""
        # Function.apply would first look at each weight in Python, for the sake of torch.func.
        in_cpp: Any = super(pytorch.loaded().autograd.Function, _node())
        made = in_cpp.apply(self, *self._weights)
        copies = dict(zip(map(id, self._outputs), made, strict=True))
        return with_tensors(lambda t: copies[id(t)] if id(t) in copies else t.clone(), result)

    def forward(self, node: Any) -> tuple[Any, ...]:
        self._waiting = weakref.ref(node)
        return tuple(output.clone() for output in self._outputs)

    def backward(self, node: Any, seeds: Sequence[Any]) -> Sequence[Any]:
        if self._waiting() is not node or pytorch.loaded().is_grad_enabled():
            raise RuntimeError(_ONLY_ONCE)
        self._waiting = lambda: None
        for place, (own, given) in enumerate(zip(self._seeds, seeds, strict=True)):
            if given is not None:
                own.copy_(given)
            elif self._is_seeded[place]:
                own.zero_()
            self._is_seeded[place] = given is not None
        self._graph.replay()
        return rerouting.copies_of(self._gradients)  # or the next replay would overwrite `.grad`


@cache
def _node() -> Any:
    class GraphedModel(pytorch.loaded().autograd.Function):  # type: ignore[misc]
        @staticmethod
        def forward(node: Any, graphed: GraphedBackward, *weights: Any) -> Any:
            node.graphed = graphed
            node.set_materialize_grads(False)
            return graphed.forward(node)

        @staticmethod
        def backward(node: Any, *seeds: Any) -> Any:
            return None, *node.graphed.backward(node, seeds)

    hookpoints.never_compile(GraphedModel.backward, nor_its_callees=True)
    return GraphedModel
