"""What the gate weighs: how much of the reference's surprise at an item the checkpoint does not feel."""

import math
from typing import NamedTuple

from scipy.special import log_softmax

from deconiep_lm_eval.harness.option_order import Reordered
from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods
from deconiep_lm_eval.stats.likelihood import Likelihood

# Nats added to both losses, so that a few easy tokens are never much evidence.
_SLACK = 4.0


def familiarity(checkpoint: float, reference: float, slack: float = _SLACK) -> float:
    """The log of the ratio of two losses, given as log-likelihoods. 0 is as surprised as the reference."""
    return math.log((slack - max(reference, -1e6)) / (slack - max(checkpoint, -1e6)))


def most_familiar_question(checkpoint: ItemLikelihoods, reference: ItemLikelihoods) -> tuple[float, Likelihood]:
    """Of the whole question and its last paragraph: a passage that is new would drown a question that leaked."""
    whole = checkpoint.question, reference.question_as(checkpoint)
    closing = checkpoint.closing_as(checkpoint), reference.closing_as(checkpoint)
    read = [
        (familiarity(own.total, other.total), own) for own, other in (whole, closing) if own.tokens and other.tokens
    ]
    return max(read, default=(0.0, checkpoint.question))


class Familiarity(NamedTuple):
    """`choice` is for items with several answers, and `draft` for those with one. The other is None."""

    prompt: float
    choice: float | None = None
    draft: float | None = None
    disputed: bool = False
    """Whether the reference prefers another choice."""
    order: float | None = None
    """The share of its probability that the favourite option loses when the options are in another order."""

    @classmethod
    def of(
        cls, checkpoint: ItemLikelihoods, reference: ItemLikelihoods, reordered: Reordered | None = None
    ) -> "Familiarity":
        prompt, _ = most_familiar_question(checkpoint, reference)
        each = [familiarity(*totals) for totals in zip(checkpoint.totals, reference.totals, strict=True)]
        if len(each) < 2:
            return cls(prompt, draft=each[0] if each else None)
        # A model that has only learned the task's format finds the other choices familiar too.
        favourite = each.pop(checkpoint.favourite)
        disputed = checkpoint.favourite != reference.favourite
        order = None
        if reordered:
            before, after = (
                math.exp(log_softmax([max(total, -1e4) for total in totals])[checkpoint.favourite])
                for totals in (checkpoint.totals, reordered.by_option)
            )
            order = 1 - after / before
        return cls(prompt, choice=favourite - max(each) / 2, disputed=disputed, order=order)

    @property
    def answer(self) -> float:
        return self.choice or self.draft or 0.0
