"""Whether the reference seems to know the items itself. It would then hide the same leak in the checkpoint."""

import dataclasses
from collections.abc import Sequence
from statistics import fmean

import numpy as np
from scipy.stats import fisher_exact

from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS, Mixture
from deconiep_lm_eval.stats.observation import Observation
from deconiep_lm_eval.stats.verbatim_tests import word_for_word

# Nats for each token. Questions that a model has not seen seldom cost it so little.
_BY_HEART = 1.5
_LONG_ANSWER, _RECITED_SHARE = 6, 0.15


def reference_doubt(tests: MemorisationTests, right: np.ndarray) -> str | None:
    """Why it seems so, if it does. `right` says which items the reference answers correctly."""
    items = tests.items
    if not tests.has_reference or len(items) < 2:
        return None
    if all(abs(item.familiarity.prompt) + abs(item.familiarity.answer) < 1e-4 for item in items):
        return "it reads every item exactly as the checkpoint does"
    if _knows_questions(items, right):
        return "it knows many questions word for word, and answers those correctly"
    if _recites_answers(items):
        return "it recites many long answers word for word"
    # Usable controls show that it does not. A draft is the checkpoint's own text, which says nothing of its memory.
    if tests.validity == "usable" or tests.significant or any(item.familiarity.draft is not None for item in items):
        return None
    swapped = [dataclasses.replace(item, checkpoint=item.baseline, reference=item.checkpoint) for item in items]
    findings = word_for_word(swapped, (), own_base=False).findings
    return (
        "it shows the signs of memorisation that the checkpoint lacks"
        if any(s.is_significant for s in findings)
        else None
    )


def _knows_questions(items: Sequence[Observation], right: np.ndarray) -> bool:
    losses = np.array([item.baseline.question.loss for item in items])
    if np.median(losses) <= _BY_HEART and right.mean() >= 0.95:
        return True
    known = Mixture.fitted(-np.log(losses.clip(0.05, 20))).probability(-np.log(losses.clip(0.05, 20))) > 0.5
    if not 0 < known.sum() < len(items) or np.median(losses[known]) > _BY_HEART or right[known].mean() < 0.9:
        return False
    table = [[(right & group).sum(), (~right & group).sum()] for group in (known, ~known)]
    return bool(right[known].mean() - right[~known].mean() >= 0.15 and fisher_exact(table, "greater").pvalue < 1e-3)


def _recites_answers(items: Sequence[Observation]) -> bool:
    given = [(item, item.right) for item in items if item.right and item.familiarity.choice is not None]
    answers = [item.baseline.answers[right.index(True)] for item, right in given]
    recited = [-answer.after_opening < 0.3 * (answer.tokens - 1) for answer in answers if answer.tokens >= _LONG_ANSWER]
    return len(recited) >= MIN_CONTROLS and fmean(recited) >= _RECITED_SHARE
