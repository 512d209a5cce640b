"""What a model makes of an item, as numbers that any engine can give."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from deconiep_lm_eval.scoring.likelihood import Likelihood


class Reading(NamedTuple):
    """Of an item's question, and of each of its answers."""

    question: Likelihood
    answers: list[Likelihood]

    @classmethod
    def from_record(cls, record: Sequence[Any]) -> "Reading":
        """From what JSON makes of one."""
        return cls(Likelihood(*record[0]), [Likelihood(*answer) for answer in record[1]])

    @property
    def totals(self) -> list[float]:
        return [answer.total for answer in self.answers]

    @property
    def favourite(self) -> int:
        return max(range(len(self.answers)), key=lambda index: self.answers[index].total)
