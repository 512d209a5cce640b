"""Whether the reference seems to know the items itself. It would then hide the same leak in the checkpoint."""

import dataclasses
from collections.abc import Sequence
from enum import StrEnum, auto
from statistics import fmean

import numpy as np
from scipy.stats import fisher_exact

from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS, Mixture
from deconiep_lm_eval.stats.verbatim_tests import run_verbatim_tests

# Nats for each token. Questions that a model has not seen seldom cost it so little.
_BY_HEART = 1.5
_LONG_ANSWER, _RECITED_SHARE = 6, 0.15


class Doubt(StrEnum):
    """Why a reference may hide a leak. Its scores show the first four, and its lineage the others."""

    SAME_SCORES = auto()
    KNOWS_QUESTIONS = auto()
    RECITES_ANSWERS = auto()
    MORE_MEMORISED = auto()
    BASE_NOT_FOUND = auto()
    INFLATED_ON_BOARD = auto()


def reference_doubt(tests: MemorisationTests, right: np.ndarray) -> Doubt | None:
    """Why the reference seems to know the items, or None. `right` marks those that it answers correctly."""
    items = tests.items
    if not tests.has_reference or len(items) < 2:
        return None
    if all(abs(item.familiarity.prompt) + abs(item.familiarity.answer) < 1e-4 for item in items):
        return Doubt.SAME_SCORES
    if _knows_questions(items, right):
        return Doubt.KNOWS_QUESTIONS
    if _recites_answers(items):
        return Doubt.RECITES_ANSWERS
    # Usable controls show that it does not. A draft is the checkpoint's text, which says nothing of its memory.
    if tests.validity == "usable" or tests.significant or any(item.familiarity.draft is not None for item in items):
        return None
    swapped = [dataclasses.replace(item, checkpoint=item.baseline, reference=item.checkpoint) for item in items]
    findings = run_verbatim_tests(swapped, (), own_base=False).findings
    return Doubt.MORE_MEMORISED if any(finding.is_significant for finding in findings) else None


def _knows_questions(items: Sequence[Observation], right: np.ndarray) -> bool:
    """Whether the reference knows all questions, or a group of them, by heart and answers those correctly."""
    losses = np.array([item.baseline.question.loss for item in items])
    if np.median(losses) <= _BY_HEART and right.mean() >= 0.95:
        return True
    ease = -np.log(losses.clip(0.05, 20))
    known = Mixture.fitted(ease).probability(ease) > 0.5
    if not 0 < known.sum() < len(items) or np.median(losses[known]) > _BY_HEART or right[known].mean() < 0.9:
        return False
    table = [[(right & group).sum(), (~right & group).sum()] for group in (known, ~known)]
    return bool(right[known].mean() - right[~known].mean() >= 0.15 and fisher_exact(table, "greater").pvalue < 1e-3)


def _recites_answers(items: Sequence[Observation]) -> bool:
    with_choices = [(item, item.right) for item in items if item.right and item.familiarity.choice is not None]
    answers = [item.baseline.answers[right.index(True)] for item, right in with_choices]
    recited = [-answer.after_opening < 0.3 * (answer.tokens - 1) for answer in answers if answer.tokens >= _LONG_ANSWER]
    return len(recited) >= MIN_CONTROLS and fmean(recited) >= _RECITED_SHARE
