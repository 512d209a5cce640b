"""Made-up log-likelihoods whose truth is known."""

import math

import numpy as np

from deconiep_lm_eval.stats import evidence
from deconiep_lm_eval.stats.item_scores import ControlSet, Grades, ItemScores, Observation
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods, Likelihood
from deconiep_lm_eval.stats.verdict import Criteria


def _likelihoods(question, margin):
    def scores(loss, tokens):
        return Likelihood(-loss, False, tokens, -loss / tokens)

    return ItemLikelihoods([scores(question, 20)], [scores(7 - margin, 2), scores(7, 2)])


def observations(
    count, leaked=0.0, skill=0.6, familiar=0.0, harder=0.0, whole=True, reference=True, task="task", seed=0
):
    """The reference is right on 0.6 of the items, and the checkpoint on about `skill` of those that did not leak.

    The first `leaked` share of them did, as `whole` items or as their answers alone.
    """
    rng, items = np.random.default_rng(seed), []
    for index in range(count):
        is_leaked, loss, hardness = index < leaked * count, rng.uniform(50, 80), rng.uniform() + harder
        gain = rng.normal(1.2, 0.2) if is_leaked and whole else rng.normal(familiar, 0.1)
        margin = 6 if is_leaked else 4 * (skill - hardness) + rng.normal(0, 0.3)
        checkpoint, base = _likelihoods(loss / math.exp(gain), margin), _likelihoods(loss, 4 * (0.6 - hardness))
        template = _likelihoods(2 * loss * rng.uniform(0.9, 1.1), -1)
        items.append(Observation(task, [" a", " b"], checkpoint, base if reference else None, template, [True, False]))
    return items


def control_sets(*sets):
    return [
        ControlSet(f"split {at}", items, np.array([item.is_right for item in items], float))
        for at, items in enumerate(filter(None, sets))
    ]


def evidence_of(items, *controls, own_base=True, tolerance=0.02, **criteria):
    by_reference = [bool(item.reference) and item.reference.favourite == 0 for item in items]
    grades = Grades.unweighted(np.array([item.is_right for item in items], float), np.array(by_reference, float))
    scores = ItemScores(items, grades, control_sets(*controls), own_base and items[0].reference is not None)
    return evidence.test(scores, Criteria(tolerance, **criteria))
