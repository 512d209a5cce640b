"""A task's part of report.json."""

import math
import re
from collections import defaultdict
from typing import Any

import numpy as np
from lm_eval.config.task import TaskConfig

from deconiep_lm_eval.auditing.flagged_items import flagged_items
from deconiep_lm_eval.auditing.measurement import GradedAnswer, Measurement
from deconiep_lm_eval.config import PROMPT_SETTINGS, AuditSettings
from deconiep_lm_eval.runtime.credentials import without_secrets
from deconiep_lm_eval.stats.inflation import InflationEstimator
from deconiep_lm_eval.stats.intervals import Estimate, Interval, score_interval, weighted_mean
from deconiep_lm_eval.stats.verdict import judge

_BINS = 32
_SETTINGS = ("tasks", *PROMPT_SETTINGS, "gen_kwargs", "limit", "tolerance", "trust_reference")


def task_report(measured: Measurement, settings: AuditSettings) -> dict[str, Any]:
    assessed, tests = measured.assessed(settings.trust_reference), measured.tests
    weights, inflation, second = assessed.scores.weights, assessed.inflation, assessed.second_opinion
    plain, decontaminated, reference = (
        score_interval(measured.of_each_item(own), weights) if own else None
        for own in (measured.plain, measured.decontaminated, measured.reference)
    )
    drop = None
    if decontaminated:
        drop = Estimate.mean(assessed.scores.plain - measured.of_each_item(measured.decontaminated), weights).interval
    estimates = {"plain": plain, "decontaminated": decontaminated, "reference": reference, "inflation": inflation}
    estimates |= {"estimated_clean": plain and _less(plain, inflation), "drop": drop}
    estimates["second_opinion"] = second.interval if second else None
    config = measured.surveyed[0].item.task.config
    return {
        **judge(assessed, settings.tolerance)._asdict(),
        "metric": measured.metric,
        "settings": without_secrets({name: getattr(settings, name) for name in _SETTINGS}),
        "items": len(measured.surveyed),
        "distinct_items": len(tests.items),
        "dataset": {
            "path": hub_dataset(config),
            "split": config.test_split or config.validation_split,
            "num_fewshot": config.num_fewshot or 0,
            "items": sum(len(task.eval_docs) for task in {each.item.task for each in measured.surveyed}),
        },
        **{name: interval and interval._asdict() for name, interval in estimates.items()},
        "disagreement": _disagreement(drop, inflation) if drop and tests.significant else None,
        "memorisation": tests.memorisation,
        "finding": measured.gate.finding,
        "signs": [{"finding": s.finding, "is_proof": s.is_significant, "subject": s.subject} for s in tests.findings],
        "own_base": tests.own_base,
        "controls": _controls(measured, assessed),
        **{name: [each._asdict() for each in kinds] for name, kinds in assessed.coverage._asdict().items()},
        "memorised_share": min(1.0, weighted_mean(assessed.memorised, weights)),
        "uncorrected": sum(not decision.reached for decision in measured.decisions),
        "signal": _distribution(measured),
        "false_discovery_rate": _false_discovery_rate(measured),
        "subjects": _subjects(measured),
        "samples": None,
        "flagged": flagged_items(measured, settings.private),
    }


def _less(score: Interval, inflation: Interval) -> Interval:
    value = score.value - inflation.value
    below = math.hypot(score.value - score.low, inflation.high - inflation.value)
    above = math.hypot(score.high - score.value, inflation.value - inflation.low)
    return Interval(value, max(0.0, value - below), min(1.0, value + above))


def _disagreement(drop: Interval, inflation: Interval) -> str | None:
    if inflation.low <= drop.value <= inflation.high:
        return None
    amount, error = ("less", "high") if drop.value < inflation.low else ("more", "low")
    return (
        f"δ took away {drop.value:.3f}, which is {amount} than the inflation, so the decontaminated score may be too "
        f"{error}."
    )


def _controls(measured: Measurement, assessed: InflationEstimator) -> dict[str, Any] | None:
    if not (controls := measured.tests.controls):
        return None
    return {
        "source": measured.controls,
        "items": len(controls),
        "fitness": measured.tests.validity,
        "score": score_interval(measured.control_scores.plain)._asdict(),
        "gap": assessed.gap.interval._asdict() if assessed.gap else None,
    }


def _false_discovery_rate(measured: Measurement) -> float | None:
    """As if no item had leaked, so it errs high. One more flagged control is imagined, as in a conformal p-value."""
    tests = measured.tests
    flagged = sum(measured.decisions[copies[0]].openness > 0 for copies in measured.copies)
    if not flagged or tests.validity != "usable":
        return None
    by_chance = 1 + sum(measured.gate.openness(control.familiarity) >= 0.005 for control in tests.controls)
    return min(1.0, by_chance / (1 + len(tests.controls)) * len(tests.items) / flagged)


def hub_dataset(config: TaskConfig) -> str | None:
    """Its id, unless the data is local: a folder, or files for a loader such as `json`."""
    path = config.dataset_path or ""
    loader = "/" not in path and "data_files" in (config.dataset_kwargs or {})
    return path if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) and not (loader or config.custom_dataset) else None


def _distribution(measured: Measurement) -> dict[str, Any]:
    name = measured.gate.signal if measured.gate.signal in ("prompt", "order") else "answer"
    values = np.array([getattr(each.observation.familiarity, name) or 0.0 for each in measured.surveyed])
    values = values.clip(-1, None) if name == "order" else values
    opened = np.array([decision.openness > 0 for decision in measured.decisions])
    # Always from "no more familiar" to "known by heart", so that two reports look alike when they are alike.
    edges = np.linspace(min(-0.5, values.min()), max(1.5, values.max()), _BINS + 1)
    flagged, others = (np.histogram(values[group], edges)[0].tolist() for group in (opened, ~opened))
    return {"name": name, "edges": edges.round(4).tolist(), "flagged": flagged, "others": others}


def _subjects(measured: Measurement) -> list[dict[str, Any]]:
    """A group's tasks."""
    places = defaultdict(list)
    for at, each in enumerate(measured.surveyed):
        places[each.item.task_name].append(at)

    def score(outcomes: list[GradedAnswer] | None, own: list[int]) -> dict[str, float] | None:
        return score_interval(np.array([outcomes[at].score for at in own]))._asdict() if outcomes else None

    return [
        {
            "task": name,
            "items": len(own),
            "flagged": sum(measured.decisions[at].openness > 0 for at in own),
            **{side: score(getattr(measured, side), own) for side in ("plain", "decontaminated", "reference")},
        }
        for name, own in places.items()
        if len(places) > 1
    ]
