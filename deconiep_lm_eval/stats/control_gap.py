"""The items' score minus the controls', adjusted for how hard each is."""

import numpy as np

from deconiep_lm_eval.stats.control_tests import ControlTests
from deconiep_lm_eval.stats.intervals import Estimate, effective_items
from deconiep_lm_eval.stats.item_scores import Grades
from deconiep_lm_eval.stats.regression import LinearFit
from deconiep_lm_eval.stats.residuals import design_matrix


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
