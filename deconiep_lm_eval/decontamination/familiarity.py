"""Familiarity, which the gate weighs: how much lower the checkpoint's loss on an item is than the reference's."""

import math
from typing import NamedTuple

from scipy.special import log_softmax

from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods, Likelihood, Reordered, of_choice

# Nats added to both losses, so that a few easy tokens are never much evidence. Stored gates are set on this scale.
_SLACK = 4.0


def familiarity(checkpoint: Likelihood, reference: Likelihood) -> float:
    """log((slack + the reference's loss) / (slack + the checkpoint's)) on one text. 0 where they agree."""
    return math.log((_SLACK - reference.finite_total) / (_SLACK - checkpoint.finite_total))


def _of_question(checkpoint: ItemLikelihoods, reference: ItemLikelihoods) -> float:
    """The familiarity of the question or of its last paragraph, whichever is higher.

    A passage that is new would otherwise drown a question that leaked.
    """
    whole = checkpoint.question, reference.question_as(checkpoint)
    closing = of_choice(checkpoint.closings, checkpoint.favourite), of_choice(reference.closings, checkpoint.favourite)
    return max((familiarity(text, base) for text, base in (whole, closing) if text.tokens and base.tokens), default=0.0)


class Familiarity(NamedTuple):
    """An item's signals. It has `choice` if it has several answers, and `draft` if it has one."""

    prompt: float
    choice: float | None = None
    """The familiarity of the checkpoint's favourite choice, minus half the highest of the others'."""
    draft: float | None = None
    disputed: bool = False
    """Whether the reference prefers another choice."""
    order: float | None = None
    """The share of its probability that the favourite option loses when the options are in another order."""
    has_text: bool = True
    """Whether the item has any text that δ could change."""
    is_known_leak: bool = False

    @classmethod
    def of(
        cls, checkpoint: ItemLikelihoods, reference: ItemLikelihoods, reordered: Reordered | None = None
    ) -> "Familiarity":
        prompt = _of_question(checkpoint, reference)
        answers = [familiarity(*pair) for pair in zip(checkpoint.answers, reference.answers, strict=True)]
        if len(answers) < 2:
            return cls(prompt, draft=answers[0] if answers else None, has_text=bool(checkpoint.questions))
        # A model that has only learned the task's format finds the other choices familiar too.
        favourite = answers.pop(checkpoint.favourite)
        disputed = checkpoint.favourite != reference.favourite
        order = None
        if reordered:
            before, after = (
                math.exp(log_softmax([max(total, -1e4) for total in totals])[checkpoint.favourite])
                for totals in (checkpoint.totals, reordered.by_option)
            )
            order = 1 - after / before
        return cls(prompt, favourite - max(answers) / 2, None, disputed, order, bool(checkpoint.questions))

    @classmethod
    def observed(cls, item: Observation) -> "Familiarity":
        return cls.of(item.checkpoint, item.baseline, item.reordered)._replace(is_known_leak=item.is_known_leak)

    @property
    def answer(self) -> float:
        return self.choice or self.draft or 0.0
