"""Scores and their differences, with 95% intervals."""

import math
from typing import NamedTuple

import numpy as np
from scipy.stats import norm
from statsmodels.stats.proportion import proportion_confint

_ALPHA = 0.05
_Z = float(norm.isf(_ALPHA / 2))


class Interval(NamedTuple):
    """An estimate, and its 95% interval."""

    value: float
    low: float
    high: float


class Estimate(NamedTuple):
    """An estimate of a difference of scores, and its standard error."""

    value: float
    error: float

    @classmethod
    def of(cls, value: float, error_terms: np.ndarray, items: float | None = None) -> "Estimate":
        """The estimate whose error is √(Σ term² + (z / items)²). The z keeps Wilson's bound where all items agree."""
        return cls(float(value), math.hypot(float(np.linalg.norm(error_terms)), _Z / (items or len(error_terms))))

    @classmethod
    def mean(cls, differences: np.ndarray, weights: np.ndarray | None = None) -> "Estimate":
        weights = np.full(len(differences), 1 / len(differences)) if weights is None else weights
        value = weighted_mean(differences, weights)
        return cls.of(value, weights * (differences - value), effective_items(weights))

    @property
    def margin(self) -> float:
        """Half the width of the 95% interval."""
        return _Z * self.error

    @property
    def interval(self) -> Interval:
        return Interval(self.value, max(-1, self.value - self.margin), min(1, self.value + self.margin))

    def exceeds(self, tolerance: float, alpha: float) -> bool:
        """Whether a one-sided z-test puts the value above `tolerance`."""
        return bool(self.value - norm.isf(alpha) * self.error > tolerance)


def weighted_mean(values: np.ndarray, weights: np.ndarray | None) -> float:
    """Σ wx / Σ w, scaled so that equal weights give the very float that the harness reports."""
    return float(np.average(values, weights=None if weights is None else weights / weights.min()))


def effective_items(weights: np.ndarray) -> float:
    """Kish's effective sample size, (Σ w)² / Σ w²."""
    return round(float(weights.sum() ** 2 / (weights**2).sum()), 6)


def score_interval(values: np.ndarray, weights: np.ndarray | None = None) -> Interval:
    """The mean with Wilson's interval, which errs on the wide side for scores that lie between 0 and 1."""
    mean, items = weighted_mean(values, weights), len(values) if weights is None else effective_items(weights)
    low, high = map(float, proportion_confint(mean * items, items, _ALPHA, method="wilson"))
    return Interval(mean, min(mean, max(0, low)), max(mean, min(1, high)))  # Rounding could leave the mean outside.
