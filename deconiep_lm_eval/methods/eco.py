"""ECO (Liu et al., 2024): a classifier picks prompts, and noise corrupts their first embedding dimension."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.mitigation.flagging import WITHOUT_REFERENCE, detected, labelled
from deconiep_lm_eval.mitigation.host import Host
from deconiep_lm_eval.mitigation.method import Method
from deconiep_lm_eval.mitigation.prompt_noise import FirstChannelNoise
from deconiep_lm_eval.mitigation.tuning import Tuning
from deconiep_lm_eval.perturbation.embedding import sample_embeddings
from deconiep_lm_eval.perturbation.saved import SavedGenerator

# In powers of two of the strength.
_PROBE, _LONGEST_STEP = 0.25, 1.0


@dataclass(frozen=True, kw_only=True)
class ECO(Method):
    """Leaked and unleaked questions of one benchmark read alike, so a classifier of their text could only guess.
    This one is logistic, on the checkpoint's detectors: `classifier` is its weights, and then its bias."""

    name = "eco"
    position = 8

    strength: float | None = None
    steps: int = 4
    classifier: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        self._at_least(0, "strength")
        self._at_least(1, "steps")
        if self.classifier is not None and len(self.classifier) != len(WITHOUT_REFERENCE) + 1:
            raise DeconIEPError(f"classifier must be a weight for each of {', '.join(WITHOUT_REFERENCE)}, and a bias.")

    def beside(self, generator: SavedGenerator | None) -> Self:
        return self._require("classifier", "strength")

    def tuned(self, tuning: Tuning) -> Self:
        gated = self if self.classifier else dataclasses.replace(self, classifier=_fitted_classifier(tuning))
        if self.strength is not None:
            return gated
        leaked = tuning.only_leaked()

        def at(exponent: float) -> Any:
            return dataclasses.replace(gated, strength=float(f"{2**exponent:.3g}"))

        # It starts from noise as large as a whole embedding.
        start = math.log2(float(sample_embeddings(tuning.host.lm.model).norm(dim=-1).mean()))
        return at(zeroth_order_root(lambda x: float(leaked.gaps([at(x)])[0].mean()), start, self.steps))

    def respond(self, host: Host, requests: Sequence[Any]) -> list[Any]:
        items, (*weights, bias) = host.asked(requests), self.classifier or ()
        logits = detected(host, items, WITHOUT_REFERENCE) @ np.array(weights) + bias
        noise = FirstChannelNoise(self.strength or 0.0, host.seed)
        flagged = [item for item, logit in zip(items, logits, strict=True) if logit > 0]
        host.counts.update(items=len(items), flagged=len(flagged))
        return host.routed(requests, flagged, lambda some: host.answer(some, noise))


def _fitted_classifier(tuning: Tuning) -> tuple[float, ...]:
    values, leaked = labelled(tuning, WITHOUT_REFERENCE)
    scaler = StandardScaler().fit(values)
    fitted = LogisticRegression(class_weight="balanced").fit(scaler.transform(values), leaked)
    weights = fitted.coef_[0] / scaler.scale_
    return (*map(float, weights), float(fitted.intercept_[0] - weights @ scaler.mean_))


def zeroth_order_root(gap: Callable[[float], float], start: float, steps: int) -> float:
    """Of the points tried, the one where a falling function is nearest 0. Two points give each step its slope."""
    tried: dict[float, float] = {}
    x = start
    for _ in range(steps):
        for point in {x - _PROBE, x + _PROBE} - tried.keys():
            tried[point] = gap(point)
        left, right = tried[x - _PROBE], tried[x + _PROBE]
        slope, value = (right - left) / (2 * _PROBE), (left + right) / 2
        # On a plateau, or where noise turns the slope, only the sign is a guide.
        step = -value / slope if slope < 0 else np.sign(value) * _LONGEST_STEP
        x += float(np.clip(step, -_LONGEST_STEP, _LONGEST_STEP))
    return min(tried, key=lambda point: (abs(tried[point]), point))
