"""Whether the checkpoint is right more often with the options in their published order. It needs no other model."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax
from scipy.stats import binom

from deconiep_lm_eval.stats.findings import Finding, Pattern
from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS

ORDER = Pattern("published_order")
_STRICT_ALPHA, _LENIENT_ALPHA = 1e-3, 1e-2
# Of the items that are right in one order alone, the published order's share under the null hypothesis.
# It is over a half, since authors do order options with some sense.
_STRICT_NULL, _LENIENT_NULL = 0.6, 0.52


def right_in_each_order(items: Sequence[Observation]) -> np.ndarray:
    """For each item, whether it is right in the published order and in the other. NaN if it has no other.

    The model's bias for a letter is taken out first, since that letter may also be the one that is most often right.
    """
    right, by_option_count = np.full((len(items), 2), np.nan), defaultdict(list)
    for row, item in enumerate(items):
        if item.reordered and item.gold is not None:
            by_option_count[len(item.answers)].append((row, item.gold, item.checkpoint.totals, *item.reordered))
    for count, group in by_option_count.items():
        rows, gold, published, shifts, reordered = map(np.array, zip(*group, strict=True))
        letters = log_softmax(np.stack([published, reordered]).clip(-1e4), axis=2)
        # What a model knows of an item would pass for a bias, if the right letters were not weighed alike.
        right_letters = np.stack([gold, (gold + shifts) % count])
        weights = 1 / np.bincount(right_letters.ravel(), minlength=count)[right_letters]
        bias = np.average(letters.reshape(-1, count), 0, weights.ravel())
        right[rows] = ((letters - bias).argmax(axis=2) == right_letters).T
    return right


def _p_value(right: np.ndarray, null_share: float) -> float:
    """McNemar's exact test: P(Binomial(b + c, null_share) ≥ b), with b right only as published and c only reordered."""
    published, reordered = (right[:, 0] > right[:, 1]).sum(), (right[:, 0] < right[:, 1]).sum()
    return float(binom.sf(published - 1, published + reordered, null_share))


def order_matters(items: Sequence[Observation]) -> bool:
    return _p_value(right_in_each_order(items), _STRICT_NULL) < _STRICT_ALPHA


def order_findings(items: Sequence[Observation], controls: Sequence[Observation], tasks: int = 1) -> list[Finding]:
    """The findings for the whole and for each subject, where so many `tasks` share alpha."""
    right, subject_of = right_in_each_order(items), np.array([item.task for item in items])
    subjects = sorted(set(subject_of)) if len(set(subject_of)) > 1 else []
    # Then the published order helps on items that were not leaked, or the controls leaked too.
    controls_too = order_matters(controls)
    findings = []
    for subject in [None, *subjects]:
        rows, tests = (right, 1) if subject is None else (right[subject_of == subject], len(subjects))
        is_significant = _p_value(rows, _STRICT_NULL) < _STRICT_ALPHA / tests / tasks and not controls_too
        if is_significant or _p_value(rows, _LENIENT_NULL) < _LENIENT_ALPHA / tests / tasks:
            findings.append(Finding(ORDER, is_significant, "order", subject and str(subject)))
    return findings


def least_reordered(items: Sequence[Observation]) -> int | None:
    """About the fewest memorised letters that would make a finding. None if most items have no other order."""
    right = right_in_each_order(items)
    if len(scored := right[~np.isnan(right[:, 0])]) < max(MIN_CONTROLS, len(items) / 2):
        return None
    changed, memorised = int((scored[:, 0] != scored[:, 1]).sum()), np.arange(1, len(scored) + 1)
    detected = binom.sf(changed // 2 + memorised - 1, changed + memorised, _LENIENT_NULL) < _LENIENT_ALPHA
    return round(memorised[detected][0] * len(items) / len(scored)) if detected.any() else None
