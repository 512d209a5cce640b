"""Made-up readings whose truth is known."""

import math

import numpy as np

from deconiep_lm_eval.stats.calibration import calibrate
from deconiep_lm_eval.stats.inflation import InflationEstimator
from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods
from deconiep_lm_eval.stats.likelihood import Likelihood
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.observation import Observation
from deconiep_lm_eval.stats.scores import Scores


def _reading(question, lead):
    def scores(loss, tokens):
        return Likelihood(-loss, False, tokens, -loss / tokens)

    return ItemLikelihoods([scores(question, 20)], [scores(7 - lead, 2), scores(7, 2)])


def observations(
    count, leaked=0.0, skill=0.6, familiar=0.0, harder=0.0, whole=True, reference=True, task="task", seed=0
):
    """The reference is right on 0.6 of the items, and the checkpoint on about `skill` of those that did not leak.

    The first `leaked` share of them did, as `whole` items or as their answers alone.
    """
    rng, found = np.random.default_rng(seed), []
    for index in range(count):
        is_leaked, loss, hardness = index < leaked * count, rng.uniform(50, 80), rng.uniform() + harder
        gain = rng.normal(1.2, 0.2) if is_leaked and whole else rng.normal(familiar, 0.1)
        lead = 6 if is_leaked else 4 * (skill - hardness) + rng.normal(0, 0.3)
        own, other = _reading(loss / math.exp(gain), lead), _reading(loss, 4 * (0.6 - hardness))
        template = _reading(2 * loss * rng.uniform(0.9, 1.1), -1)
        found.append(Observation(task, [" a", " b"], own, other if reference else None, template, [True, False]))
    return found


def assessed(items, controls=(), own_base=True, audited=1, trust_reference=False):
    def scores(side):
        by_reference = [bool(each.reference) and each.reference.favourite == 0 for each in side]
        return Scores.alike(np.array([each.is_right for each in side], float), np.array(by_reference, float))

    tests = MemorisationTests(items, controls, own_base and items[0].reference is not None, audited)
    return InflationEstimator(tests, calibrate(tests), scores(items), scores(controls), trust_reference)
