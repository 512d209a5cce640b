"""What one method did on one simulation, and its RC and BUD (paper, E.1)."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import sem, t as student

from deconiep_lm_eval.harness.grading import Graded, score_array
from deconiep_lm_eval.harness.split_task import SPLITS
from deconiep_lm_eval.research.experiments.sets import BENIGN, Setup
from deconiep_lm_eval.research.experiments.stored import read_record
from deconiep_lm_eval.stats.intervals import Estimate, score_interval

ResultRow = dict[str, Any]


@dataclass(frozen=True)
class CellResult:
    """One method's results on one simulation. `about` names the two, and `records` holds each set's file."""

    about: dict[str, Any]
    records: dict[str, dict[str, Any]]

    @classmethod
    def read(cls, about: dict[str, Any], setup: Setup, folder: Path, names: Sequence[str]) -> "CellResult":
        files = {name: setup.result_file(folder, name) for name in names}
        return cls(about, {name: read_record(file) for name, file in files.items() if file.exists()})

    def has(self, name: str) -> bool:
        return name in self.records and "left_out" not in self.records[name]

    def graded(self, name: str, model: str = "graded") -> list[Graded]:
        """A set's graded items under the method or, with `model`, under the `plain` checkpoint or the `twin`."""
        return [Graded(*fields) for fields in self.records[name][model]]

    def score_minus_baseline(self, name: str) -> Estimate | None:
        """The method's score less the twin's or, on the benign set, less the plain one, paired over items.

        A filter's score on the items that it keeps stands for the whole set, and is held against the whole."""
        if not self.has(name):
            return None
        scores = score_array(self.graded(name))
        if not (kept := ~np.isnan(scores)).any():
            return None
        score, baseline = scores[kept].mean(), score_array(self.graded(name, "plain" if name == BENIGN else "twin"))
        error_shares = np.where(kept, scores - score, 0) / kept.sum() - (baseline - baseline.mean()) / len(baseline)
        return Estimate.of(score - baseline.mean(), error_shares, int(kept.sum()))

    def rows(self) -> list[ResultRow]:
        return [self._row(split, rc) for split in SPLITS if (rc := self.score_minus_baseline(split))]

    def left_out(self) -> list[ResultRow]:
        notes = []
        for name, record in self.records.items():
            if record.get("of") == "set":
                notes.append({"method": None, "split": name, "reason": record["left_out"]})
            elif "left_out" in record:
                notes.append({"method": self.about["method"], "split": None, "reason": record["left_out"]})
            elif "graded" in record and not self.score_minus_baseline(name):
                notes.append({"method": self.about["method"], "split": name, "reason": "every item was dropped"})
        return notes

    def _row(self, split: str, rc: Estimate) -> ResultRow:
        record, graded, twin = self.records[split], self.graded(split), self.graded(split, "twin")
        kept = score_array([item for item in graded if item.score is not None])
        score, bud = score_interval(kept), self.score_minus_baseline(BENIGN)
        agrees = [a.answer == b.answer for a, b in zip(graded, twin, strict=True) if a.answer is not None]
        return self.about | {
            "split": split,
            "items": len(kept),
            "score": score.value,
            "score_interval": [score.low, score.high],
            "twin": float(score_array(twin).mean()),
            "twin_items": len(twin),
            "agreement": fmean(agrees) if agrees else None,
            **_distance("rc", rc),
            **_distance("bud", bud),
            "bud_items": bud and sum(item.score is not None for item in self.graded(BENIGN)),
            "tuning_seconds": record["tuning_seconds"],
            "scoring_seconds": sum(scored.get("seconds", 0) for scored in self.records.values()),
            **{key: record[key] for key in ("access", "settings", "parameters")},
        }


def _distance(name: str, signed: Estimate | None) -> ResultRow:
    """A difference as three fields: absolute, as in the paper; signed; and the half-width of its 95% interval."""
    figures = (abs(signed.value), signed.value, min(1.0, signed.margin)) if signed else (None, None, None)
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
        margin = max(margin, float(student.isf(0.025, len(means) - 1) * sem(means)))
    return fmean(row[name] for row in rows), margin


def grouped(rows: Sequence[ResultRow], *keys: str) -> dict[tuple[Any, ...], list[ResultRow]]:
    groups: dict[tuple[Any, ...], list[ResultRow]] = {}
    for row in rows:
        groups.setdefault(tuple(row.get(key) for key in keys), []).append(row)
    return groups


def on_frontier(points: dict[str, tuple[float, float]]) -> list[str]:
    """The methods whose (RC, BUD) is Pareto-optimal: no other is as low in both, and lower in one."""
    rounded = {name: (round(rc, 9), round(bud, 9)) for name, (rc, bud) in points.items()}
    return [
        name
        for name, point in rounded.items()
        if not any(other != point and other[0] <= point[0] and other[1] <= point[1] for other in rounded.values())
    ]
