"""Distribution-free tests of whether the items' values are higher than their controls'.

Two samples of one benchmark are seldom exactly alike. So the null hypothesis allows that an unseen item's odds of a
high value are `odds` times a control's.
"""

import math

import numpy as np
from scipy.special import ndtr
from scipy.stats import false_discovery_control, nchypergeom_fisher, rankdata

# A few items that stand far out show at the top. Many that stand a little out show in the ranks of all.
_TOP_SHARES = (0.02, 0.06, 0.2)
TESTS = len(_TOP_SHARES) + 2


def mann_whitney_p_value(items: np.ndarray, controls: np.ndarray, odds: float = 1.0) -> float:
    """The one-sided p-value against AUC = Φ(log(odds) / 2.4), a logistic shift. SciPy's test has only AUC = 1/2."""
    ranks, pairs = rankdata(np.concatenate([items, controls])), len(items) * len(controls)
    auc = 0.5 + (ranks[: len(items)].mean() - ranks[len(items) :].mean()) / len(ranks)
    error = ranks.std() / math.sqrt(pairs * (len(ranks) - 1))
    return float(ndtr((ndtr(math.log(odds) / 2.4) - auc) / error)) if error else 1.0


def fisher_p_value(items: np.ndarray, controls: np.ndarray, cut: float, odds: float = 1.0) -> float:
    """The p-value of Fisher's non-central test for the number of items among the values of `cut` or more."""
    top_items, top_controls = int((items >= cut).sum()), int((controls >= cut).sum())
    top = top_items + top_controls
    # `sf` is 1 − `cdf`, which loses p-values under about 1e-9.
    tail = np.arange(top_items, min(top, len(items)) + 1)
    return float(nchypergeom_fisher.pmf(tail, len(items) + len(controls), len(items), top, odds).sum())


def fewest_at_top(items: int, controls: int, alpha: float, odds: float = 1.0) -> int:
    """The least k for which k items above every control are significant: P(a top value is an item)^k ≤ alpha."""
    return math.ceil(math.log(alpha) / math.log(odds * items / (odds * items + controls)))


def significantly_higher(items: np.ndarray, controls: np.ndarray, alpha: float, odds: float = 1.0) -> bool:
    """Whether Mann–Whitney's test, or Fisher's at any of four cuts, rejects at alpha / `TESTS` (Bonferroni)."""
    level, descending = alpha / TESTS, np.sort(np.concatenate([items, controls]))[::-1]
    sizes = [fewest_at_top(len(items), len(controls), level, odds)]
    sizes += [math.ceil(share * len(descending)) for share in _TOP_SHARES]
    return mann_whitney_p_value(items, controls, odds) < level or any(
        fisher_p_value(items, controls, descending[:size][-1], odds) < level for size in sizes
    )


def conformal_p_values(items: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """For each item, (1 + the controls that are at least as high) / (1 + the controls)."""
    return (1 + len(controls) - np.searchsorted(np.sort(controls), items)) / (1 + len(controls))


def discovery_threshold(items: np.ndarray, controls: np.ndarray, false_discovery_rate: float) -> float | None:
    """The lowest value among the items that Benjamini–Hochberg selects by their conformal p-values, if any."""
    # These p-values are fractions, and rounding must not decide a tie with the rate.
    selected = items[false_discovery_control(conformal_p_values(items, controls)).round(12) <= false_discovery_rate]
    return float(selected.min()) if len(selected) else None
