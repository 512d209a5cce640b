"""Ranks that claim no more than the intervals show."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

from deconiep_lm_eval.reports.result import TaskResult
from deconiep_lm_eval.stats.intervals import Interval


class Rank(NamedTuple):
    """The best and the worst rank that a model could have."""

    best: int
    worst: int

    @property
    def is_tied(self) -> bool:
        return self.worst > self.best

    def __str__(self) -> str:
        return f"{'=' * self.is_tied}{self.best}"


def ranks_of(scores: Sequence[Interval]) -> list[Rank]:
    """Each score's rank. One is surely ahead of another if their intervals do not overlap."""
    lows, highs, count = sorted(each.low for each in scores), sorted(each.high for each in scores), len(scores)
    return [Rank(1 + count - bisect_right(lows, each.high), count - bisect_left(highs, each.low)) for each in scores]


def plain_score(task: TaskResult) -> Interval:
    return Interval(task.plain.value, task.plain.low, task.plain.high)


def clean_score(task: TaskResult) -> Interval:
    """The score to rank by. Where δ may have left some of a leak, its interval reaches as far as that could go."""
    score, estimate = task.clean_score, task.estimated_clean
    if task.verdict != "inconclusive" and not task.disagreement:
        return Interval(score.value, score.low, score.high)
    # Nothing bounds a leak that the reference shares.
    low = 0.0 if task.verdict == "inconclusive" and task.reference_doubt else min(score.low, estimate.low)
    return Interval(score.value, low, max(score.high, estimate.high))


def mean_score(scores: Sequence[Interval]) -> Interval:
    """The mean of tasks whose errors are independent, so that their margins add in quadrature."""
    value = round(fmean(each.value for each in scores), 9)
    below = math.hypot(*(each.value - each.low for each in scores)) / len(scores)
    above = math.hypot(*(each.high - each.value for each in scores)) / len(scores)
    return Interval(value, value - below, value + above)
