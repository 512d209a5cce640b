"""Choosing a method's settings on the auxiliary items. A rival is told which of them leaked, and sees the twin."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from deconiep_lm_eval.mitigation.grading import Graded, graded_with
from deconiep_lm_eval.mitigation.host import Host
from deconiep_lm_eval.mitigation.method import Method
from deconiep_lm_eval.training.job import Job
from deconiep_lm_eval.training.survey import Question

log = logging.getLogger(__name__)

M = TypeVar("M", bound=Method)


def score_array(graded: Sequence[Graded]) -> np.ndarray:
    """NaN for a dropped item."""
    return np.array([each.score for each in graded], dtype=float)


@dataclass(frozen=True)
class Tuning:
    """`job` would train a generator on the `questions`. `folder` is the method's own."""

    host: Host
    twin: Host
    job: Job
    questions: list[Question]
    leaked: np.ndarray
    folder: Path

    def only_leaked(self, most: int | None = None) -> "Tuning":
        questions = [question for question, leaked in zip(self.questions, self.leaked, strict=True) if leaked][:most]
        return dataclasses.replace(self, questions=questions, leaked=np.ones(len(questions), dtype=bool))

    def gaps(self, methods: Sequence[Method]) -> list[np.ndarray]:
        """Each item's score under each method, less the twin's."""
        target = score_array(graded_with(self.twin.plain, self.questions))
        return [score_array(method.scores(self.host, self.questions)) - target for method in methods]

    def best(self, candidates: Sequence[M]) -> M:
        """The first with the least sum of two RCs: on the leaked items and on the others (paper, Equation 2)."""
        if len(candidates) == 1:
            return candidates[0]
        groups = [group for group in (self.leaked, ~self.leaked) if group.any()]
        distances = [round(sum(abs(gaps[group].mean()) for group in groups), 9) for gaps in self.gaps(candidates)]
        for candidate, distance in zip(candidates, distances, strict=True):
            log.info(f"{candidate.name} {candidate.summary}: {distance:.3f} from the twin")
        return candidates[int(np.argmin(distances))]
