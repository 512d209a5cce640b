"""Detect, then filter (paper, B): drop the flagged items and score the rest."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Literal, Self

import numpy as np
from pydantic import Field
from sklearn.metrics import roc_auc_score

from deconiep_lm_eval import Checkpoint, DeconIEPError, Method, Tuning, UnsupportedError
from deconiep_lm_eval.harness.grading import Graded, graded_with
from deconiep_lm_eval.harness.items import Question
from deconiep_lm_eval.harness.task_texts import texts_of
from deconiep_lm_eval.methods.base.flagging import detected, labelled
from deconiep_lm_eval.stats.detectors import DETECTORS


@dataclass(frozen=True, kw_only=True)
class Filter(Method):
    name = "filter"
    access = "black-box"
    position = 9

    detector: Literal["loss", "zlib", "reference", "min_k", "min_k_plus_plus"] | None = None
    false_positive_rate: Annotated[float, Field(ge=0, lt=1)] = 0.1
    threshold: float | None = None

    def __post_init__(self) -> None:
        if self.threshold is not None and self.detector is None:
            raise DeconIEPError("A threshold needs its detector. Name one.")

    def beside(self, generator: object) -> Self:
        raise UnsupportedError(
            "method=filter drops items, which a model cannot do. Run `deconiep compare --methods filter`."
        )

    def tuned(self, tuning: Tuning) -> Self:
        if self.threshold is not None:
            return self
        names: list = [self.detector] if self.detector else list(DETECTORS)
        values, leaked = labelled(tuning, names)
        best = int(np.argmax([roc_auc_score(leaked, column) for column in values.T]))
        threshold = float(np.quantile(values[~leaked, best], 1 - self.false_positive_rate))
        return dataclasses.replace(self, detector=names[best], threshold=threshold)

    def scores(self, checkpoint: Checkpoint, questions: Sequence[Question]) -> list[Graded]:
        plain = graded_with(checkpoint.plain, questions)
        texts = texts_of(questions, checkpoint.model.locator())
        flags = detected(checkpoint, texts, [str(self.detector)])[:, 0] > self.threshold
        return [Graded(None if flagged else item.score) for item, flagged in zip(plain, flags, strict=True)]


def predicted_score(leaked_share: float, missed: float, false_alarms: float, leaked: float, unleaked: float) -> float:
    """Equation 9: the mean of the plain scores, `leaked` and `unleaked`, weighted by the share of each that is kept.

    `missed` and `false_alarms` are the detector's FNR and FPR. NaN if no item is kept.
    """
    kept_unleaked, kept_leaked = (1 - leaked_share) * (1 - false_alarms), leaked_share * missed
    kept = kept_unleaked + kept_leaked
    return (kept_unleaked * unleaked + kept_leaked * leaked) / kept if kept else float("nan")
