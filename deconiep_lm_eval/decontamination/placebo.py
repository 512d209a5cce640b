"""The placebo: δ is forced onto items that did not leak and that nothing trained on. What they lose is skill."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from deconiep_lm_eval.decontamination.corrected_rows import corrected_by, gated
from deconiep_lm_eval.decontamination.corrector import Corrector
from deconiep_lm_eval.decontamination.familiarity import Familiarity
from deconiep_lm_eval.decontamination.graded_rows import GradedRows
from deconiep_lm_eval.decontamination.saved_generator import Provenance
from deconiep_lm_eval.decontamination.unflagged import Unflagged
from deconiep_lm_eval.stats.intervals import Estimate


class Placebo(NamedTuple):
    """Each item's grade under a wide open gate, and what that `lost` it."""

    grades: np.ndarray
    lost: np.ndarray
    weights: np.ndarray
    """How far each stands for the items that get δ: in full for the leaked share, and else as the gate opens on it."""

    @classmethod
    def run(cls, corrector: Corrector, unflagged: Unflagged) -> "Placebo":
        rows = unflagged.placebo
        forced = corrected_by(corrector, rows, is_forced=True).answers
        on_items, by_mistake = _openings(corrector, unflagged.items).mean(), _openings(corrector, rows)
        leaked = (on_items - by_mistake.mean()) / (1 - by_mistake.mean()) if on_items > by_mistake.mean() else 0
        return cls(np.array([each.score for each in forced]), rows.lost_in(forced), leaked + (1 - leaked) * by_mistake)

    @property
    def loss(self) -> Estimate:
        return Estimate.mean(self.lost)

    @property
    def skill_lost(self) -> Estimate:
        """What δ takes off the task's score that is not memory."""
        return Estimate.mean(self.lost * self.weights)

    def expected_loss(self, grades: np.ndarray) -> np.ndarray:
        """The skill that items with these grades under δ have lost. One that is still right has lost none."""
        design = np.column_stack([np.ones(len(self.grades)), self.grades]) * self.weights[:, None] ** 0.5
        intercept, slope = np.linalg.lstsq(design, self.lost * self.weights**0.5)[0]
        return np.asarray(intercept + slope * grades)


def calibrated(provenance: Provenance, corrector: Corrector, unflagged: Unflagged) -> Provenance:
    """With the allowance that gives back the skill which the placebo shows δ to take."""
    placebo, openings, allowance = Placebo.run(corrector, unflagged), _openings(corrector, unflagged.items), 0.0
    flagged, weights = unflagged.items.at([*np.flatnonzero(openings)]), openings[openings > 0] / len(openings)
    answers = corrected_by(corrector, flagged).answers
    lost, error = weights @ placebo.expected_loss(np.array([each.score for each in answers])), placebo.skill_lost.error
    if lost > error:  # A loss that is barely beyond noise is barely given back (James and Stein).
        surprises = [item.surprise for item in corrector.with_targets([gated(row, 1.0) for row in flagged.rows])]
        allowance = allowance_for(lost - error**2 / lost, surprises, flagged.lost_in(answers) / len(openings))
    record = {"items": len(placebo.lost), "loss": placebo.loss.value, "error": placebo.loss.error}
    return dataclasses.replace(provenance, allowance=allowance, placebo=record)


def allowance_for(wanted: float, surprises: Sequence[float], gains: np.ndarray) -> float:
    """The surprise below which the items' plain answers together gain most nearly what is `wanted`.

    It lies midway between two items, where the noise of batching moves neither across.
    """
    known = np.isfinite(surprises)
    levels, level_of = np.unique(np.array(surprises)[known], return_inverse=True)
    if len(levels) < 2:
        return 0.0
    gained = np.cumsum([0, *np.bincount(level_of, gains[known])[:-1]])
    return float([0, *(levels[:-1] + levels[1:]) / 2][np.abs(gained - wanted).argmin()])


def _openings(corrector: Corrector, graded: GradedRows) -> np.ndarray:
    return np.array([corrector.gate.decide(Familiarity.observed(row.observation)) for row in graded.rows])
