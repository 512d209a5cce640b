"""The figures that are not an RC or a BUD: similarity, filtering at each leaked share, and Theorem 1."""

import math

import numpy as np

from deconiep_lm_eval.harness.grading import score_array
from deconiep_lm_eval.methods.filter import predicted_score
from deconiep_lm_eval.research.experiments.comparison_setup import SIMILARITY
from deconiep_lm_eval.research.experiments.outcome import CellResult, ResultRow
from deconiep_lm_eval.stats.intervals import Estimate

LEAKED_SHARES = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)


def _figure(name: str, estimate: Estimate) -> ResultRow:
    return {name: estimate.value, f"{name}_margin": min(1.0, estimate.margin)}


def similarity_rows(outcome: CellResult) -> list[ResultRow]:
    if not outcome.has(SIMILARITY):
        return []
    row = outcome.about | {"items": len(outcome.records[SIMILARITY]["perturbed"])}
    for name in ("perturbed", "paraphrased"):
        if len(values := np.array(outcome.records[SIMILARITY][name])):
            row |= _figure(name, Estimate(float(values.mean()), float(values.std() / math.sqrt(len(values)))))
    return [row]


def filtering_rows(outcome: CellResult) -> list[ResultRow]:
    """A benchmark with each share of leaked items is the exact and domain splits, weighted."""
    if not (outcome.has("exact") and outcome.has("domain")):
        return []
    own, plain, twin = (
        [score_array(outcome.graded(split, model)) for split in ("exact", "domain")]
        for model in ("graded", "plain", "twin")
    )
    leaked, unleaked = (float(scores.mean()) for scores in plain)
    missed, false_alarms = float((~np.isnan(own[0])).mean()), float(np.isnan(own[1]).mean())
    facts = {"missed": missed, "false_alarms": false_alarms, "leaked": leaked, "unleaked": unleaked}
    rows = []
    for share in LEAKED_SHARES:
        weights = np.concatenate([np.full(len(s), w / len(s)) for s, w in zip(own, (share, 1 - share), strict=True)])
        row = outcome.about | facts | {"value": share, "items": int((weights > 0).sum())}
        for name, scores in (("filtered", own), ("unfiltered", plain), ("twin", twin)):
            row |= _weighted(name, np.concatenate(scores), weights)
        predicted = predicted_score(share, **facts)
        rows.append(row | {"predicted": None if math.isnan(predicted) else predicted})
    return rows


def _weighted(name: str, scores: np.ndarray, weights: np.ndarray) -> ResultRow:
    kept = ~np.isnan(scores) & (weights > 0)
    if not kept.any():
        return {name: None}
    scores, weights = scores[kept], weights[kept] / weights[kept].sum()
    return _figure(name, Estimate.of(weights @ scores, weights * (scores - weights @ scores)))


def bound_rows(outcome: CellResult) -> list[ResultRow]:
    """The theorem is about the chance of the right answer when one is drawn, not about the likeliest answer."""
    if not outcome.has("exact") or not (accuracy := outcome.gap("exact")):
        return []
    own, twin = outcome.graded("exact"), outcome.graded("exact", "twin")
    if any(each.chance is None for each in own + twin):
        return []
    pairs = [(np.array(a.log_probs), np.array(b.log_probs)) for a, b in zip(own, twin, strict=True)]
    kl = max(0.0, float(np.mean([np.exp(first) @ (first - second) for first, second in pairs])))
    gap = Estimate.mean(np.array([a.expected - b.expected for a, b in zip(own, twin, strict=True)]))
    figures = _figure("gap", gap._replace(value=abs(gap.value))) | {"kl": kl, "bound": math.sqrt(kl / 2)}
    return [outcome.about | figures | _figure("rc", accuracy._replace(value=abs(accuracy.value))) | {"items": len(own)}]
