"""Following a language model's calls as it generates, one call for each token."""

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING

from truelap.backends import pytorch
from truelap.backends.pytorch import model_inputs
from truelap.backends.pytorch.model_inputs import Tokens
from truelap.watching.journal import FIRST_TOKEN, NEXT_TOKEN, SAMPLES, TOKEN
from truelap.watching.steps import Period

if TYPE_CHECKING:
    from truelap.watching.step_clock import StepClock


class TokenLog:
    """A token lasts from one call to the next, so that of a sequence's last call is not timed."""

    def __init__(self, clock: "StepClock") -> None:
        self._clock = clock
        self._open: tuple[Period, float, float] | None = None
        self._last = Tokens(0, 0, False)
        self._model: Callable[[], object] = lambda: None  # a weak reference to the prompt's
        self._prompt = self._length = 0
        self._slides = self._weighed = False

    def note_call(self, model: object, tokens: Tokens) -> int:
        """Returns the length of the sequence so far, which is what attention works on."""
        last, opened, self._last = self._last, self._open, tokens
        if opened and tokens.for_decoder and not last.for_decoder:
            return self._length  # the call before was the encoder's, which made no token
        goes_on = bool(opened) and self._continues(last, tokens)
        if opened and goes_on:
            self._clock.end_lap(*opened)
            self._length += 1
            self._weigh(tokens)
        else:
            self.end_sequence()
            self._prompt, self._length, self._slides = tokens.length, tokens.length, False
            self._model = weakref.ref(model) if pytorch.is_module(model) else lambda: None
        self._open = self._clock.begin_period(TOKEN, NEXT_TOKEN if goes_on else FIRST_TOKEN)
        self._open[0].sums[SAMPLES] = tokens.sequences
        return self._length

    def _continues(self, last: Tokens, tokens: Tokens) -> bool:
        """With a cache a call gets one token. Without, it gets one more, up to a longest window."""
        if tokens.sequences != last.sequences and self._length > self._prompt:
            return False
        if tokens.length == 1:
            return self._prompt > 1 or tokens.has_cache
        self._slides |= tokens.length == last.length + 1 and self._length > self._prompt
        return tokens.length == last.length + 1 or (self._slides and tokens.length == last.length)

    def _weigh(self, tokens: Tokens) -> None:
        """With an encoder, the model's weights are more than decoding reads."""
        if not (self._weighed or tokens.for_decoder) and (gpu := self._clock.gpu):
            self._weighed = True
            size = model_inputs.bytes_for_a_token(self._model(), gpu.probe.device)
            self._clock.journal.facts.bytes_for_a_token = size

    def end_sequence(self) -> None:
        opened, self._open = self._open, None
        if opened and self._clock.gpu:
            self._clock.gpu.drop(opened[0])
