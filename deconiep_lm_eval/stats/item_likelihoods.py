"""A model's log-likelihoods of one item, as numbers that any engine can give."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from deconiep_lm_eval.stats.likelihood import UNSCORED, Likelihood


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
        return _chosen(self.questions, chooser)

    def closing_as(self, chooser: "ItemLikelihoods") -> Likelihood:
        return _chosen(self.closings, chooser)

    @property
    def question(self) -> Likelihood:
        return self.question_as(self)

    @property
    def totals(self) -> list[float]:
        return [answer.total for answer in self.answers]

    @property
    def favourite(self) -> int:
        """The index of the likeliest answer."""
        return max(range(len(self.answers)), key=lambda index: self.answers[index].total)


class Reordered(NamedTuple):
    """The log-likelihood of each letter, once each option has moved `shift` letters on."""

    shift: int
    totals: Sequence[float]

    @property
    def by_option(self) -> list[float]:
        """The `totals`, put back in the options' published order."""
        return [*self.totals[self.shift :], *self.totals[: self.shift]]


def _chosen(by_choice: Sequence[Likelihood], chooser: ItemLikelihoods) -> Likelihood:
    return by_choice[chooser.favourite if len(by_choice) > 1 else 0] if by_choice else UNSCORED
