"""The plain scores that a verdict rests on."""

from dataclasses import dataclass

import numpy as np

from deconiep_lm_eval.stats.intervals import Estimate, weighted_mean


@dataclass(frozen=True)
class Scores:
    """One for each distinct item. `weights` are their shares of the score. With no reference, its scores are 0."""

    plain: np.ndarray
    reference: np.ndarray
    weights: np.ndarray

    @classmethod
    def alike(cls, plain: np.ndarray, reference: np.ndarray) -> "Scores":
        return cls(plain, reference, np.full(len(plain), 1 / max(1, len(plain))))

    @property
    def mean(self) -> float:
        return weighted_mean(self.plain, self.weights)

    @property
    def leads(self) -> np.ndarray:
        return self.plain - self.reference

    @property
    def lead(self) -> Estimate:
        return Estimate.mean(self.leads, self.weights)
