"""The one score that a task is shown and ranked by: what the checkpoint would have scored with no leak."""

import math
from typing import NamedTuple

from deconiep_lm_eval.stats.findings import CleanMethod, DeltaFault
from deconiep_lm_eval.stats.intervals import Estimate, Interval
from deconiep_lm_eval.stats.verdict import Judgement

# Of the placebo's score. Calibration can give back any loss, but δ would then do no more than carry the estimate.
_LEAST_KEPT = 0.75


class CleanScore(NamedTuple):
    """A score with its 95% interval or, with no `value`, the range that it lies in."""

    value: float | None
    low: float
    high: float
    method: CleanMethod


class DeltaScore(NamedTuple):
    """The score with δ, what δ took away, and how much of that the placebo shows to be skill."""

    score: Interval
    drop: Interval
    skill_lost: Estimate | None
    is_of_probabilities: bool = False
    """Whether the metric grades the choices' probabilities. δ decides only which choice wins."""
    placebo_loss: Estimate = Estimate(0, 0)
    placebo_score: float = 0


def estimated_clean(plain: Interval, inflation: Interval) -> Interval:
    """plain − inflation, with their margins on each side added in quadrature."""
    value = plain.value - inflation.value
    below = math.hypot(plain.value - plain.low, inflation.high - inflation.value)
    above = math.hypot(plain.high - plain.value, inflation.value - inflation.low)
    return Interval(value, max(0.0, value - below), min(1.0, value + above))


def fault_of(delta: DeltaScore, judgement: Judgement) -> DeltaFault | None:
    """Why the score with δ is not to be published."""
    inflation, lost = judgement.inflation, delta.skill_lost
    if delta.is_of_probabilities:
        return "metric"
    if lost is None:
        return "unchecked"
    takes_too_much = delta.placebo_loss.interval.low > (1 - _LEAST_KEPT) * delta.placebo_score
    if abs(lost.value) - lost.margin > judgement.criteria.tolerance or takes_too_much:
        return "placebo"
    return None if inflation.low <= delta.drop.value <= inflation.high else "estimate"


def clean_score(judgement: Judgement, plain: Interval, delta: DeltaScore | None = None) -> CleanScore:
    """The plain score on a pass. For a leak that is shown and measured, δ's or else the estimate. Otherwise a range."""
    grounds = judgement.grounds
    if judgement.verdict == "pass":
        return CleanScore(*plain, "plain")
    estimate = estimated_clean(plain, judgement.inflation)
    if judgement.is_measured_leak:
        if delta and delta.skill_lost and not fault_of(delta, judgement):
            # The placebo knows only so well that no skill is lost.
            unsure = Interval(0.0, -delta.skill_lost.margin, delta.skill_lost.margin)
            return CleanScore(*estimated_clean(delta.score, unsure), "delta")
        return CleanScore(*estimate, "estimate")
    # Nothing bounds a leak that the reference shares.
    is_unbounded = grounds.rests_on_reference and (judgement.doubt or judgement.criteria.lineage_doubt)
    return CleanScore(None, 0.0 if is_unbounded else estimate.low, estimate.high, "range")
