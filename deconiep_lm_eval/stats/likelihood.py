"""A model's log-likelihood of one text. It imports no torch, so that any engine can give it."""

from collections.abc import Sequence
from typing import NamedTuple


class Likelihood(NamedTuple):
    """A text's log-likelihood, `total`. `opening` is the part that falls on its first token, or else its first word."""

    total: float
    greedy: bool
    tokens: int
    opening: float
    log_probs: Sequence[float] = ()
    """Each token's log-probability, where the engine gives them."""
    standardised: Sequence[float] = ()
    """The same, in standard deviations of the model's own next-token distribution."""

    def at(self, places: Sequence[int] | None) -> "Likelihood":
        """The likelihood of the tokens at these places alone, or of all for None."""
        if places is None:
            return self
        values, standardised = ([row[i] for i in places if row] for row in (self.log_probs, self.standardised))
        return Likelihood(sum(values), self.greedy, len(values), values[0], values, standardised)

    @property
    def loss(self) -> float:
        """−total / tokens, in nats. A text that could not be scored gets 20, which is as surprising as any."""
        return -self.total / self.tokens if self.tokens else 20.0

    @property
    def after_opening(self) -> float:
        return self.total - self.opening


UNSCORED = Likelihood(0.0, False, 0, 0.0)
