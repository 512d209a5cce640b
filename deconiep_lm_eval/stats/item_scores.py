"""The input of the `test` step: all that the models made of a task's items and controls, as numbers."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deconiep_lm_eval.stats.familiarity import Familiarity, most_familiar_question
from deconiep_lm_eval.stats.intervals import Estimate, weighted_mean
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods, Likelihood, Reordered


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
    answer_in_question: bool = False
    reordered: Reordered | None = None

    @property
    def baseline(self) -> ItemLikelihoods:
        """The reference's log-likelihoods, or the template model's where there is no reference."""
        return self.reference or self.template

    @cached_property
    def familiarity(self) -> Familiarity:
        """The familiarity against the baseline, which is all that the gate has while it scores."""
        return Familiarity.of(self.checkpoint, self.baseline, self.reordered)

    @cached_property
    def informed(self) -> ItemLikelihoods:
        """Each text's higher likelihood of the baseline's and the template's, as if the one had learned the other."""

        def likelier(baseline: Likelihood, template: Likelihood) -> Likelihood:
            return template if template.tokens and template.total > baseline.total else baseline

        return ItemLikelihoods(*([*map(likelier, *parts)] for parts in zip(self.baseline, self.template, strict=True)))

    @cached_property
    def beyond_template(self) -> Familiarity:
        """The familiarity that learning the template does not explain."""
        return Familiarity.of(self.checkpoint, self.informed)

    @cached_property
    def question_loss(self) -> float:
        """The checkpoint's loss on the most familiar part of the question, in nats for each token."""
        return min(20.0, max(0.05, most_familiar_question(self.checkpoint, self.informed)[1].loss))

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


@dataclass(frozen=True)
class ItemScores:
    """The log-likelihoods and grades of a task's distinct items and of its controls."""

    items: Sequence[Observation]
    controls: Sequence[Observation]
    grades: Grades
    control_grades: Grades
    own_base: bool
    """Whether the reference is taken for the checkpoint as it was before some further training."""
