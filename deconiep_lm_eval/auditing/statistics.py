"""Estimates of inflation, each with the spread that its interval comes from."""

from dataclasses import dataclass

import numpy as np

from deconiep_lm_eval.detection.mixture import MIN_CONTROLS, honest_lead
from deconiep_lm_eval.evaluation.intervals import Estimate, Interval, effective_items

# Where the groups overlap, a higher power takes fewer memorised items for controls, and fewer controls in all.
# A line through the items would do without it, but overshoots when the mixture is off, and so raises false alarms.
_CONTROL_POWER = 5


@dataclass(frozen=True)
class Sample:
    """One value for each distinct item. `probability` is that of being memorised, and `shares` are of the score."""

    plain: np.ndarray
    decontaminated: np.ndarray
    reference: np.ndarray
    probability: np.ndarray
    uncorrected: np.ndarray
    shares: np.ndarray | None = None

    @property
    def weights(self) -> np.ndarray:
        return np.full(len(self.plain), 1 / len(self.plain)) if self.shares is None else self.shares

    @property
    def drop(self) -> Estimate:
        """What δ took away."""
        return Estimate.mean(self.plain - self.decontaminated, self.weights)

    @property
    def drop_if_all_corrected(self) -> Estimate:
        """An item that δ failed on counts as the reference answers it."""
        return Estimate.mean(self.plain - np.where(self.uncorrected, self.reference, self.decontaminated), self.weights)

    @property
    def beyond_halfway(self) -> Estimate:
        """How far the decontaminated score lies above the middle between the reference's and a perfect one."""
        return Estimate.mean(self.decontaminated - (1 + self.reference) / 2, self.weights)

    @property
    def second_opinion(self) -> Estimate | None:
        """The checkpoint's lead over the reference, less its lead on the items that look least memorised.

        No δ enters it, and memorised items that look innocent can only lower it. None if next to no item is
        unmemorised, or none is memorised.
        """
        if not self.probability.any() or (1 - self.probability).sum() < MIN_CONTROLS:
            return None
        weights = self.weights * (1 - self.probability) ** _CONTROL_POWER
        lead = float(np.average(self._leads, weights=weights))
        return self._beyond(lead, weights * (self._leads - lead) / weights.sum())

    @property
    def inflation(self) -> Interval:
        """The drop's paired interval, widened to hold those of the estimates without δ. Each can be biased."""
        estimates = [self.drop]
        if (second := self.second_opinion) and (line := honest_lead(self._leads, self.probability, self.weights)):
            estimates += [second, self._beyond(*line)]
        intervals = [estimate.interval for estimate in estimates]
        return Interval(self.drop.value, min(each.low for each in intervals), max(each.high for each in intervals))

    @property
    def _leads(self) -> np.ndarray:
        return self.plain - self.reference

    def _beyond(self, honest: float, shares: np.ndarray) -> Estimate:
        lead = self.weights @ self._leads
        return Estimate.of(lead - honest, self.weights * (self._leads - lead) - shares, effective_items(self.weights))
