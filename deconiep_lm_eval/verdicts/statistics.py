"""Estimates of inflation, each with the spread that its interval comes from."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import norm

from deconiep_lm_eval.detection.groups import MIN_CONTROLS, honest_lead

_Z = float(norm.isf(0.025))
# Where the groups overlap, a higher power takes fewer memorised items for controls, and fewer controls in all.
# A line through the items would do without it, but overshoots when the mixture is off, and so raises false alarms.
_CONTROL_POWER = 5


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


@dataclass(frozen=True)
class Sample:
    """One value for each item. `probability` is that of being memorised."""

    plain: np.ndarray
    decontaminated: np.ndarray
    reference: np.ndarray
    probability: np.ndarray
    uncorrected: np.ndarray

    @property
    def drop(self) -> Estimate:
        """What δ took away."""
        return Estimate.mean(self.plain - self.decontaminated)

    @property
    def drop_if_all_corrected(self) -> Estimate:
        """An item that δ failed on counts as the reference answers it."""
        return Estimate.mean(self.plain - np.where(self.uncorrected, self.reference, self.decontaminated))

    @property
    def beyond_halfway(self) -> Estimate:
        """How far the decontaminated score lies above the middle between the reference's and a perfect one."""
        return Estimate.mean(self.decontaminated - (1 + self.reference) / 2)

    @property
    def second_opinion(self) -> Estimate | None:
        """The checkpoint's lead over the reference, less its lead on the items that look least memorised.

        No δ enters it, and memorised items that look innocent can only lower it. None if next to no item is
        unmemorised, or none is memorised.
        """
        if not self.probability.any() or (1 - self.probability).sum() < MIN_CONTROLS:
            return None
        weights = (1 - self.probability) ** _CONTROL_POWER
        lead = float(np.average(self._leads, weights=weights))
        return self._beyond(lead, weights * (self._leads - lead) / weights.sum())

    @property
    def inflation(self) -> Interval:
        """The drop's paired interval, widened to hold those of the estimates without δ. Each can be biased."""
        estimates = [self.drop]
        if (second := self.second_opinion) and (line := honest_lead(self._leads, self.probability)):
            estimates += [second, self._beyond(*line)]
        intervals = [estimate.interval for estimate in estimates]
        return Interval(self.drop.value, min(each.low for each in intervals), max(each.high for each in intervals))

    @property
    def _leads(self) -> np.ndarray:
        return self.plain - self.reference

    def _beyond(self, honest: float, shares: np.ndarray) -> Estimate:
        leads = self._leads
        return Estimate.of(leads.mean() - honest, (leads - leads.mean()) / len(leads) - shares)
