"""Whether the checkpoint is right more often with the options in their published order. It needs no other model."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from scipy.special import log_softmax
from scipy.stats import binom

from deconiep_lm_eval.stats.findings import Finding
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS
from deconiep_lm_eval.stats.observation import Observation

ORDER = "answers are right in the published order of the options, and wrong in another"
# Of the items that are right in one order alone, the share that may be so in the published one, and the test's level.
# Authors do order options with some sense.
_PROOF, _SUSPICION = (0.6, 1e-3), (0.52, 1e-2)


def right_in_each_order(items: Sequence[Observation]) -> np.ndarray:
    """A row for each item: published, reordered. NaN for one that has no other order.

    A liking for a letter is taken out first, since that letter may also be the one that is most often right.
    """
    found, alike = np.full((len(items), 2), np.nan), defaultdict(list)
    for at, item in enumerate(items):
        if item.reordered and item.gold is not None:
            alike[len(item.answers)].append((at, item.gold, item.reordered))
    for count, group in alike.items():
        places, gold = (np.array([each[column] for each in group]) for column in (0, 1))
        shifts = np.array([reordered.shift for *_, reordered in group])
        totals = [[items[at].checkpoint.totals for at in places], [reordered.totals for *_, reordered in group]]
        letters = log_softmax(np.array(totals).clip(-1e4), axis=2)
        # What a model knows of an item would pass for a liking, if the right letters were not weighed alike.
        moved = np.stack([gold, (gold + shifts) % count])
        weights = 1 / np.bincount(moved.ravel(), minlength=count)[moved]
        picked = (letters - np.average(letters.reshape(-1, count), 0, weights.ravel())).argmax(axis=2)
        found[places] = (picked == moved).T
    return found


def _chance(right: np.ndarray, honest: float) -> float:
    published, reordered = ((right[:, 0] > right[:, 1]).sum(), (right[:, 0] < right[:, 1]).sum())
    return float(binom.sf(published - 1, published + reordered, honest))


def order_matters(items: Sequence[Observation]) -> bool:
    return _chance(right_in_each_order(items), _PROOF[0]) < _PROOF[1]


def order_findings(items: Sequence[Observation], controls: Sequence[Observation], audited: int = 1) -> list[Finding]:
    """For the whole, and for each subject. `audited` tasks share the risk of a false alarm."""
    right, tasks = right_in_each_order(items), np.array([item.task for item in items])
    subjects = sorted(set(tasks)) if len(set(tasks)) > 1 else []
    # Then the published order helps on items that were not leaked, or the controls leaked too.
    controls_too = order_matters(controls)
    findings = []
    for subject in [None, *subjects]:
        own, tests = (right, 1) if subject is None else (right[tasks == subject], len(subjects))
        is_significant = _chance(own, _PROOF[0]) < _PROOF[1] / tests / audited and not controls_too
        if is_significant or _chance(own, _SUSPICION[0]) < _SUSPICION[1] / tests / audited:
            findings.append(Finding(ORDER, is_significant, "order", subject and str(subject)))
    return findings


def least_reordered(items: Sequence[Observation]) -> int | None:
    """About the fewest memorised letters that would raise a suspicion. None if most items have no other order."""
    right = right_in_each_order(items)
    if len(read := right[~np.isnan(right[:, 0])]) < max(MIN_CONTROLS, len(items) / 2):
        return None
    changed, more = int((read[:, 0] != read[:, 1]).sum()), np.arange(1, len(read) + 1)
    seen = binom.sf(changed // 2 + more - 1, changed + more, _SUSPICION[0]) < _SUSPICION[1]
    return round(more[seen][0] * len(items) / len(read)) if seen.any() else None
