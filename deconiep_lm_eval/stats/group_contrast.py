"""Estimates of inflation with no controls, from the benchmark's own items that look unmemorised."""

import numpy as np

from deconiep_lm_eval.stats.intervals import Estimate, effective_items
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS, honest_lead
from deconiep_lm_eval.stats.scores import Scores

# Where the groups overlap, a higher power takes fewer memorised items for unmemorised ones, and fewer items in all.
# A line through the items would do without it, but overshoots when the mixture is off, and so raises false alarms.
_POWER = 5


def second_opinion(scores: Scores, memorised: np.ndarray) -> Estimate | None:
    """The checkpoint's lead over the reference, less its lead on the items that look least `memorised`.

    Memorised items that look innocent can only lower it. None if next to no item is unmemorised, or none is memorised.
    """
    if not memorised.any() or (1 - memorised).sum() < MIN_CONTROLS:
        return None
    weights = scores.weights * (1 - memorised) ** _POWER
    lead = float(np.average(scores.leads, weights=weights))
    return _beyond(scores, lead, weights * (scores.leads - lead) / weights.sum())


def by_regression(scores: Scores, memorised: np.ndarray) -> Estimate | None:
    line = honest_lead(scores.leads, memorised, scores.weights)
    return _beyond(scores, *line) if line and memorised.any() else None


def _beyond(scores: Scores, honest: float, shares: np.ndarray) -> Estimate:
    lead = scores.weights @ scores.leads
    return Estimate.of(lead - honest, scores.weights * (scores.leads - lead) - shares, effective_items(scores.weights))
