"""Estimators of the inflation: by the items against their controls, and by memorised items against the others."""

import numpy as np

from deconiep_lm_eval.stats.control_tests import ControlTests
from deconiep_lm_eval.stats.intervals import Estimate, effective_items
from deconiep_lm_eval.stats.item_scores import Grades
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS
from deconiep_lm_eval.stats.regression import LinearFit
from deconiep_lm_eval.stats.residuals import design_matrix

# Where the groups overlap, a higher power takes fewer memorised items for unmemorised ones, and fewer items in all.
# A regression would do without it, but overshoots when the mixture is off, and so raises false alarms.
_POWER = 5


def items_minus_controls(
    tests: ControlTests, items: Grades, controls: Grades, within: tuple[np.ndarray, ...] | None = None
) -> Estimate:
    """Σ wᵢ rᵢ over the items, minus that over the controls. r is a score's residual from the controls' regression.

    `within` is a mask for each side. Only their terms are then summed, which is far more precise where they are few.
    """
    item_subjects, control_subjects = tests.subjects
    count = control_subjects.max() + 1
    designs = [
        design_matrix(np.column_stack([np.nan_to_num(table[:, 1:]), grades.reference]), subjects, count)
        for table, grades, subjects in zip(tests.tables["margin"], (items, controls), tests.subjects, strict=True)
    ]
    fit = LinearFit.of(designs[1], controls.plain, weights=control_subjects >= 0)
    residuals = [items.plain - designs[0] @ fit.coefficients, controls.plain - designs[1] @ fit.coefficients]
    # A subject's controls weigh as its items do.
    sizes = np.bincount(control_subjects + 1, minlength=count + 1).clip(1)
    per_control = np.bincount(item_subjects + 1, items.weights, count + 1) / sizes
    weights = [items.weights * (item_subjects >= 0), per_control[control_subjects + 1] * (control_subjects >= 0)]
    masked = [weight * mask for weight, mask in zip(weights, within or (1, 1), strict=True)]
    sums = masked[0] @ residuals[0], masked[1] @ residuals[1]
    # A control adds error by its score, and through the fit. Its residual is scaled by its leverage (HC2).
    through_fit = (masked[0] @ designs[0] - masked[1] @ designs[1]) @ fit.sensitivity
    error_terms = [
        masked[0] * residuals[0] - weights[0] * sums[0],
        (masked[1] + through_fit) * residuals[1] / np.sqrt(1 - fit.leverages.clip(0, 0.9)) - weights[1] * sums[1],
    ]
    return Estimate.of(sums[0] - sums[1], np.concatenate(error_terms), effective_items(items.weights))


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
