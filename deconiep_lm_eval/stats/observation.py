"""One item as detection sees it: numbers, and no text but its answers, which are only compared."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from deconiep_lm_eval.harness.option_order import Reordered
from deconiep_lm_eval.stats.familiarity import Familiarity, most_familiar_question
from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods


@dataclass(frozen=True, eq=False)
class Observation:
    """`right` says of each of `answers` whether it is, or is None if nothing can say."""

    task: str
    answers: Sequence[str]
    checkpoint: ItemLikelihoods
    reference: ItemLikelihoods | None
    template: ItemLikelihoods
    """By a model of the benchmark's other items."""
    right: Sequence[bool] | None
    answer_in_question: bool = False
    reordered: Reordered | None = None

    @property
    def baseline(self) -> ItemLikelihoods:
        """The template's model stands in for a reference that is lacking."""
        return self.reference or self.template

    @cached_property
    def familiarity(self) -> Familiarity:
        """What the gate has while it scores."""
        return Familiarity.of(self.checkpoint, self.baseline, self.reordered)

    @cached_property
    def informed(self) -> ItemLikelihoods:
        """As a reference would read it that had also learned the template."""
        parts = zip(self.baseline, self.template, strict=True)
        return ItemLikelihoods(
            *(
                [max(own, other, key=lambda each: each.total) if other.tokens else own for own, other in zip(*part)]  # noqa: B905
                for part in parts
            )
        )

    @cached_property
    def beyond_template(self) -> Familiarity:
        """The familiarity that learning the template does not explain."""
        return Familiarity.of(self.checkpoint, self.informed)

    @cached_property
    def question_loss(self) -> float:
        """The checkpoint's, in nats for each token."""
        return min(20.0, max(0.05, most_familiar_question(self.checkpoint, self.informed)[1].loss))

    @property
    def is_scored(self) -> bool:
        return bool(self.checkpoint.question.tokens)

    @cached_property
    def is_right(self) -> bool:
        return bool(self.right and self.right[self.checkpoint.favourite])

    @cached_property
    def gold(self) -> int | None:
        """Of several choices, the right one that the checkpoint likes best."""
        right = [at for at, is_right in enumerate(self.right or ()) if is_right]
        return max(right, key=self.checkpoint.totals.__getitem__) if 0 < len(right) < len(self.answers) else None
