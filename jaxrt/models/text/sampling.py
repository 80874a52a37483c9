"""How the next token is picked, and when a reply ends."""

import math
from dataclasses import dataclass

import numpy as np

from jaxrt.errors import Error, InputError


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The settings of a reply. By default it always takes the likeliest token."""

    temperature: float | None = None
    """What the logits are divided by; 0 takes the likeliest token. Unset, it is 1 when `top_k`, `top_p`
    or `seed` is set, and otherwise 0."""
    top_k: int | None = None
    """Draw among this many of the likeliest tokens."""
    top_p: float | None = None
    """Draw among the fewest tokens that together have this probability, after `top_k`."""
    seed: int | None = None
    """Unset, each reply differs."""
    max_tokens: int = 256
    stop: tuple[str, ...] = ()
    """Texts that end the reply and are left out of it. The model's own end tokens always do."""

    def __post_init__(self) -> None:
        stop = (self.stop,) if isinstance(self.stop, str) else tuple(self.stop)
        object.__setattr__(self, "stop", stop)
        for name, valid, expected in [
            ("temperature", self.temperature is None or 0 <= self.temperature < math.inf, "0 or more"),
            ("top_k", self.top_k is None or self.top_k >= 1, "1 or more"),
            ("top_p", self.top_p is None or 0 < self.top_p <= 1, "above 0 and at most 1"),
            ("seed", self.seed is None or self.seed >= 0, "0 or more"),
            ("max_tokens", self.max_tokens >= 1, "1 or more"),
            ("stop", all(stop), "texts that are not empty"),
        ]:
            if not valid:
                raise InputError(f"{name} is {getattr(self, name)!r}, and must be {expected}.")

    def pick(self, logits: np.ndarray, position: int) -> int:
        """The token to put at `position`, given its `logits [V]`.

        The draw depends only on the seed and the position, so neither resuming nor batching changes it.
        """
        best = int(logits.argmax())
        if not np.isfinite(logits[best]):
            raise Error(
                f"the model's logits for token {position} are not finite. "
                "Its weights are damaged, or overflow in the dtype that was asked for."
            )
        temperature = self.temperature
        if temperature is None:
            temperature = 0 if (self.top_k, self.top_p, self.seed) == (None, None, None) else 1
        if temperature == 0:
            return best
        tokens = np.arange(logits.size)
        if self.top_k is not None and self.top_k < logits.size:
            tokens = np.sort(np.argpartition(logits, -self.top_k)[-self.top_k :])
        with np.errstate(over="ignore"):
            weights = np.exp((logits[tokens].astype(np.float64) - logits[best]) / temperature)
        if self.top_p is not None:
            # Sorting values is far quicker than sorting indices. Tokens that tie with the last one stay.
            falling = np.sort(weights)[::-1]
            totals = falling.cumsum()
            weights[weights < falling[np.searchsorted(totals, self.top_p * totals[-1])]] = 0
        totals = weights.cumsum()
        draw = np.random.default_rng(None if self.seed is None else [self.seed, position]).random()
        return int(tokens[np.searchsorted(totals, draw * totals[-1], side="right")])


GREEDY = Sampling()
