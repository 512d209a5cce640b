"""The figures that are not an RC or a BUD: similarity, filtering at each leaked share, and Theorem 1."""

import math

import numpy as np
from scipy.stats import sem

from deconiep_lm_eval.harness.grading import score_array
from deconiep_lm_eval.methods.filter import predicted_score
from deconiep_lm_eval.research.experiments.outcome import CellResult, ResultRow
from deconiep_lm_eval.research.experiments.sets import SIMILARITY
from deconiep_lm_eval.stats.intervals import Estimate

LEAKED_SHARES = (0.0, 0.1, 0.3, 0.5, 0.7, 0.9)


def _figure(name: str, estimate: Estimate) -> ResultRow:
    return {name: estimate.value, f"{name}_margin": min(1.0, estimate.margin)}


def similarity_rows(outcome: CellResult) -> list[ResultRow]:
    """The mean cosine between a prompt and itself under δ, and under a paraphrase (paper, 5.4)."""
    if not outcome.has(SIMILARITY):
        return []
    row = outcome.about | {"items": len(outcome.records[SIMILARITY]["perturbed"])}
    for name in ("perturbed", "paraphrased"):
        if cosines := outcome.records[SIMILARITY][name]:
            row |= _figure(name, Estimate(float(np.mean(cosines)), float(sem(cosines, ddof=0))))
    return [row]


def filtering_rows(outcome: CellResult) -> list[ResultRow]:
    """A filter's score at each leaked share s: the exact split weighted by s, and the domain split by 1 − s."""
    if not (outcome.has("exact") and outcome.has("domain")):
        return []
    filtered, plain, twin = (
        [score_array(outcome.graded(split, model)) for split in ("exact", "domain")]
        for model in ("graded", "plain", "twin")
    )
    (exact, domain), (leaked, unleaked) = filtered, (float(scores.mean()) for scores in plain)
    missed, false_alarms = float((~np.isnan(exact)).mean()), float(np.isnan(domain).mean())
    rates = {"missed": missed, "false_alarms": false_alarms, "leaked": leaked, "unleaked": unleaked}
    rows = []
    for share in LEAKED_SHARES:
        weights = np.repeat([share / len(exact), (1 - share) / len(domain)], [len(exact), len(domain)])
        row = outcome.about | rates | {"value": share, "items": int((weights > 0).sum())}
        for name, scores in (("filtered", filtered), ("unfiltered", plain), ("twin", twin)):
            row |= _mean_of_kept(name, np.concatenate(scores), weights)
        predicted = predicted_score(share, **rates)
        rows.append(row | {"predicted": None if math.isnan(predicted) else predicted})
    return rows


def _mean_of_kept(name: str, scores: np.ndarray, weights: np.ndarray) -> ResultRow:
    kept = ~np.isnan(scores) & (weights > 0)
    if not kept.any():
        return {name: None}
    scores, weights = scores[kept], weights[kept] / weights[kept].sum()
    return _figure(name, Estimate.of(weights @ scores, weights * (scores - weights @ scores)))


def bound_rows(outcome: CellResult) -> list[ResultRow]:
    """Theorem 1's bound, √(KL / 2), beside what it bounds: |method − twin| in the probability of the right choice."""
    if not outcome.has("exact") or not (rc := outcome.score_minus_baseline("exact")):
        return []
    method, twin = outcome.graded("exact"), outcome.graded("exact", "twin")
    if any(item.gold_probability is None for item in method + twin):
        return []
    pairs = [(np.array(a.log_probs), np.array(b.log_probs)) for a, b in zip(method, twin, strict=True)]
    kl = max(0.0, float(np.mean([np.exp(log_p) @ (log_p - log_q) for log_p, log_q in pairs])))
    difference = Estimate.mean(np.array([a.expected - b.expected for a, b in zip(method, twin, strict=True)]))
    figures = _figure("gap", difference._replace(value=abs(difference.value))) | {"kl": kl, "bound": math.sqrt(kl / 2)}
    return [outcome.about | figures | _figure("rc", rc._replace(value=abs(rc.value))) | {"items": len(pairs)}]
