"""The inflation: the score, less what unseen items lead one to expect. Its interval is the bootstrap's."""

import math
from collections.abc import Callable
from itertools import pairwise

import numpy as np

from deconiep_lm_eval.stats import thresholds
from deconiep_lm_eval.stats.by_heart_test import Groups
from deconiep_lm_eval.stats.control_test import ControlTest
from deconiep_lm_eval.stats.intervals import Estimate, effective_items
from deconiep_lm_eval.stats.item_scores import Grades
from deconiep_lm_eval.stats.order_test import OrderTest
from deconiep_lm_eval.stats.rank_tests import cuts_of, mann_whitney_p_value

_RESAMPLES = 400


def _bootstrapped(statistic: Callable[[np.ndarray], float], rows: int, grades: Grades) -> Estimate:
    """A statistic of a weight for each row, and its standard error over random weights (Rubin's bootstrap)."""
    rng = np.random.default_rng(0)
    resampled = np.array([statistic(rng.exponential(size=rows)) for _ in range(_RESAMPLES)])
    return Estimate.of(statistic(np.ones(rows)), resampled.std(keepdims=True), effective_items(grades.weights))


def against_controls(test: ControlTest, grades: Grades, of_controls: np.ndarray, cut: float = -math.inf) -> Estimate:
    """Σ w·r over the items whose score is above `cut`, less π₀ Σ v·r over such controls.

    r is a grade less the mean of its subject's controls, and a subject's controls weigh v as its items weigh w. π₀ is
    the share of the items that is unseen, as those below the cut show it. With no cut, this is the gap to the controls.
    No reference has a part in it.
    """
    covered = test.subjects >= 0
    subjects, is_control = test.subjects[covered], test.is_control[covered]
    plain = np.concatenate([grades.plain, of_controls])[covered]
    weights = np.concatenate([grades.weights, np.ones(len(of_controls))])[covered]
    above = test.scores[covered] > cut if math.isfinite(cut) else np.ones(len(plain), bool)

    def statistic(resample: np.ndarray) -> float:
        w, v = (weights * resample[covered] * side for side in (~is_control, is_control))
        w *= weights[~is_control].sum() / w.sum()
        v /= np.bincount(subjects, v)[subjects]
        residuals = (plain - np.bincount(subjects, v * plain)[subjects]) * above
        v *= np.bincount(subjects, w)[subjects]
        unseen = min(1.0, w @ ~above / (v @ ~above)) if (v @ ~above) else 0.0
        return float(w @ residuals - unseen * v @ residuals)

    return _bootstrapped(statistic, len(covered), grades)


def cut_of(test: ControlTest, grades: Grades, of_controls: np.ndarray) -> float:
    """A score under which the items are like the controls, in scores and in grades. Those add noise and no inflation.

    It is one step below the highest such cut, for the leaked items that are too few to show.
    """
    plain, cuts = np.concatenate([grades.plain, of_controls]), [*cuts_of(test.sides()[1]), -math.inf]
    for cut, lower in pairwise(cuts):
        rest = [(test.scores <= cut) & (test.subjects >= 0) & side for side in (~test.is_control, test.is_control)]
        if all(mann_whitney_p_value(v[rest[0]], v[rest[1]]) > thresholds.REST_ALIKE for v in (test.scores, plain)):
            return float(lower)
    return -math.inf


def against_other_items(groups: Groups, grades: Grades) -> Estimate:
    """The score, less that which the items that are not known by heart lead one to expect.

    With p the probability of being known, that is a regression on p and the reference's grade, taken at p = 0. But a
    right answer has familiar wording for that very reason, so there the lead over the reference is weighted by 1 − p.
    """
    known = ~np.isnan(groups.probabilities)
    memorised, plain, reference = groups.probabilities[known], grades.plain[known], grades.reference[known]
    design = np.column_stack([memorised, reference, np.ones(len(plain))])

    def statistic(resample: np.ndarray) -> float:
        weights = (grades.weights * resample)[known]
        if groups.measure == "wording":
            means = [np.average(plain - reference, weights=each) for each in (weights, weights * (1 - memorised))]
            return float(means[0] - means[1])
        slope = np.linalg.lstsq(design * weights[:, None] ** 0.5, plain * weights**0.5)[0][0]
        return float(slope * np.average(memorised, weights=weights))

    return _bootstrapped(statistic, len(known), grades)


def against_other_order(test: OrderTest, grades: Grades) -> Estimate:
    """p − r / (1 − p + r), of the accuracy p in the published order and r in the other.

    A share p − r of the items is known by its letter, and is wrong in the other order. The rest show the clean score.
    """
    known = ~np.isnan(test.margins[:, 0])

    def statistic(resample: np.ndarray) -> float:
        published, reordered = np.average(test.margins[known] > 0, 0, (grades.weights * resample)[known])
        return float(published - (reordered and reordered / (1 - published + reordered)))

    return _bootstrapped(statistic, len(known), grades)
