"""The flagged items: as report.json lists them, and whole in flagged.jsonl, for a search of the training data."""

from typing import Any

import numpy as np

from deconiep_lm_eval.auditing.measurement import GradedAnswer, Measurement
from deconiep_lm_eval.stats.detectors import signals
from deconiep_lm_eval.stats.rank_tests import chances_of

_LONGEST_TEXT = 2000


def flagged_items(measured: Measurement, private: bool) -> list[dict[str, Any]]:
    """The surest first."""
    places = [at for at, decision in enumerate(measured.decisions) if decision.openness]
    found, signal = [_item(measured, at, private) for at in places], measured.gate.signal
    if found and measured.tests.validity == "usable":
        sides = [measured.surveyed[at].observation for at in places], measured.tests.controls
        values = (np.array([getattr(each.familiarity, signal) or 0.0 for each in side]) for side in sides)
        for item, chance in zip(found, chances_of(*values), strict=True):
            item["p_value"] = round(float(chance), 6)
    return sorted(found, key=lambda item: (-item["probability"], item["p_value"] or 0))


def flagged_rows(name: str, measured: Measurement, report: dict[str, Any], private: bool) -> list[dict[str, Any]]:
    numbered = zip(measured.surveyed, measured.doc_ids, strict=True)
    places, rows = {(each.item.task_name, number): at for at, (each, number) in enumerate(numbered)}, []
    for listed in report["flagged"]:
        item = measured.surveyed[at := places[listed["task"], listed["doc_id"]]].item
        row = {"benchmark": name, **{key: listed[key] for key in ("task", "doc_id", "id", "probability", "p_value")}}
        text = {"question": item.question, "choices": item.choices(), "target": item.answer(), "doc": item.doc}
        rows.append(row | answers_to(measured, at, private) | ({} if private else text))
    return rows


def answers_to(measured: Measurement, at: int, private: bool, longest: int | None = None) -> dict[str, Any]:
    def answer(outcomes: list[GradedAnswer] | None) -> dict[str, Any] | None:
        if not outcomes:
            return None
        return {"answer": None if private else outcomes[at].answer[:longest], "score": outcomes[at].score}

    sides = {"plain": measured.plain, "reference": measured.reference, "corrected": measured.decontaminated}
    return {name: answer(outcomes) for name, outcomes in sides.items()}


def _item(measured: Measurement, at: int, private: bool) -> dict[str, Any]:
    (item, text, seen, _), decision = measured.surveyed[at], measured.decisions[at]
    detectors = signals(text.question, text.answers, seen.checkpoint, seen.baseline)
    answers = answers_to(measured, at, private, _LONGEST_TEXT)
    return {
        "id": item.id,
        "task": item.task_name,
        "doc_id": measured.doc_ids[at],
        "question": None if private else item.question[:_LONGEST_TEXT],
        "target": None if private else item.answer()[:_LONGEST_TEXT],
        "probability": round(measured.gate.probability(seen.familiarity), 4),
        "p_value": None,
        "openness": decision.openness,
        "corrected": bool(measured.decontaminated) and decision.reached,
        "before": answers["plain"],
        "reference": answers["reference"],
        "after": answers["corrected"],
        "detectors": {
            name: round(value, 4)
            for name, value in detectors.items()
            if np.isfinite(value) and (seen.reference or not name.endswith("reference"))
        },
    }
