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
    def of(cls, value: float, shares: np.ndarray, items: int | None = None) -> "Estimate":
        """`shares` are the items' parts of the error. A few more are imagined, so that items which all agree
        give Wilson's bound and not an interval of no width."""
        return cls(float(value), math.hypot(float(np.linalg.norm(shares)), _Z / (items or len(shares))))

    @classmethod
    def mean(cls, differences: np.ndarray) -> "Estimate":
        return cls.of(differences.mean(), (differences - differences.mean()) / len(differences))

    @property
    def margin(self) -> float:
        """Half the width of the 95% interval."""
        return _Z * self.error

    @property
    def interval(self) -> Interval:
        return Interval(self.value, max(-1, self.value - self.margin), min(1, self.value + self.margin))

    def exceeds(self, tolerance: float, risk: float) -> bool:
        return bool(self.value - norm.isf(risk) * self.error > tolerance)


def score_interval(values: np.ndarray) -> Interval:
    """Wilson's. For scores between 0 and 1 that are not just 0 or 1, it errs on the wide side."""
    mean, pull = float(values.mean()), _Z**2 / len(values)
    centre, reach = mean + pull / 2, math.sqrt(pull * (mean * (1 - mean) + pull / 4))
    low, high = (centre - reach) / (1 + pull), (centre + reach) / (1 + pull)
    return Interval(mean, min(mean, max(0, low)), max(mean, min(1, high)))  # Rounding could leave the mean outside.
