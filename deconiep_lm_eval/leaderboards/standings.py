"""Where each checkpoint stands on a leaderboard, and why."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

from deconiep_lm_eval.config import NONE
from deconiep_lm_eval.leaderboards.ranks import Rank, clean_score, mean_score, plain_score, ranks_of
from deconiep_lm_eval.reports.result import AuditResult, TaskResult
from deconiep_lm_eval.stats.intervals import Interval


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
        return self.tasks[0].clean_name if self.report else "decontaminated"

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
            return "No leak of the kinds looked for moves the score."
        alike = [task for task in self.tasks if task.verdict == self.verdict]
        first = max(alike, key=lambda task: task.inflation.value)
        where = f" on {first.task}" * (len(self.tasks) > 1)
        more = f" {len(alike) - 1} more of its tasks {'is' if len(alike) == 2 else 'are'} {self.verdict}." * (
            len(alike) > 1
        )
        if self.verdict == "inflated":
            gain = f"Memorised items add {100 * first.inflation.value:.0f} points{where}."
            is_left = any(task.disagreement and task.drop and task.drop.value < task.inflation.low for task in alike)
            left = "Not all of that was corrected, so the score may be too high." * is_left
            return " ".join(filter(None, [gain, left, self.origins.get(first.task)])) + more
        most = f"A leak worth up to {100 * first.inflation.high:.0f} points{where} is not ruled out."
        return (f"The reference may share a leak{where}." if first.reference_doubt else most) + more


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
