"""The input of the `test` step: all that the models made of a task's items and controls, as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np

from deconiep_lm_eval.stats.intervals import Estimate, weighted_mean
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods, Reordered


@dataclass(frozen=True, eq=False)
class Observation:
    """An item's log-likelihoods by each model. `right` marks the right `answers`, or is None if nothing can say."""

    task: str
    answers: Sequence[str]
    checkpoint: ItemLikelihoods
    reference: ItemLikelihoods | None
    template: ItemLikelihoods
    """The log-likelihoods by a model of the benchmark's other items."""
    right: Sequence[bool] | None
    reordered: Reordered | None = None
    is_known_leak: bool = False
    """Whether the gate is to open on it, since the training data holds it. No test of memorisation looks at this."""

    @property
    def baseline(self) -> ItemLikelihoods:
        """The reference's log-likelihoods, or the template model's where there is no reference."""
        return self.reference or self.template

    @cached_property
    def is_right(self) -> bool:
        return bool(self.right and self.right[self.checkpoint.favourite])

    @cached_property
    def gold(self) -> int | None:
        """The index of the checkpoint's likeliest right choice. None unless there are right and wrong ones."""
        right = [choice for choice, is_right in enumerate(self.right or ()) if is_right]
        return max(right, key=self.checkpoint.totals.__getitem__) if 0 < len(right) < len(self.answers) else None


@dataclass(frozen=True)
class Grades:
    """Each item's score on the task's metric by each model, and its share of the mean. A missing reference gets 0."""

    plain: np.ndarray
    reference: np.ndarray
    weights: np.ndarray

    @classmethod
    def unweighted(cls, plain: np.ndarray, reference: np.ndarray) -> "Grades":
        return cls(plain, reference, np.full(len(plain), 1 / max(1, len(plain))))

    @property
    def mean(self) -> float:
        return weighted_mean(self.plain, self.weights)

    @property
    def minus_reference(self) -> np.ndarray:
        return self.plain - self.reference

    @property
    def mean_minus_reference(self) -> Estimate:
        return Estimate.mean(self.minus_reference, self.weights)


@dataclass(frozen=True, eq=False)
class ControlSet:
    """The controls from one split, task or file."""

    source: str
    items: Sequence[Observation]
    grades: np.ndarray = field(default_factory=lambda: np.empty(0))
    """The checkpoint's. The tests of memorisation need none."""
    looks_alike: bool = True
    """Whether their texts are typed as the items' are, and are no closer to those than they are to each other."""


class Exposure(NamedTuple):
    """Which distinct items a scan of the training data `matched`, and which it could not search for."""

    matched: np.ndarray
    unsearched: np.ndarray
    is_complete: bool
    """Whether all of the data was read, and rewordings were looked for."""


@dataclass(frozen=True)
class ItemScores:
    """The log-likelihoods and grades of a task's distinct items and of its controls."""

    items: Sequence[Observation]
    grades: Grades
    controls: Sequence[ControlSet]
    same_family: bool
    """Whether the reference has the checkpoint's architecture and tokenizer."""
    is_noised_copy: bool = False
    """Whether the two models' weights differ only by scale, rounding or noise."""
    exposure: Exposure | None = None
