"""What a model makes of an item, as numbers that any engine can give."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from deconiep_lm_eval.stats.likelihood import UNSCORED, Likelihood


class ItemLikelihoods(NamedTuple):
    """Of an item's question or questions, and of each of its answers."""

    questions: list[Likelihood]
    answers: list[Likelihood]
    closings: Sequence[Likelihood] = ()
    """For each question, its last paragraph alone. It is unread where the question has only one."""

    @classmethod
    def from_record(cls, record: Sequence[Any]) -> "ItemLikelihoods":
        """From what JSON makes of one."""
        return cls(*([Likelihood(*each) for each in part] for part in record))

    def question_as(self, chooser: "ItemLikelihoods") -> Likelihood:
        """Where each choice makes another question, that of the `chooser`'s favourite."""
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
        return max(range(len(self.answers)), key=lambda index: self.answers[index].total)


def _chosen(each: Sequence[Likelihood], chooser: ItemLikelihoods) -> Likelihood:
    return each[chooser.favourite if len(each) > 1 else 0] if each else UNSCORED
