"""ECO (Liu et al., 2024): a classifier picks prompts, and noise corrupts their first embedding dimension."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from pydantic import NonNegativeFloat, PositiveInt
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from deconiep_lm_eval import Checkpoint, DeconIEPError, Method, Tuning
from deconiep_lm_eval.backends.perturbation import sample_embeddings
from deconiep_lm_eval.methods.base.flagging import WITHOUT_REFERENCE, detected, labelled
from deconiep_lm_eval.methods.base.prompt_noise import FirstChannelNoise

# In powers of two of the strength.
_PROBE, _LONGEST_STEP = 0.25, 1.0


@dataclass(frozen=True, kw_only=True)
class ECO(Method):
    """ECO with a logistic classifier on the checkpoint's detectors: `classifier` is its weights, and then its bias.

    Leaked and unleaked questions of one benchmark look alike, so a classifier of their text could only guess.
    """

    name = "eco"
    position = 8
    needs_settings = ("classifier", "strength")

    strength: NonNegativeFloat | None = None
    steps: PositiveInt = 4
    classifier: tuple[float, ...] | None = None

    def __post_init__(self) -> None:
        if self.classifier is not None and len(self.classifier) != len(WITHOUT_REFERENCE) + 1:
            raise DeconIEPError(f"classifier must be a weight for each of {', '.join(WITHOUT_REFERENCE)}, and a bias.")

    def tuned(self, tuning: Tuning) -> Self:
        gated = self if self.classifier else dataclasses.replace(self, classifier=_fitted_classifier(tuning))
        if self.strength is not None:
            return gated

        def with_strength(exponent: float) -> Any:
            return dataclasses.replace(gated, strength=float(f"{2**exponent:.3g}"))

        def score_minus_twin(exponent: float) -> float:
            return float(tuning.only_leaked().scores_minus_twin([with_strength(exponent)])[0].mean())

        # It starts from noise as large as a whole embedding.
        start = math.log2(float(sample_embeddings(tuning.checkpoint.lm.model).norm(dim=-1).mean()))
        return with_strength(zeroth_order_root(score_minus_twin, start, self.steps))

    def respond(self, checkpoint: Checkpoint, requests: Sequence[Any]) -> list[Any]:
        items, (*weights, bias) = checkpoint.items(requests), self.classifier or ()
        logits = detected(checkpoint, [item.text for item in items], WITHOUT_REFERENCE) @ np.array(weights) + bias
        noise = FirstChannelNoise(self.strength or 0.0, checkpoint.seed)
        flagged = [item for item, logit in zip(items, logits, strict=True) if logit > 0]
        checkpoint.counts.update(items=len(items), flagged=len(flagged))
        return checkpoint.routed(requests, flagged, lambda chosen: checkpoint.answer(chosen, noise))


def _fitted_classifier(tuning: Tuning) -> tuple[float, ...]:
    values, leaked = labelled(tuning, WITHOUT_REFERENCE)
    scaler = StandardScaler().fit(values)
    fitted = LogisticRegression(class_weight="balanced").fit(scaler.transform(values), leaked)
    weights = fitted.coef_[0] / scaler.scale_
    return (*map(float, weights), float(fitted.intercept_[0] - weights @ scaler.mean_))


def zeroth_order_root(falling: Callable[[float], float], start: float, steps: int) -> float:
    """The point tried where `falling` is nearest 0, in Newton steps whose slope is a central difference."""
    tried: dict[float, float] = {}
    x = start
    for _ in range(steps):
        for point in {x - _PROBE, x + _PROBE} - tried.keys():
            tried[point] = falling(point)
        left, right = tried[x - _PROBE], tried[x + _PROBE]
        slope, value = (right - left) / (2 * _PROBE), (left + right) / 2
        # On a plateau, or where noise turns the slope, only the sign is a guide.
        step = -value / slope if slope < 0 else np.sign(value) * _LONGEST_STEP
        x += float(np.clip(step, -_LONGEST_STEP, _LONGEST_STEP))
    return min(tried, key=lambda point: (abs(tried[point]), point))
