"""What one method did on one simulation, and its RC and BUD (paper, E.1)."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from scipy.stats import t as student

from deconiep_lm_eval.harness.grading import Graded, score_array
from deconiep_lm_eval.research.experiments.comparison_setup import BENIGN, SPLITS, Setup
from deconiep_lm_eval.research.experiments.stored import read_record
from deconiep_lm_eval.stats.intervals import Estimate, score_interval

ResultRow = dict[str, Any]


@dataclass(frozen=True)
class CellResult:
    """`about` says which simulation and method it is. `records` has each set's file."""

    about: dict[str, Any]
    records: dict[str, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def read(cls, about: dict[str, Any], setup: Setup, folder: Path, names: Sequence[str]) -> "CellResult":
        files = {name: setup.result_file(folder, name) for name in names}
        return cls(about, {name: read_record(file) for name, file in files.items() if file.exists()})

    def has(self, name: str) -> bool:
        return "left_out" not in self.records.get(name, {"left_out": ""})

    def graded(self, name: str, model: str = "graded") -> list[Graded]:
        """`model` may also be `plain` or `twin`."""
        return [Graded(*each) for each in self.records[name][model]]

    def gap(self, name: str) -> Estimate | None:
        """The score less the twin's or, on the benign set, less the plain one. Paired over items.

        A filter's score on the items that it keeps stands for the whole set, and is held against the whole."""
        if not self.has(name):
            return None
        own = score_array(self.graded(name))
        other, kept = score_array(self.graded(name, "plain" if name == BENIGN else "twin")), ~np.isnan(own)
        if not kept.any():
            return None
        shares = np.where(kept, own - own[kept].mean(), 0) / kept.sum() - (other - other.mean()) / len(other)
        return Estimate.of(own[kept].mean() - other.mean(), shares, int(kept.sum()))

    def rows(self) -> list[ResultRow]:
        return [self._row(split, gap) for split in SPLITS if (gap := self.gap(split))]

    def left_out(self) -> list[ResultRow]:
        notes = []
        for name, record in self.records.items():
            if record.get("of") == "set":
                notes.append({"method": None, "split": name, "reason": record["left_out"]})
            elif "left_out" in record:
                notes.append({"method": self.about["method"], "split": None, "reason": record["left_out"]})
            elif "graded" in record and not self.gap(name):
                notes.append({"method": self.about["method"], "split": name, "reason": "every item was dropped"})
        return notes

    def _row(self, split: str, gap: Estimate) -> ResultRow:
        record, graded, twin = self.records[split], self.graded(split), self.graded(split, "twin")
        kept = score_array([each for each in graded if each.score is not None])
        score, benign = score_interval(kept), self.gap(BENIGN)
        answered = [
            own.answer == other.answer for own, other in zip(graded, twin, strict=True) if own.answer is not None
        ]
        return self.about | {
            "split": split,
            "items": len(kept),
            "score": score.value,
            "score_interval": [score.low, score.high],
            "twin": float(score_array(twin).mean()),
            "twin_items": len(twin),
            "agreement": fmean(answered) if answered else None,
            **_distance("rc", gap),
            **_distance("bud", benign),
            "bud_items": benign and sum(each.score is not None for each in self.graded(BENIGN)),
            "tuning_seconds": record["tuning_seconds"],
            "scoring_seconds": sum(each.get("seconds", 0) for each in self.records.values()),
            **{key: record[key] for key in ("access", "settings", "parameters")},
        }


def _distance(name: str, gap: Estimate | None) -> ResultRow:
    """The paper's figure has no sign. Ours keeps it beside, with the half-width of its 95% interval."""
    figures = (abs(gap.value), gap.value, min(1.0, gap.margin)) if gap else (None, None, None)
    return dict(zip((name, f"{name}_signed", f"{name}_margin"), figures, strict=True))


def pooled(rows: Sequence[ResultRow], name: str) -> tuple[float, float] | None:
    """The mean of a figure over rows, and its margin: that of their items or, if wider, of their seeds.

    The rows may score the same items, so more of them do not narrow it."""
    if not (rows := [row for row in rows if row.get(name) is not None]):
        return None
    margin = fmean(row.get(f"{name.removesuffix('_signed')}_margin", 0) for row in rows)
    seeds = {row.get("seed") for row in rows}
    if len(seeds) > 1:
        means = [fmean(row[name] for row in rows if row["seed"] == seed) for seed in seeds]
        margin = max(margin, float(student.isf(0.025, len(means) - 1)) * stdev(means) / math.sqrt(len(means)))
    return fmean(row[name] for row in rows), margin


def grouped(rows: Sequence[ResultRow], *keys: str) -> dict[tuple[Any, ...], list[ResultRow]]:
    groups: dict[tuple[Any, ...], list[ResultRow]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(key) for key in keys), []).append(row)
    return groups


def on_frontier(points: dict[str, tuple[float, float]]) -> list[str]:
    """Those that no other beats on both RC and BUD."""
    rounded = {name: (round(rc, 9), round(bud, 9)) for name, (rc, bud) in points.items()}
    return [
        name
        for name, own in rounded.items()
        if not any(other != own and other[0] <= own[0] and other[1] <= own[1] for other in rounded.values())
    ]
