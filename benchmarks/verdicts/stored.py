"""The cases' log-likelihoods on disk: one compressed file for each benchmark, in which repeats cost nothing."""

import json
import lzma
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cases import CASES, Case

from deconiep_lm_eval.runtime.storage import replacing
from deconiep_lm_eval.stats.item_scores import Grades, ItemScores, Observation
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


def true_inflation(case: Case) -> float:
    """What the leaked items score, beyond what the twin scores on them."""
    if not case.twin:
        return 0.0
    leaked = record(case)["leaked"]
    gains = np.subtract(record(case)["scores"][: len(leaked)], record(CASES[case.twin])["scores"][: len(leaked)])
    return float(np.mean(gains * leaked))


def _likelihoods(numbers: list[Any]) -> ItemLikelihoods:
    return ItemLikelihoods(*([Likelihood(total, False, *rest) for total, *rest in part] for part in numbers))


class Trial(NamedTuple):
    """A case against one reference. Each list has so many `items`, and then the controls."""

    observations: list[Observation]
    plain: np.ndarray
    reference: np.ndarray
    items: int
    own_base: bool

    @classmethod
    def of(cls, case: Case, reference: str) -> "Trial":
        """The stored case against the `reference` named "own", "foreign" or "none"."""
        fields = record(case)
        size, by_reference = len(fields["tasks"]), fields.get(reference, {})
        observations = [
            Observation(
                fields["tasks"][row],
                fields["answers"][row],
                _likelihoods(fields["checkpoint"][row]),
                _likelihoods(by_reference["readings"][row]) if by_reference else None,
                _likelihoods(fields["template"][row]),
                fields["right"][row] and [*map(bool, fields["right"][row])],
                bool(fields["in_question"][row]),
                fields["reordered"][row] and Reordered(*fields["reordered"][row]),
            )
            for row in range(size)
        ]
        scores = np.array(fields["scores"]), np.array(by_reference.get("scores", [0.0] * size))
        return cls(observations, *scores, len(fields["leaked"]), by_reference.get("own_base", False))

    def scores(self, items: np.ndarray, controls: np.ndarray) -> ItemScores:
        """The input of `test`, with the rows at these places."""
        scored, unseen = ([self.observations[row] for row in rows] for rows in (items, controls))
        grades = [Grades.unweighted(self.plain[rows], self.reference[rows]) for rows in (items, controls)]
        return ItemScores(scored, unseen, grades[0], grades[1], self.own_base)

    def whole(self, with_controls: bool) -> ItemScores:
        return self.scores(np.arange(self.items), np.arange(self.items, len(self.plain) if with_controls else 0))
