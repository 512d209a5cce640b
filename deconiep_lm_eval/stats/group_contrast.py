"""Inflation with no controls: checkpoint − reference on all items, minus that on the items that look unmemorised."""

import numpy as np

from deconiep_lm_eval.stats.intervals import Estimate, effective_items
from deconiep_lm_eval.stats.item_scores import Grades
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS
from deconiep_lm_eval.stats.regression import LinearFit

# Where the groups overlap, a higher power takes fewer memorised items for unmemorised ones, and fewer items in all.
# A regression would do without it, but overshoots when the mixture is off, and so raises false alarms.
_POWER = 5


def contrast_by_weighting(grades: Grades, memorised: np.ndarray) -> Estimate | None:
    """The contrast with the unmemorised side weighted by (1 − p)⁵, where p is the probability of being `memorised`.

    Memorised items that look unmemorised can only lower it. None if hardly any item is unmemorised, or none memorised.
    """
    if not memorised.any() or (1 - memorised).sum() < MIN_CONTROLS:
        return None
    weights = grades.weights * (1 - memorised) ** _POWER
    unmemorised = float(np.average(grades.minus_reference, weights=weights))
    return _contrast(grades, unmemorised, weights * (grades.minus_reference - unmemorised) / weights.sum())


def contrast_by_regression(grades: Grades, memorised: np.ndarray) -> Estimate | None:
    """The contrast with `unmemorised_intercept` as the unmemorised side."""
    intercept = unmemorised_intercept(grades.minus_reference, memorised, grades.weights)
    return _contrast(grades, *intercept) if intercept and memorised.any() else None


def unmemorised_intercept(
    differences: np.ndarray, memorised: np.ndarray, weights: np.ndarray | None = None
) -> tuple[float, np.ndarray] | None:
    """a in the regression difference = a + b·P(memorised), and each item's term of its robust error (HC0).

    Memorised items that look unmemorised do not raise it. None if too few items are unmemorised.
    """
    if (1 - memorised).sum() < MIN_CONTROLS:
        return None
    design = np.column_stack([np.ones(len(memorised)), memorised])
    fit = LinearFit.of(design, differences, weights, rcond=1e-15)
    return float(fit.coefficients[0]), fit.sensitivity[0] * (differences - design @ fit.coefficients)


def _contrast(grades: Grades, unmemorised: float, unmemorised_error_terms: np.ndarray) -> Estimate:
    overall = grades.weights @ grades.minus_reference
    error_terms = grades.weights * (grades.minus_reference - overall) - unmemorised_error_terms
    return Estimate.of(overall - unmemorised, error_terms, effective_items(grades.weights))
