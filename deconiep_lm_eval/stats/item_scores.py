"""The input of the `test` step: the models' scores of a task's items and controls, with no text."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deconiep_lm_eval.stats.intervals import Estimate, weighted_mean
from deconiep_lm_eval.stats.observation import Observation


@dataclass(frozen=True)
class Grades:
    """Each item's score on the task's metric by each model, and its share of the mean. A missing reference gets 0."""

    plain: np.ndarray
    reference: np.ndarray
    weights: np.ndarray

    @classmethod
    def unweighted(cls, plain: np.ndarray, reference: np.ndarray) -> "Grades":
        return cls(plain, reference, np.full(len(plain), 1 / max(1, len(plain))))

    @property
    def mean(self) -> float:
        return weighted_mean(self.plain, self.weights)

    @property
    def minus_reference(self) -> np.ndarray:
        return self.plain - self.reference

    @property
    def mean_minus_reference(self) -> Estimate:
        return Estimate.mean(self.minus_reference, self.weights)


@dataclass(frozen=True)
class ItemScores:
    """The log-likelihoods and grades of a task's distinct items and of its controls."""

    items: Sequence[Observation]
    controls: Sequence[Observation]
    grades: Grades
    control_grades: Grades
    own_base: bool
    """Whether the reference is taken for the checkpoint as it was before some further training."""
