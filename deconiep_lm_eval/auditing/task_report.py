"""A task's part of report.json."""

import re
from typing import Any

import numpy as np
from lm_eval.config.task import TaskConfig

from deconiep_lm_eval.auditing.measurement import Measurement
from deconiep_lm_eval.auditing.verdict import judge
from deconiep_lm_eval.detection.calibration import could_show_recitation
from deconiep_lm_eval.detection.detectors import signals
from deconiep_lm_eval.detection.reference_check import reference_doubt
from deconiep_lm_eval.evaluation.intervals import score_interval, weighted_mean
from deconiep_lm_eval.settings import AuditSettings

_BINS = 32
_LONGEST_TEXT = 2000


def task_report(measured: Measurement, settings: AuditSettings, tasks: int) -> dict[str, Any]:
    sample, observations = measured.sample, [measured.surveyed[copies[0]].observation for copies in measured.copies]
    unread = float(sample.weights @ [not each.checkpoint.question.tokens for each in observations])
    doubt = reference_doubt(observations, list(sample.reference >= 0.5)) if len(observations) > 1 else None
    short_answers = not could_show_recitation(observations)
    judgement = judge(sample, settings.tolerance, tasks, doubt, short_answers, settings.trust_reference, unread)
    second = sample.second_opinion
    flagged = [index for index, decision in enumerate(measured.decisions) if decision.openness]
    config = measured.surveyed[0].item.task.config
    return {
        **judgement._asdict(),
        "metric": measured.metric,
        "items": len(measured.surveyed),
        "distinct_items": len(observations),
        "dataset": {
            "path": hub_dataset(config),
            "split": config.test_split or config.validation_split,
            "num_fewshot": config.num_fewshot or 0,
            "items": sum(len(task.eval_docs) for task in {each.item.task for each in measured.surveyed}),
        },
        **{
            name: score_interval(getattr(sample, name), sample.weights)._asdict()
            for name in ("plain", "decontaminated", "reference")
        },
        "inflation": sample.inflation._asdict(),
        "second_opinion": second.interval._asdict() if second else None,
        "finding": measured.gate.finding,
        "reference_doubt": doubt,
        "memorised_share": min(1.0, weighted_mean(sample.probability, sample.weights)),
        "uncorrected": sum(not decision.reached for decision in measured.decisions),
        "signal": _distribution(measured),
        "flagged": [_flagged_item(measured, i) for i in sorted(flagged, key=lambda i: -measured.probabilities[i])],
    }


def hub_dataset(config: TaskConfig) -> str | None:
    """Its id, unless the data is local: a folder, or files for a loader such as `json`."""
    path = config.dataset_path or ""
    loader = "/" not in path and "data_files" in (config.dataset_kwargs or {})
    return path if re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", path) and not (loader or config.custom_dataset) else None


def _distribution(measured: Measurement) -> dict[str, Any]:
    name = "prompt" if measured.gate.signal == "prompt" else "answer"
    values = np.array([getattr(each.observation.evidence, name) for each in measured.surveyed])
    opened = np.array([decision.openness > 0 for decision in measured.decisions])
    # Always from "no more familiar" to "known by heart", so that two reports look alike when they are alike.
    edges = np.linspace(min(-0.5, values.min()), max(1.5, values.max()), _BINS + 1)
    flagged, others = (np.histogram(values[group], edges)[0].tolist() for group in (opened, ~opened))
    return {"name": name, "edges": edges.round(4).tolist(), "flagged": flagged, "others": others}


def _flagged_item(measured: Measurement, index: int) -> dict[str, Any]:
    item, text, seen = measured.surveyed[index]
    before, after, decision = measured.plain[index], measured.decontaminated[index], measured.decisions[index]
    detectors = signals(text.question, text.answers, seen.checkpoint, seen.reference)
    return {
        "id": item.id,
        "task": item.task_name,
        "question": item.question[:_LONGEST_TEXT],
        "probability": round(measured.probabilities[index], 4),
        "openness": decision.openness,
        "corrected": decision.reached,
        "before": {"answer": before.answer[:_LONGEST_TEXT], "score": before.score},
        "after": {"answer": after.answer[:_LONGEST_TEXT], "score": after.score},
        "detectors": {name: round(value, 4) for name, value in detectors.items() if np.isfinite(value)},
    }
