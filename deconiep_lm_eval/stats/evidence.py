"""The `test` step: from a task's scores to the gate, the inflation and the verdict."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from deconiep_lm_eval.stats.calibration import calibrate
from deconiep_lm_eval.stats.coverage import Coverage
from deconiep_lm_eval.stats.findings import Finding, Memorisation
from deconiep_lm_eval.stats.gate import Gate
from deconiep_lm_eval.stats.inflation import InflationEstimator
from deconiep_lm_eval.stats.intervals import Interval, score_interval, weighted_mean
from deconiep_lm_eval.stats.item_scores import ItemScores, Observation
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.rank_tests import conformal_p_values
from deconiep_lm_eval.stats.reference_check import reference_doubt
from deconiep_lm_eval.stats.verdict import Criteria, Grounds, Judgement, judge


@dataclass(frozen=True)
class Evidence:
    """All that a task's plain scores show. A figure is None where what it needs is lacking, such as controls."""

    judgement: Judgement
    findings: list[Finding]
    memorisation: Memorisation
    gate: Gate
    coverage: Coverage
    plain: Interval
    reference: Interval | None
    inflation: Interval
    estimated_clean: Interval
    group_contrast: Interval | None
    control_score: Interval | None
    control_gap: Interval | None
    memorised_share: float
    false_discovery_rate: float | None
    valid_controls: Sequence[Observation]

    def p_values(self, items: Sequence[Observation]) -> list[float | None]:
        """Each item's conformal p-value on the gate's signal, or None without valid controls."""
        if not (items and self.valid_controls):
            return [None] * len(items)
        signal, sides = self.gate.signal, (items, self.valid_controls)
        values = (np.array([getattr(item.familiarity, signal) or 0.0 for item in side]) for side in sides)
        return list(conformal_p_values(*values).tolist())


def test(scores: ItemScores, criteria: Criteria) -> Evidence:
    """Test a task for memorisation, set the gate, estimate the inflation, and judge it."""
    tests = MemorisationTests(scores.items, scores.controls, scores.own_base, criteria.tasks_audited)
    gate, grades = calibrate(tests), scores.grades
    estimator = InflationEstimator(tests, gate, grades, scores.control_grades, criteria.trust_reference)
    grounds = Grounds(
        items=len(tests.items),
        strongest=next(iter(tests.findings), None),
        inflation=estimator.inflation,
        validity=tests.validity,
        own_base=tests.own_base,
        reference_doubt=reference_doubt(tests, grades.reference >= 0.5),
        unscored_share=float(grades.weights @ [not item.checkpoint.question.tokens for item in tests.items]),
        undetectable_gain=estimator.undetectable_gain,
        is_blind=estimator.is_blind,
        exceeds_controls=estimator.exceeds_controls,
        unchecked_lead=grades.mean_minus_reference.value if estimator.exceeds_reference_unchecked else None,
    )
    plain = score_interval(grades.plain, grades.weights)
    valid_controls = scores.controls if tests.validity == "usable" else ()
    return Evidence(
        judgement=judge(grounds, criteria),
        findings=tests.findings,
        memorisation=tests.memorisation,
        gate=gate,
        coverage=estimator.coverage,
        plain=plain,
        reference=score_interval(grades.reference, grades.weights) if tests.has_reference else None,
        inflation=estimator.inflation,
        estimated_clean=_difference(plain, estimator.inflation),
        group_contrast=estimator.group_contrast.interval if estimator.group_contrast else None,
        control_score=score_interval(scores.control_grades.plain) if scores.controls else None,
        control_gap=estimator.minus_controls.interval if estimator.minus_controls else None,
        memorised_share=min(1.0, weighted_mean(estimator.memorised, grades.weights)),
        false_discovery_rate=_false_discovery_rate(gate, scores.items, valid_controls),
        valid_controls=valid_controls,
    )


def _difference(score: Interval, inflation: Interval) -> Interval:
    """score − inflation, with their margins on each side added in quadrature."""
    value = score.value - inflation.value
    below = math.hypot(score.value - score.low, inflation.high - inflation.value)
    above = math.hypot(score.high - score.value, inflation.value - inflation.low)
    return Interval(value, max(0.0, value - below), min(1.0, value + above))


def _false_discovery_rate(gate: Gate, items: Sequence[Observation], controls: Sequence[Observation]) -> float | None:
    """((1 + flagged controls) / (1 + controls)) / (flagged items / items). As if no item leaked, so it errs high."""
    flagged_items, flagged_controls = (sum(gate.decide(o.familiarity) > 0 for o in side) for side in (items, controls))
    if not (flagged_items and controls):
        return None
    return min(1.0, (1 + flagged_controls) / (1 + len(controls)) * len(items) / flagged_items)
