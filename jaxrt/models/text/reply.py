"""One reply as it grows: logits go in, and text that is safe to show comes out."""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from jaxrt.models.text.sampling import Sampling
from jaxrt.models.text.tokenizer import Tokenizer

Ending = Literal["stop", "max_tokens", "capacity"]

_INVALID = "\N{REPLACEMENT CHARACTER}"


class Reply:
    """The tokens and text that follow `prompt`, in a cache of `capacity` tokens.

    With `continues`, the text is decoded as the rest of the prompt's, and so keeps a leading space.
    """

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], sampling: Sampling, capacity: int, continues: bool
    ) -> None:
        self.tokens = list(prompt)
        """The prompt, and then the reply."""
        self.text = ""
        self.ended: Ending | None = None
        self._tokenizer, self._sampling, self._capacity = tokenizer, sampling, capacity
        self._longest = len(prompt) + sampling.max_tokens
        # A special token decodes to nothing, so it has to be caught by its id.
        self._stops = tokenizer.stops | {
            tokenizer.specials[s] for s in sampling.stop if s in tokenizer.specials
        }
        self._context, self._decoded = 0 if continues else len(prompt), len(prompt)
        self._held = ""

    def add(self, logits: np.ndarray) -> str:
        """Picks the next token from its `logits [V]`, and returns the text that has become final."""
        token = self._sampling.pick(logits, len(self.tokens))
        if token in self._stops:
            self.ended = "stop"
        else:
            self.tokens.append(token)
            if len(self.tokens) >= self._longest:
                self.ended = "max_tokens"
            elif len(self.tokens) > self._capacity:
                self.ended = "capacity"
        piece = self._release(self._held + self._decode())
        self.text += piece
        return piece

    def _decode(self) -> str:
        """The text of the tokens not yet decoded, unless they end in the middle of a character."""
        # How a token is spelled depends on those before it, so decode with some of them, and subtract.
        before = self._tokenizer.decode(self.tokens[self._context : self._decoded])
        after = self._tokenizer.decode(self.tokens[self._context :])
        if after == before or (after.endswith(_INVALID) and not self.ended):
            return ""
        # An earlier reply may have been cut in the middle of a character, which is now whole.
        if not after.startswith(before):
            before = before.rstrip(_INVALID)
        # One invalid byte spoils a whole run of byte tokens, characters already shown included.
        if not after.startswith(before):
            before, after = "", self._tokenizer.decode(self.tokens[self._decoded :])
        self._context, self._decoded = self._decoded, len(self.tokens)
        return after[len(before) :]

    def _release(self, text: str) -> str:
        """Cuts `text` at a stop, and holds back an end that may turn out to begin one."""
        stops = self._sampling.stop
        if found := [at for stop in stops if (at := text.find(stop)) >= 0]:
            self.ended = "stop"
            return text[: min(found)]
        starts = (at for at in range(len(text)) if any(stop.startswith(text[at:]) for stop in stops))
        cut = len(text) if self.ended else next(starts, len(text))
        self._held = text[cut:]
        return text[:cut]
