"""The detectors. Each gives an item's text a score, and a higher score is more like memorised text."""

import math
import zlib
from collections.abc import Callable, Sequence
from statistics import fmean
from typing import NamedTuple

from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods, Likelihood

_LEAST_LIKELY_SHARE = 0.2


class Passage(NamedTuple):
    """One text, and its log-likelihoods by the checkpoint and by the reference, whose tokenizers may differ."""

    text: str
    checkpoint: Likelihood
    reference: Likelihood


def _least_likely(values: Sequence[float]) -> float:
    """The mean of the lowest fifth of the tokens' values (Min-K%). NaN from an engine that gives none."""
    return fmean(sorted(values)[: max(1, int(len(values) * _LEAST_LIKELY_SHARE))] or [math.nan])


DETECTORS: dict[str, Callable[[Passage], float]] = {
    "loss": lambda p: -p.checkpoint.loss,
    "zlib": lambda p: p.checkpoint.total / len(zlib.compress(p.text.encode())),
    "reference": lambda p: (p.checkpoint.total - p.reference.total) / p.checkpoint.tokens,
    "min_k": lambda p: _least_likely(p.checkpoint.log_probs),
    "min_k_plus_plus": lambda p: _least_likely(p.checkpoint.standardised),
}


def signals(
    question: str, answers: Sequence[str], checkpoint: ItemLikelihoods, reference: ItemLikelihoods
) -> dict[str, float]:
    """Each detector's score of the prompt and of the checkpoint's favourite answer. None needs the right answer."""
    passages = {"prompt": Passage(question, checkpoint.question, reference.question_as(checkpoint))}
    if answers:
        best = checkpoint.favourite
        passages["answer"] = Passage(answers[best], checkpoint.answers[best], reference.answers[best])
    return {
        f"{part}_{name}": detector(passage)
        for part, passage in passages.items()
        if passage.checkpoint.tokens
        for name, detector in DETECTORS.items()
    }
