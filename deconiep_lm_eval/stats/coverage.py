"""The smallest leak that an audit would have found, measured on its own items."""

from bisect import bisect_left
from collections.abc import Callable
from dataclasses import replace
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from scipy.stats import norm

from deconiep_lm_eval.stats import thresholds
from deconiep_lm_eval.stats.by_heart_test import ByHeartTest
from deconiep_lm_eval.stats.control_test import ControlTest
from deconiep_lm_eval.stats.intervals import Estimate

# Each size of leak is planted so many times. The by-heart test is slow.
_PLANTINGS, _SLOW_PLANTINGS = 50, 10


class LeakKind(Enum):
    WHOLE = auto()
    ANY = auto()
    SHARED = auto()
    """A leak that the controls have too or, with none, the reference."""


class DetectionLimit(NamedTuple):
    """The smallest leak of a kind that would be found: its number of items, and what it adds to the score."""

    items: int | None
    gain: float


def fewest_against_controls(test: ControlTest) -> int | None:
    """The fewest items known by heart that would make a finding. None if no number would."""
    plain, leaked, controls = test.scores[~test.is_control], test.scores_if_leaked(), test.sides()[1]

    def is_found(planted: np.ndarray) -> bool:
        return bool(test.finding((np.where(planted, leaked, plain)[np.isfinite(plain)], controls)))

    return _fewest(is_found, len(plain), _PLANTINGS)


def fewest_by_heart(test: ByHeartTest) -> int | None:
    """As `fewest_against_controls`."""

    def is_found(planted: np.ndarray) -> bool:
        return bool(replace(test, items=test.items.with_leak(planted)).groups)

    return _fewest(is_found, len(test.items.tasks), _SLOW_PLANTINGS)


def least_gain(difference: Estimate, alpha: float) -> float:
    """The least gain that a z-test of this difference finds, whatever other trace the leak leaves."""
    return min(1.0, float(norm.isf(alpha) + norm.ppf(thresholds.POWER)) * difference.error)


def _fewest(is_found: Callable[[np.ndarray], bool], items: int, plantings: int) -> int | None:
    """The least size, up to half of the items, at which enough leaks that are planted at random are found."""

    def suffices(size: int) -> bool:
        rng = np.random.default_rng(size)
        misses = accumulate(not is_found(rng.permutation(items) < size) for _ in range(plantings))
        return all(missed <= round((1 - thresholds.POWER) * plantings) for missed in misses)

    powers = (min(2**power, items // 2) for power in range(1, items.bit_length()))
    if not (enough := next(filter(suffices, powers), None)):
        return None
    return bisect_left(range(enough), True, enough // 2 + 1, key=suffices)
