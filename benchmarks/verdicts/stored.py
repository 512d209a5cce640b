"""The cases' log-likelihoods on disk: one compressed file for each benchmark, in which repeats cost nothing."""

import json
import lzma
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from cases import CASES, Case

from deconiep_lm_eval.runtime.storage import replacing
from deconiep_lm_eval.stats.item_scores import ControlSet, Grades, ItemScores, Observation
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods, Likelihood, Reordered

FOLDER = Path(__file__).with_name("readings")


def _path(source: str) -> Path:
    return FOLDER / f"{source}.json.xz"


@cache
def _records(source: str) -> dict[str, Any]:
    return json.loads(lzma.decompress(_path(source).read_bytes())) if _path(source).exists() else {}


def has(case: Case) -> bool:
    return case.name in _records(case.source)


def record(case: Case) -> dict[str, Any]:
    return _records(case.source)[case.name]


def keep(case: Case, case_record: dict[str, Any]) -> None:
    _records.cache_clear()
    records = _records(case.source)
    records[case.name] = case_record
    FOLDER.mkdir(exist_ok=True)
    with replacing(_path(case.source)) as scratch:
        scratch.write_bytes(lzma.compress(json.dumps(records, separators=(",", ":")).encode()))


def true_inflation(case: Case, with_twin: bool = True) -> float:
    """The score less that on the third set, beyond the same difference for the twin, which is the items' own ease.

    With no third set, it is what the leaked items score beyond what the twin scores on them.
    """
    if case.is_honest:
        return 0.0
    fields, twin = record(case), record(CASES[str(case.twin)])
    items = len(fields["leaked"])
    if "third" in fields:
        mine, twins = (np.mean(each["scores"][:items]) - each["third"] for each in (fields, twin))
        return float(mine - twins * with_twin)
    return float(np.mean(np.subtract(fields["scores"][:items], twin["scores"][:items]) * fields["leaked"]))


def lead_over_base(case: Case) -> float:
    """What it scores on the third set, beyond what its base scores on the items. 0 if it has no third set."""
    fields = record(case)
    return fields["third"] - float(np.mean(fields["own"]["scores"])) if "third" in fields else 0.0


def _likelihoods(numbers: list[Any]) -> ItemLikelihoods:
    return ItemLikelihoods(*([Likelihood(total, False, *rest) for total, *rest in part] for part in numbers))


def scores_of(case: Case, reference: str, with_controls: bool = True) -> ItemScores:
    """The input of `test`, against the `reference` named "own", "foreign" or "none"."""
    fields = record(case)
    items, by_reference = len(fields["leaked"]), fields.get(reference, {})
    observations = [
        Observation(
            task,
            fields["answers"][row],
            _likelihoods(fields["checkpoint"][row]),
            _likelihoods(by_reference["readings"][row]) if by_reference else None,
            _likelihoods(fields["template"][row]),
            fields["right"][row] and [*map(bool, fields["right"][row])],
            fields["reordered"][row] and Reordered(*fields["reordered"][row]),
        )
        for row, task in enumerate(fields["tasks"])
    ]
    plain, start, controls = np.array(fields["scores"]), items, []
    for source, count, looks_alike in fields.get("controls", [("validation", len(plain) - items, True)]):
        rows = slice(start, start := start + count)
        controls.append(ControlSet(source, observations[rows], plain[rows], looks_alike))
    grades = Grades.unweighted(plain[:items], np.array(by_reference.get("scores", [0.0] * items))[:items])
    return ItemScores(observations[:items], grades, controls * with_controls, by_reference.get("own_base", False))
