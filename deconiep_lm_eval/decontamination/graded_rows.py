"""Scored rows of a benchmark or of its controls, with the grade of each answer."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deconiep_lm_eval.backends.item_scoring import ModelScores, ScoredItem
from deconiep_lm_eval.harness.grading import Responses, item_scores
from deconiep_lm_eval.harness.items import Question


class GradedAnswer(NamedTuple):
    score: float
    answer: str


class GradedRows(NamedTuple):
    """Rows, with the checkpoint's plain responses and their grades on `metric`."""

    rows: list[ScoredItem]
    responses: list[Responses]
    metric: str
    plain: list[GradedAnswer]

    @classmethod
    def of(cls, rows: list[ScoredItem], model: ModelScores, metric: str | None) -> "GradedRows":
        responses = [model.responses[row.item] for row in rows]
        return cls(rows, responses, *graded_answers([row.question for row in rows], responses, metric))

    def at(self, places: Sequence[int]) -> "GradedRows":
        rows, responses, metric, plain = self
        return GradedRows([rows[i] for i in places], [responses[i] for i in places], metric, [plain[i] for i in places])

    def lost_in(self, answers: Sequence[GradedAnswer]) -> np.ndarray:
        """Each row's plain grade, less that of its other answer."""
        return np.array([plain.score - other.score for plain, other in zip(self.plain, answers, strict=True)])

    @property
    def is_of_probabilities(self) -> bool:
        """Whether the metric grades how likely the choices are, as `truthfulqa_mc2` does, and not which one wins."""
        return any(0 < each.score < 1 for row, each in zip(self.rows, self.plain, strict=True) if row.has_choices)


def graded_answers(
    questions: Sequence[Question], responses: Sequence[Responses], metric: str | None
) -> tuple[str, list[GradedAnswer]]:
    """The metric as `name,filter`, and each question's score on it, with the text of its answer."""
    metric, scores = item_scores(questions, responses, metric)
    answers = (_answer(*each, metric.startswith("acc_norm,")) for each in zip(questions, responses, strict=True))
    return metric, list(map(GradedAnswer, scores, answers))


def _answer(question: Question, responses: Responses, by_length: bool) -> str:
    first = responses[0][0]
    if isinstance(first, str):
        return first
    if len(choices := question.item.choices()[: len(responses)]) < 2:
        return f"log-likelihood {first[0]:.1f}"
    totals = [samples[0][0] / (len(text) or 1) ** by_length for samples, text in zip(responses, choices, strict=False)]
    return choices[int(np.argmax(totals))]
