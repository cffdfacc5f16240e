"""Making `generate` choose the original's tokens, so that its logits can be compared.

Left alone, two right versions part at the first near tie, and all that follows differs.
"""

import inspect
import math
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from truelap.backends import pytorch
from truelap.features.optimization.proof.sketches import Quantity
from truelap.features.optimization.remedies.static_cache import GENERATE, GENERATION
from truelap.features.optimization.trials.observer import Observer
from truelap.introspect.imports import when_imported
from truelap.introspect.patching import Function, Patches


class TokenForcer:
    def __init__(self, observer: Observer, after_token: Callable[[], object] = bool) -> None:
        self._observer, self._after_token = observer, after_token
        self.tokens = self.calls = 0  # that have been generated, and that have returned
        self.is_running = False
        self._is_choosing = False  # whether the last token's logits were noted, but not the token
        when_imported(GENERATION, partial(Patches().wrap, GENERATE, self._generating))

    def _generating(self, generate: Function) -> Function:
        signature = inspect.signature(generate)

        def hook(model: Any, *args: Any, **options: Any) -> Any:
            call = signature.bind(model, *args, **options)
            config = call.arguments.get("generation_config") or model.generation_config
            has_beams = (options.get("num_beams") or config.num_beams or 1) > 1
            own = call.arguments.get("logits_processor") or []
            processors = [*own, _Processor(partial(self._choose, not has_beams))]
            call.arguments["logits_processor"] = sys.modules[GENERATION].LogitsProcessorList(
                processors
            )
            self.is_running = True
            try:
                result = generate(*call.args, **call.kwargs)
            finally:
                self.is_running = False
            self._note_choice(getattr(result, "sequences", result))
            self.calls += 1
            return result

        return hook

    def _note_choice(self, sequences: Any) -> None:
        if self._is_choosing and pytorch.is_tensor(sequences):
            self._observer.measured.tokens[self.tokens - 1] = sequences[:, -1].tolist()
        self._is_choosing = False

    def _choose(self, can_force: bool, sequences: Any, scores: Any) -> Any:
        self._note_choice(sequences)
        if self._observer.is_checking:
            name = f"the vector of logits for token {self.tokens + 1}"
            self._observer.note(Quantity.RESULT, name, scores)
            forced = self._observer.order.tokens.get(self.tokens, ())
            self._is_choosing = can_force
            if len(forced) == len(scores):
                scores = scores.new_full(scores.shape, -math.inf)
                scores[range(len(forced)), forced] = 0
        self.tokens += 1
        self._after_token()
        return scores


class _Processor:
    """transformers asks for a `__call__` with just these two parameters."""

    def __init__(self, choose: Function) -> None:
        self._choose = choose

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        return self._choose(input_ids, scores)
