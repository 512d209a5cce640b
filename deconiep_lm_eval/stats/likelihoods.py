"""What a model makes of a text and of an item, as numbers that any engine can give."""

from collections.abc import Sequence
from typing import Any, NamedTuple

# An engine may give −∞, with which no sum can be done.
LEAST_TOTAL = -1e6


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
    def finite_total(self) -> float:
        return max(LEAST_TOTAL, self.total)

    @property
    def after_opening(self) -> float:
        return self.total - self.opening


UNSCORED = Likelihood(0.0, False, 0, 0.0)


class ItemLikelihoods(NamedTuple):
    """One model's log-likelihoods of an item's question or questions, and of each of its answers."""

    questions: list[Likelihood]
    answers: list[Likelihood]
    closings: Sequence[Likelihood] = ()
    """For each question, its last paragraph alone. It is `UNSCORED` where the question has only one."""

    @classmethod
    def from_record(cls, record: Sequence[Any]) -> "ItemLikelihoods":
        """The instance that JSON stored as nested lists."""
        return cls(*([Likelihood(*fields) for fields in part] for part in record))

    def question_as(self, chooser: "ItemLikelihoods") -> Likelihood:
        """The question's likelihood. Where each choice makes another question, that of the `chooser`'s favourite."""
        return of_choice(self.questions, chooser.favourite)

    @property
    def question(self) -> Likelihood:
        return self.question_as(self)

    @property
    def totals(self) -> list[float]:
        return [answer.total for answer in self.answers]

    @property
    def favourite(self) -> int:
        """The index of the likeliest answer, or 0 if there are none."""
        return max(range(len(self.answers)), key=lambda index: self.answers[index].total, default=0)


class Reordered(NamedTuple):
    """The log-likelihood of each letter, once each option has moved `shift` letters on."""

    shift: int
    totals: Sequence[float]

    @property
    def by_option(self) -> list[float]:
        """The `totals`, put back in the options' published order."""
        return [*self.totals[self.shift :], *self.totals[: self.shift]]


def of_choice(by_choice: Sequence[Likelihood], choice: int | None) -> Likelihood:
    """The likelihood for this choice, or for the first if it is None. A single one stands for every choice."""
    return by_choice[(choice or 0) if len(by_choice) > 1 else 0] if by_choice else UNSCORED
