"""The placebo: δ is forced onto items that did not leak and that it did not train on. What they lose is skill."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np

from deconiep_lm_eval.auditing.collect import Collected, GradedAnswer, GradedRows
from deconiep_lm_eval.stats.evidence import Evidence
from deconiep_lm_eval.stats.intervals import Estimate
from deconiep_lm_eval.stats.thresholds import LEAST_CONTROLS

_MOST_ITEMS = 200


class Placebo(NamedTuple):
    """What so many items lose under a wide open gate, and so the skill that δ takes off the task's score."""

    items: int
    loss: Estimate
    skill_lost: Estimate

    @classmethod
    def of(cls, unseen: GradedRows, forced: Sequence[GradedAnswer], opened_share: float) -> "Placebo":
        loss = Estimate.mean(np.array([a.score - b.score for a, b in zip(unseen.plain, forced, strict=True)]))
        return cls(len(forced), loss, Estimate(loss.value * opened_share, loss.error * opened_share))


def placebo_rows(collected: Collected, evidence: Evidence, openings: Sequence[float]) -> GradedRows | None:
    """Usable controls, or else items that the gate leaves alone: as many as it opens on. None if there are too few."""
    usable, opened = evidence.tests.usable, int(np.count_nonzero(openings))
    if usable:
        pool = collected.controls[usable.controls.source]
    else:
        pool = collected.graded.at([first for first, *_ in collected.copies.rows if not openings[first]])
    if not opened or len(pool.rows) < LEAST_CONTROLS:
        return None
    size = min(len(pool.rows), _MOST_ITEMS, max(LEAST_CONTROLS, opened))
    return pool.at(Random(0).sample(range(len(pool.rows)), size))
