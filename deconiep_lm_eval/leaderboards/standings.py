"""Where each checkpoint stands on a leaderboard, by ranks that claim no more than the intervals show."""

import dataclasses
import math
from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

from deconiep_lm_eval.config import NONE
from deconiep_lm_eval.reports.result import AuditResult, TaskResult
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


@dataclass(frozen=True)
class Standing:
    """A checkpoint with its audit's report, or else with the error that stopped the audit.

    `published` has the scores of its results files, by task and metric. `origins` says for an inflated task where the
    leak entered. `page` is its report.html, relative to the leaderboard's. `rank` is by the clean score.
    """

    model: str
    report: AuditResult | None
    error: str | None
    published: dict[str, dict[str, Any]]
    notes: Sequence[str] = ()
    origins: dict[str, str] = field(default_factory=dict)
    page: str | None = None
    rank: Rank | None = None
    plain_rank: Rank | None = None

    def mean(self, score: str) -> float:
        """The mean of this field over the tasks. It is −1 where there is no such score."""
        scores = [getattr(task, score) for task in self.tasks]
        return round(fmean(each.value for each in scores), 9) if scores and all(scores) else -1

    @property
    def tasks(self) -> list[TaskResult]:
        return self.report.tasks if self.report else []

    @property
    def verdict(self) -> str:
        return self.report.verdict if self.report else "failed"

    @property
    def reference(self) -> str:
        return self.report.reference.name if self.report and self.report.reference else NONE

    @property
    def clean_name(self) -> str:
        """`decontaminated` or, where there was no δ, `estimated_clean`."""
        return "decontaminated" if all(task.decontaminated for task in self.tasks) else "estimated_clean"

    @property
    def clean(self) -> float:
        return self.mean(self.clean_name)

    @cached_property
    def intervals(self) -> tuple[Interval, Interval]:
        """The mean plain score and the mean clean one."""
        return mean_score([*map(plain_score, self.tasks)]), mean_score([*map(clean_score, self.tasks)])

    @property
    def inconclusive(self) -> list[str]:
        """The tasks with that verdict, which an inflated checkpoint may have too."""
        return [task.task for task in self.tasks if task.verdict == "inconclusive"]

    @property
    def rank_change(self) -> int:
        return self.plain_rank.best - self.rank.best if self.rank and self.plain_rank else 0

    @property
    def reason(self) -> str:
        """Why it has its verdict, in a sentence or two."""
        if self.error is not None:
            return self.error
        if self.verdict == "pass":
            waived = " A doubt about its reference was waived." * any(task.waiver for task in self.tasks)
            return f"No leak of the kinds looked for moves the score.{waived}"
        alike = [task for task in self.tasks if task.verdict == self.verdict and not task.advisory]
        first = max(alike, key=lambda task: task.inflation.value)
        where = f" on {first.task}" * (len(self.tasks) > 1)
        others = len(alike) - 1
        more = f" {others} more of its tasks {'is' if others == 1 else 'are'} {self.verdict}." if others else ""
        if self.verdict == "inflated":
            gain = f"Memorised items add {100 * first.inflation.value:.0f} points{where}."
            is_left = any(task.disagreement and task.drop and task.drop.value < task.inflation.low for task in alike)
            left = "Not all of that was corrected, so the score may be too high." * is_left
            return " ".join(filter(None, [gain, left, self.origins.get(first.task)])) + more
        most = f"A leak worth up to {100 * first.inflation.high:.0f} points{where} is not ruled out."
        shared = f"The reference may share a leak{where}: {first.reference_doubt}."
        return (shared if first.reference_doubt else most) + more


def ranked(standings: Sequence[Standing]) -> list[Standing]:
    """The standings with their ranks, in the table's order. Those that failed are last."""
    audited = [each for each in standings if each.report]
    before, after = (ranks_of([each.intervals[side] for each in audited]) for side in (0, 1))
    placed = [
        dataclasses.replace(each, plain_rank=plain, rank=clean)
        for each, plain, clean in zip(audited, before, after, strict=True)
    ]
    failed = sorted((each for each in standings if not each.report), key=lambda each: each.model)
    return [*sorted(placed, key=lambda each: (each.rank and each.rank.best, -each.clean, each.model)), *failed]
