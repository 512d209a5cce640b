"""How far the items' score lies above that which the controls lead one to expect."""

import numpy as np

from deconiep_lm_eval.stats.control_tests import ControlTests
from deconiep_lm_eval.stats.intervals import Estimate, effective_items
from deconiep_lm_eval.stats.residuals import design_of
from deconiep_lm_eval.stats.scores import Scores


def control_gap(
    comparison: ControlTests, items: Scores, controls: Scores, within: tuple[np.ndarray, ...] | None = None
) -> Estimate:
    """With `within`, only the part of the gap that those items and controls make: where few do, it is far surer."""
    own, other = comparison.subjects
    count, designs = other.max() + 1, []
    for table, scores, subjects in zip(comparison.tables["margin"], (items, controls), (own, other), strict=True):
        designs.append(design_of(np.column_stack([np.nan_to_num(table[:, 1:]), scores.reference]), subjects, count))
    solver = np.linalg.pinv(designs[1] * (other >= 0)[:, None], 1e-6)
    line = solver @ controls.plain
    beyond = [scores.plain - design @ line for scores, design in zip((items, controls), designs, strict=True)]
    # A subject's controls weigh as its items do.
    of_subject = np.bincount(own + 1, items.weights, count + 1) / np.bincount(other + 1, minlength=count + 1).clip(1)
    weights = [items.weights * (own >= 0), of_subject[other + 1] * (other >= 0)]
    kept = [weight * region for weight, region in zip(weights, within or (1, 1), strict=True)]
    parts = [weight @ values for weight, values in zip(kept, beyond, strict=True)]
    # A control errs by its own score, and through the line.
    through_line = (kept[0] @ designs[0] - kept[1] @ designs[1]) @ solver
    leverage = np.einsum("ij,ji->i", designs[1], solver).clip(0, 0.9)
    errors = [
        kept[0] * beyond[0] - weights[0] * parts[0],
        (kept[1] + through_line) * beyond[1] / np.sqrt(1 - leverage) - weights[1] * parts[1],
    ]
    return Estimate.of(parts[0] - parts[1], np.concatenate(errors), effective_items(items.weights))
