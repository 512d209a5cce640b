"""The cases' readings on disk: one file for each benchmark, in which a reference's repeated readings cost nothing."""

import json
import lzma
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from cases import CASES, Case

from deconiep_lm_eval.harness.option_order import Reordered
from deconiep_lm_eval.runtime.storage import replacing
from deconiep_lm_eval.stats.calibration import calibrate
from deconiep_lm_eval.stats.inflation import InflationEstimator
from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods
from deconiep_lm_eval.stats.likelihood import Likelihood
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.observation import Observation
from deconiep_lm_eval.stats.scores import Scores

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


def keep(case: Case, found: dict[str, Any]) -> None:
    _records.cache_clear()
    records = _records(case.source)
    records[case.name] = found
    FOLDER.mkdir(exist_ok=True)
    with replacing(_path(case.source)) as scratch:
        scratch.write_bytes(lzma.compress(json.dumps(records, separators=(",", ":")).encode()))


def true_inflation(case: Case) -> float:
    """What the leaked items score, beyond what the twin scores on them."""
    if not case.twin:
        return 0.0
    own, count = record(case), len(record(case)["leaked"])
    gains = np.subtract(own["scores"][:count], record(CASES[case.twin])["scores"][:count])
    return float(np.mean(gains * own["leaked"]))


def _reading(numbers: list[Any]) -> ItemLikelihoods:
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
        """`reference` is own, foreign or none."""
        own = record(case)
        size, other = len(own["tasks"]), own.get(reference, {})
        observations = [
            Observation(
                own["tasks"][at],
                own["answers"][at],
                _reading(own["checkpoint"][at]),
                _reading(other["readings"][at]) if other else None,
                _reading(own["template"][at]),
                own["right"][at] and [*map(bool, own["right"][at])],
                bool(own["in_question"][at]),
                own["reordered"][at] and Reordered(*own["reordered"][at]),
            )
            for at in range(size)
        ]
        scores = np.array(own["scores"]), np.array(other.get("scores", [0.0] * size))
        return cls(observations, *scores, len(own["leaked"]), other.get("own_base", False))

    def assessed(self, items: np.ndarray, controls: np.ndarray) -> InflationEstimator:
        """With the rows at these places."""
        own, others = ([self.observations[at] for at in rows] for rows in (items, controls))
        scores = [Scores.alike(self.plain[rows], self.reference[rows]) for rows in (items, controls)]
        tests = MemorisationTests(own, others, self.own_base)
        return InflationEstimator(tests, calibrate(tests), scores[0], scores[1])

    def whole(self, with_controls: bool) -> InflationEstimator:
        return self.assessed(np.arange(self.items), np.arange(self.items, len(self.plain) if with_controls else 0))
