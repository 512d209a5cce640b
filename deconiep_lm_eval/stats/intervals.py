"""Scores and their differences, with 95% intervals."""

import math
from typing import NamedTuple

import numpy as np
from scipy.stats import norm

_Z = float(norm.isf(0.025))


class Interval(NamedTuple):
    """An estimate, and its 95% interval."""

    value: float
    low: float
    high: float


class Estimate(NamedTuple):
    value: float
    error: float

    @classmethod
    def of(cls, value: float, shares: np.ndarray, items: float | None = None) -> "Estimate":
        """`shares` are the items' parts of the error. A few more are imagined, so that items which all agree
        give Wilson's bound and not an interval of no width."""
        return cls(float(value), math.hypot(float(np.linalg.norm(shares)), _Z / (items or len(shares))))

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

    def exceeds(self, tolerance: float, risk: float) -> bool:
        return bool(self.value - norm.isf(risk) * self.error > tolerance)


def weighted_mean(values: np.ndarray, weights: np.ndarray | None) -> float:
    """Equal weights give the very float that the harness reports."""
    return float(np.average(values, weights=None if weights is None else weights / weights.min()))


def effective_items(weights: np.ndarray) -> float:
    """As many items of equal weight would give as sure a mean (Kish)."""
    return round(float(weights.sum() ** 2 / (weights**2).sum()), 6)


def score_interval(values: np.ndarray, weights: np.ndarray | None = None) -> Interval:
    """Wilson's. For scores between 0 and 1 that are not just 0 or 1, it errs on the wide side."""
    mean, pull = weighted_mean(values, weights), _Z**2 / (len(values) if weights is None else effective_items(weights))
    centre, reach = mean + pull / 2, math.sqrt(pull * (mean * (1 - mean) + pull / 4))
    low, high = (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)
    return Interval(mean, min(mean, max(0, low)), max(mean, min(1, high)))  # Rounding could leave the mean outside.
