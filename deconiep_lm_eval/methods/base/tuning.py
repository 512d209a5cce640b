"""Choosing a method's settings on the auxiliary items. A rival is told which of them leaked, and sees the twin."""

import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, TypeVar

import numpy as np

from deconiep_lm_eval.decontamination.training.run import TrainingRun
from deconiep_lm_eval.harness.grading import Graded, graded_with, score_array
from deconiep_lm_eval.harness.items import Question
from deconiep_lm_eval.methods.base.checkpoint import Checkpoint

log = logging.getLogger(__name__)


class Candidate(Protocol):
    """A method, with some settings to try."""

    def scores(self, checkpoint: Checkpoint, questions: Sequence[Question]) -> list[Graded]: ...

    @property
    def summary(self) -> dict[str, Any]: ...


M = TypeVar("M", bound=Candidate)


@dataclass(frozen=True)
class Tuning:
    """What a method may choose its settings with. `run` would train a generator on the `questions`, and `folder`
    is the method's own."""

    checkpoint: Checkpoint
    twin: Checkpoint
    run: TrainingRun
    questions: list[Question]
    leaked: np.ndarray
    folder: Path

    def only_leaked(self, most: int | None = None) -> "Tuning":
        questions = [question for question, leaked in zip(self.questions, self.leaked, strict=True) if leaked][:most]
        return dataclasses.replace(self, questions=questions, leaked=np.ones(len(questions), dtype=bool))

    def gaps(self, methods: Sequence[Candidate]) -> list[np.ndarray]:
        """Each item's score under each method, less the twin's."""
        target = score_array(graded_with(self.twin.plain, self.questions))
        return [score_array(method.scores(self.checkpoint, self.questions)) - target for method in methods]

    def best(self, candidates: Sequence[M]) -> M:
        """The first with the least sum of two RCs: on the leaked items and on the others (paper, Equation 2)."""
        if len(candidates) == 1:
            return candidates[0]
        groups = [group for group in (self.leaked, ~self.leaked) if group.any()]
        distances = [round(sum(abs(gaps[group].mean()) for group in groups), 9) for gaps in self.gaps(candidates)]
        for candidate, distance in zip(candidates, distances, strict=True):
            log.info(f"{candidate.summary}: {distance:.3f} from the twin")
        return candidates[int(np.argmin(distances))]
