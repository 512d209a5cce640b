"""How far each item lies above what the controls lead one to expect of it, on each of a few measures.

The expectation is a line through the controls, from what no leak into the checkpoint can change: how the reference and
the template's model read an item, its length and its subject. That takes out most of what makes one item harder.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods
from deconiep_lm_eval.stats.likelihood import UNSCORED, Likelihood
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS
from deconiep_lm_eval.stats.observation import Observation

_LEAST_OF_A_SUBJECT, _LEAST_OF_ITS_DUE, _LONG_ANSWER = 5, 1 / 3, 4
# An item's value, and then what predicts it. None where the item has no such measure.
Covariates = Sequence[float] | None


def _text(item: Observation, pick: Callable[[ItemLikelihoods], Likelihood], slack: float) -> Covariates:
    if not (length := pick(item.checkpoint).tokens):
        return None
    readings = (item.checkpoint, item.baseline, item.template)
    return [*(-math.log(slack - max(-1e6, pick(each).total)) for each in readings), math.log(length)]


def _of_gold(each: Sequence[Likelihood], item: Observation) -> Likelihood:
    return each[(item.gold or 0) if len(each) > 1 else 0] if each else UNSCORED


def _wording(item: Observation) -> Covariates:
    """Of a long answer after its first token, which is where knowledge counts most."""
    if _of_gold(item.checkpoint.answers, item).tokens < _LONG_ANSWER:
        return None
    return _text(item, lambda reading: (own := _of_gold(reading.answers, item))._replace(total=own.after_opening), 1)


def _margin(item: Observation) -> Covariates:
    if (gold := item.gold) is None:
        asked = _text(item, lambda reading: _of_gold(reading.questions, item), 4)
        # The reference reads a draft, which is the checkpoint's own, so it tells nothing of how hard the item is.
        return [float(item.is_right), *asked[1:]] if asked and (item.right or not item.answers) else None
    wrong = [at for at, is_right in enumerate(item.right or ()) if not is_right]

    def lead(values: Sequence[float]) -> float:
        return math.asinh(max(values[gold], -1e6) - max(-1e6, *(values[at] for at in wrong)))

    lengths = [-answer.tokens for answer in item.checkpoint.answers]
    return [*(lead(each.totals) for each in (item.checkpoint, item.baseline, item.template)), lead(lengths)]


MEASURES: dict[str, Callable[[Observation], Covariates]] = {
    "question": lambda item: _text(item, lambda reading: _of_gold(reading.questions, item), 4),
    "closing": lambda item: _text(item, lambda reading: _of_gold(reading.closings, item), 4),
    "wording": _wording,
    "answer": lambda item: _text(item, lambda reading: _of_gold(reading.answers, item), 1),
    "margin": _margin,
}


class Residuals(NamedTuple):
    """NaN for one that has no such measure, or too few controls of its subject."""

    items: np.ndarray
    controls: np.ndarray

    def known(self, items: np.ndarray | bool = True, controls: np.ndarray | bool = True) -> "Residuals":
        return Residuals(*(each[~np.isnan(each) & kept] for each, kept in zip(self, (items, controls), strict=True)))


def subjects_of(items: Sequence[Observation], controls: Sequence[Observation]) -> tuple[np.ndarray, np.ndarray]:
    """A number for each one's subject, or -1 where that has too few controls. Those of other tasks serve all alike."""
    counts = Counter(control.task for control in controls)
    if not (shared := counts.keys() & {item.task for item in items}):
        return np.zeros(len(items), int), np.zeros(len(controls), int)
    # All of a subject's items share the error of its few controls, which a test of the whole would not allow for.
    due = {task: count / len(items) * len(controls) for task, count in Counter(item.task for item in items).items()}
    covered = sorted(task for task in shared if counts[task] >= max(_LEAST_OF_A_SUBJECT, due[task] * _LEAST_OF_ITS_DUE))
    numbers = {task: at for at, task in enumerate(covered)}
    own, other = (np.array([numbers.get(each.task, -1) for each in side]) for side in (items, controls))
    return own, other


def table_of(items: Sequence[Observation], measure: str) -> np.ndarray:
    rows = [MEASURES[measure](item) for item in items]
    return np.array([row or [math.nan] * 4 for row in rows]).reshape(-1, 4)


def design_of(predictors: np.ndarray, subjects: np.ndarray, count: int) -> np.ndarray:
    return np.column_stack([predictors, subjects[:, None] == np.arange(count)])


def residuals(tables: Sequence[np.ndarray], subjects: Sequence[np.ndarray]) -> Residuals | None:
    """Both are for the items and then for the controls. None if too few of either have the measure."""
    kept = [~np.isnan(table[:, 0]) & (subject >= 0) for table, subject in zip(tables, subjects, strict=True)]
    count = subjects[1].max() + 1
    covered = np.flatnonzero(np.bincount(subjects[1][kept[1]]) >= _LEAST_OF_A_SUBJECT)
    kept = [rows & np.isin(subject, covered) for rows, subject in zip(kept, subjects, strict=True)]
    if min(each.sum() for each in kept) < MIN_CONTROLS:
        return None
    designs = [design_of(t[k, 1:], s[k], count) for t, s, k in zip(tables, subjects, kept, strict=True)]
    solver = np.linalg.pinv(designs[1], 1e-6)
    line, found = solver @ tables[1][kept[1], 0], [np.full(len(each), np.nan) for each in kept]
    for own, table, design, rows in zip(found, tables, designs, kept, strict=True):
        own[rows] = table[rows, 0] - design @ line
    # Each control is held against the line through the others, as an item is.
    found[1][kept[1]] /= np.maximum(1e-3, 1 - np.einsum("ij,ji->i", designs[1], solver))
    # Rounding must not rank items that the reference reads just as the checkpoint does.
    return Residuals(*(each.round(4) for each in found))
