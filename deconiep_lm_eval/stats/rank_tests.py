"""Whether items lie above their controls. Neither test assumes a shape for their values.

Two samples of one benchmark are seldom just alike. So each test allows that an honest item's `odds` of lying high are
that many times a control's.
"""

import math
from collections.abc import Iterator

import numpy as np
from scipy.special import gammaln, logsumexp, ndtr
from scipy.stats import rankdata

# A few items that stand far out show at the top. Many that stand a little out show in the ranks of all.
_TOP_SHARES = (0.02, 0.06, 0.2)
TESTS = len(_TOP_SHARES) + 2


def shift_chance(items: np.ndarray, controls: np.ndarray, odds: float = 1.0) -> float:
    """Mann and Whitney's p-value, against the area under the curve that a logistic shift by `odds` gives."""
    ranks, sizes = rankdata(np.concatenate([items, controls])), len(items) * len(controls)
    area = 0.5 + (ranks[: len(items)].mean() - ranks[len(items) :].mean()) / len(ranks)
    spread = ranks.std() / math.sqrt(sizes * (len(ranks) - 1))
    return float(ndtr((ndtr(math.log(odds) / 2.4) - area) / spread)) if spread else 1.0


def least_at_top(items: int, controls: int, risk: float, odds: float = 1.0) -> int:
    """So many items above every control are too many for chance."""
    return math.ceil(math.log(risk) / math.log(odds * items / (odds * items + controls)))


def _top_chances(items: np.ndarray, controls: np.ndarray, odds: float, risk: float) -> Iterator[float]:
    """Fisher's exact p-value for the items' part of the highest values."""
    ordered = np.sort(np.concatenate([items, controls]))[::-1]
    fewest = least_at_top(len(items), len(controls), risk, odds)
    for size in (fewest, *(math.ceil(share * len(ordered)) for share in _TOP_SHARES)):
        cut = ordered[min(size, len(ordered)) - 1]
        high, top = int((items >= cut).sum()), int((ordered >= cut).sum())
        counts = np.arange(max(0, top - len(controls)), min(top, len(items)) + 1)
        cells = [counts, len(items) - counts, top - counts, len(controls) - top + counts]
        weights = counts * math.log(odds) - gammaln(np.add(cells, 1)).sum(axis=0)
        yield math.exp(logsumexp(weights[counts >= high]) - logsumexp(weights))


def lie_above(items: np.ndarray, controls: np.ndarray, risk: float, odds: float = 1.0) -> bool:
    """With at most that `risk` over all the tests."""
    level = risk / TESTS
    return shift_chance(items, controls, odds) < level or min(_top_chances(items, controls, odds, level)) < level


def chances_of(items: np.ndarray, controls: np.ndarray) -> np.ndarray:
    """Each item's conformal p-value: that an unseen one would lie as high."""
    return (1 + len(controls) - np.searchsorted(np.sort(controls), items)) / (1 + len(controls))


def discovery_threshold(items: np.ndarray, controls: np.ndarray, false_share: float) -> float | None:
    """The lowest value from which on at most that share of the items is unseen (Benjamini and Hochberg)."""
    ordered = np.sort(items)[::-1]
    kept = chances_of(ordered, controls) * len(items) <= false_share * np.arange(1, len(items) + 1)
    return float(ordered[kept][-1]) if kept.any() else None
