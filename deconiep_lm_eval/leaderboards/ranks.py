"""Ranks that claim no more than the intervals show."""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from statistics import fmean
from typing import Any, NamedTuple

from deconiep_lm_eval.reports.report_file import clean_score_name
from deconiep_lm_eval.stats.intervals import Interval


class Rank(NamedTuple):
    """`best` counts those that are surely ahead, and `worst` those that are not surely behind."""

    best: int
    worst: int

    @property
    def is_tied(self) -> bool:
        return self.worst > self.best

    def __str__(self) -> str:
        return f"{'=' * self.is_tied}{self.best}"


def ranks_of(scores: Sequence[Interval]) -> list[Rank]:
    """One is surely ahead of another if their intervals do not overlap."""
    lows, highs, count = sorted(each.low for each in scores), sorted(each.high for each in scores), len(scores)
    return [Rank(1 + count - bisect_right(lows, each.high), count - bisect_left(highs, each.low)) for each in scores]


def plain_score(task: dict[str, Any]) -> Interval:
    return Interval(**task["plain"])


def clean_score(task: dict[str, Any]) -> Interval:
    """Where δ may have left some of a leak, the interval reaches down as far as that leak could go."""
    score = Interval(**task[clean_score_name(task)])
    if "estimated_clean" in task and (task["verdict"] == "inconclusive" or task["disagreement"]):
        estimate = task["estimated_clean"]
        # Nothing bounds a leak that the reference shares.
        low = 0.0 if task["verdict"] == "inconclusive" and task["reference_doubt"] else min(score.low, estimate["low"])
        return Interval(score.value, low, max(score.high, estimate["high"]))
    return score


def mean_score(scores: Sequence[Interval]) -> Interval:
    """Of tasks whose errors are independent."""
    value = round(fmean(each.value for each in scores), 9)
    below = math.hypot(*(each.value - each.low for each in scores)) / len(scores)
    above = math.hypot(*(each.high - each.value for each in scores)) / len(scores)
    return Interval(value, value - below, value + above)
