"""What a model makes of one text. It imports no torch, so that any engine can give it."""

from collections.abc import Sequence
from typing import NamedTuple


class Likelihood(NamedTuple):
    """`opening` is the part of `total` that falls on its first token, or else on its first word."""

    total: float
    greedy: bool
    tokens: int
    opening: float
    log_probs: Sequence[float] = ()
    """For each token, where the engine has them."""
    standardised: Sequence[float] = ()
    """The same, in standard deviations of the model's own next-token distribution."""

    def at(self, places: Sequence[int] | None) -> "Likelihood":
        """Of these tokens alone. None is all of them."""
        if places is None:
            return self
        values, standardised = ([each[at] for at in places if each] for each in (self.log_probs, self.standardised))
        return Likelihood(sum(values), self.greedy, len(values), values[0], values, standardised)

    @property
    def loss(self) -> float:
        """In nats for each token. A text that could not be read is as surprising as any."""
        return -self.total / self.tokens if self.tokens else 20.0

    @property
    def after_opening(self) -> float:
        return self.total - self.opening


UNSCORED = Likelihood(0.0, False, 0, 0.0)
