"""The items that the training data holds, against those that it does not, which are controls from the benchmark."""

from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import NamedTuple

import numpy as np

from deconiep_lm_eval.stats import thresholds
from deconiep_lm_eval.stats.findings import Validity
from deconiep_lm_eval.stats.intervals import Estimate, Interval
from deconiep_lm_eval.stats.item_scores import ControlSet, Exposure, ItemScores
from deconiep_lm_eval.stats.memorisation import MemorisationTests

# The most that a grade from 0 to 1 can vary.
_MOST_VARIANCE = 0.25


class DataGrounds(NamedTuple):
    """All that the verdict takes from the training data."""

    share: float
    """Of the benchmark, what the data holds."""
    gain: Interval | None
    """What those items score beyond what unseen ones do. None if there are no unseen ones to tell."""
    most_gain: float
    """The most that they, and any items that could not be searched for, may add to the score."""
    is_complete: bool


@dataclass(frozen=True)
class DataTest:
    scores: ItemScores
    exposure: Exposure
    tasks_audited: int
    gap_to_controls: Estimate | None
    """Of usable ones. It measures the gain where the data leaves too few items."""

    @cached_property
    def validity(self) -> Validity:
        """Whether the unmatched items look unseen, and like the matched ones."""
        scores, matched = self.scores, self.exposure.matched
        held, others = ([*compress(scores.items, side)] for side in (matched, ~matched))
        if len(others) < thresholds.LEAST_SUBJECT_CONTROLS:
            return "too few"
        against = scores.same_family, self.tasks_audited, scores.is_noised_copy
        if MemorisationTests(others, scores.controls, *against).findings:
            return "seen"
        if min(len(held), len(others)) < thresholds.LEAST_CONTROLS:
            return "usable"
        (comparison,) = MemorisationTests(held, [ControlSet("", others)], *against).comparisons
        # A subject with too few unmatched items widens the gain's interval, and so need not void it.
        return "usable" if comparison.validity == "too few" else comparison.validity

    @cached_property
    def residuals(self) -> np.ndarray:
        """Each item's grade, less what the unmatched items of its subject, and the reference's grade, predict."""
        grades, others = self.scores.grades, ~self.exposure.matched
        means = [self._subject_means(each) for each in (grades.plain, grades.reference)]
        plain, reference = grades.plain - means[0], grades.reference - means[1]
        slope = plain[others] @ reference[others] / (reference[others] @ reference[others] + 1)
        return np.asarray(plain - max(0.0, slope) * reference)

    @cached_property
    def gain(self) -> Interval | None:
        """Σ w·r over the matched items. Its error is how far chance would have moved them, had they been unseen."""
        grades, matched = self.scores.grades, self.exposure.matched
        if not matched.any():
            return Interval(0.0, 0.0, 0.0)
        found = self.gap_to_controls if self.validity == "too few" else None
        if self.validity == "usable":
            found = Estimate(self.gain_of(matched), self._error)
        if not found:
            return None
        most = float(grades.weights @ (grades.plain * matched))
        return Interval(*(min(most, max(0.0, each)) for each in (found.value, *found.interval[1:])))

    def gain_of(self, items: np.ndarray) -> float:
        return float(self.scores.grades.weights @ (self.residuals * items))

    @property
    def grounds(self) -> DataGrounds:
        (matched, unsearched, is_complete), grades = self.exposure, self.scores.grades
        of_matched = self.gain.high if self.gain else grades.weights @ (grades.plain * matched)
        most = of_matched + grades.weights @ (grades.plain * (unsearched & ~matched))
        return DataGrounds(float(grades.weights @ matched), self.gain, float(most), is_complete)

    @cached_property
    def _subjects(self) -> tuple[np.ndarray, np.ndarray]:
        """Each item's subject, and each subject's number of unmatched items, or 0 if those are too few to go by."""
        subjects = np.unique([item.task for item in self.scores.items], return_inverse=True)[1]
        counts = np.bincount(subjects, ~self.exposure.matched)
        return subjects, counts * (counts >= thresholds.LEAST_SUBJECT_CONTROLS)

    def _subject_means(self, values: np.ndarray) -> np.ndarray:
        (subjects, counts), others = self._subjects, ~self.exposure.matched
        means = np.bincount(subjects, values * others) / counts.clip(1)
        return np.where(counts > 0, means, values[others].mean())[subjects]

    @property
    def _error(self) -> float:
        (subjects, counts), matched = self._subjects, self.exposure.matched
        weights, others = self.scores.grades.weights * matched, self.residuals[~matched]
        # Four more items that vary in full, as Agresti and Coull add them, for a few that all score alike.
        variance = (others @ others + 4 * _MOST_VARIANCE) / (len(others) + 4)
        means = self._subject_means(self.scores.grades.plain)[np.unique(subjects, return_index=True)[1]][counts > 0]
        between_subjects = (means.var() * len(means) + _MOST_VARIANCE) / len(means) if len(means) else _MOST_VARIANCE
        of_means = np.where(counts > 0, variance / counts.clip(1), between_subjects)
        return float(np.sqrt(variance * weights @ weights + of_means @ np.bincount(subjects, weights) ** 2))
