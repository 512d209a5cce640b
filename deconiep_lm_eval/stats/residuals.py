"""Each item's residual from a regression on the controls, for each of a few measures.

The predictors are what no leak into the checkpoint can change: the log-likelihoods of the reference and of the
template's model, the item's length and its subject. They take out most of what makes one item harder than another.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods, Likelihood, of_choice
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS
from deconiep_lm_eval.stats.regression import LinearFit

_MIN_SUBJECT_CONTROLS, _MIN_SHARE_OF_EXPECTED, _LONG_ANSWER_TOKENS = 5, 1 / 3, 4
# The checkpoint's value, then its predictors: the baseline's, the template's and a length. None if the item has none.
MeasureRow = Sequence[float] | None


def _text(item: Observation, pick: Callable[[ItemLikelihoods], Likelihood], slack: float) -> MeasureRow:
    """−log(slack − log-likelihood) of the picked text by each model, and the log of its length."""
    if not (length := pick(item.checkpoint).tokens):
        return None
    models = (item.checkpoint, item.baseline, item.template)
    return [*(-math.log(slack - max(-1e6, pick(model).total)) for model in models), math.log(length)]


def _question(item: Observation) -> MeasureRow:
    return _text(item, lambda model: of_choice(model.questions, item.gold), 4)


def _wording(item: Observation) -> MeasureRow:
    """The row of a long answer without its first token, which is where knowledge counts most."""
    gold = item.gold
    if of_choice(item.checkpoint.answers, gold).tokens < _LONG_ANSWER_TOKENS:
        return None
    return _text(item, lambda model: (answer := of_choice(model.answers, gold))._replace(total=answer.after_opening), 1)


def _margin(item: Observation) -> MeasureRow:
    """asinh(the right choice's log-likelihood − the best wrong one's). Without choices, whether the answer is right."""
    if (gold := item.gold) is None:
        question = _question(item)
        # A draft is the checkpoint's text, so the reference's score of it tells nothing of how hard the item is.
        return [float(item.is_right), *question[1:]] if question and (item.right or not item.answers) else None
    wrong = [choice for choice, is_right in enumerate(item.right or ()) if not is_right]

    def margin(values: Sequence[float]) -> float:
        return math.asinh(max(values[gold], -1e6) - max(-1e6, *(values[choice] for choice in wrong)))

    lengths = [-answer.tokens for answer in item.checkpoint.answers]
    return [*(margin(model.totals) for model in (item.checkpoint, item.baseline, item.template)), margin(lengths)]


MEASURES: dict[str, Callable[[Observation], MeasureRow]] = {
    "question": _question,
    "closing": lambda item: _text(item, lambda model: of_choice(model.closings, item.gold), 4),
    "wording": _wording,
    "answer": lambda item: _text(item, lambda model: of_choice(model.answers, item.gold), 1),
    "margin": _margin,
}


class Residuals(NamedTuple):
    """A value for each item and each control. NaN where it lacks the measure, or its subject has too few controls."""

    items: np.ndarray
    controls: np.ndarray

    def without_nan(self) -> "Residuals":
        return Residuals(*(side[~np.isnan(side)] for side in self))


def subject_numbers(items: Sequence[Observation], controls: Sequence[Observation]) -> tuple[np.ndarray, ...]:
    """Each item's and control's subject, or -1 where that has too few controls. All are 0 if they share no task."""
    counts = Counter(control.task for control in controls)
    if not (shared := counts.keys() & {item.task for item in items}):
        return np.zeros(len(items), int), np.zeros(len(controls), int)
    # All of a subject's items share the error of its few controls, which a test of the whole would not allow for.
    expected = {task: size / len(items) * len(controls) for task, size in Counter(i.task for i in items).items()}
    covered = [t for t in shared if counts[t] >= max(_MIN_SUBJECT_CONTROLS, expected[t] * _MIN_SHARE_OF_EXPECTED)]
    numbers = {task: number for number, task in enumerate(sorted(covered))}
    return tuple(np.array([numbers.get(item.task, -1) for item in side]) for side in (items, controls))


def measure_table(items: Sequence[Observation], measure: str) -> np.ndarray:
    """Each item's `MeasureRow`, or NaNs."""
    return np.array([MEASURES[measure](item) or [math.nan] * 4 for item in items]).reshape(-1, 4)


def design_matrix(predictors: np.ndarray, subjects: np.ndarray, count: int) -> np.ndarray:
    """The predictors, and an indicator column for each of `count` subjects."""
    return np.column_stack([predictors, subjects[:, None] == np.arange(count)])


def residuals(tables: Sequence[np.ndarray], subjects: Sequence[np.ndarray]) -> Residuals | None:
    """One measure's residuals, from the items' and the controls' tables. None if too few of either have the measure."""
    kept = [~np.isnan(table[:, 0]) & (subject >= 0) for table, subject in zip(tables, subjects, strict=True)]
    covered = np.flatnonzero(np.bincount(subjects[1][kept[1]]) >= _MIN_SUBJECT_CONTROLS)
    kept = [rows & np.isin(subject, covered) for rows, subject in zip(kept, subjects, strict=True)]
    if min(rows.sum() for rows in kept) < MIN_CONTROLS:
        return None
    designs = [design_matrix(t[:, 1:], s, subjects[1].max() + 1) for t, s in zip(tables, subjects, strict=True)]
    fit = LinearFit.of(designs[1][kept[1]], tables[1][kept[1], 0])
    items, controls = (
        np.where(rows, table[:, 0] - design @ fit.coefficients, np.nan)
        for rows, table, design in zip(kept, tables, designs, strict=True)
    )
    # Leave-one-out: each control is compared with a fit to the others, as an item is.
    controls[kept[1]] /= np.maximum(1e-3, 1 - fit.leverages)
    # Floating-point noise must not rank items that the reference scores just as the checkpoint does.
    return Residuals(items.round(4), controls.round(4))
