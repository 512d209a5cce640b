"""What the tests conclude, as values. `reports/wording.py` has the sentence for each."""

from typing import Literal, NamedTuple, NewType

import numpy as np

Verdict = Literal["pass", "inflated", "inconclusive"]
Memorisation = Literal["shown", "suspected", "none"]
# Whether controls can stand for unseen items. "different" ones are not exchangeable with the items.
Validity = Literal["usable", "different", "seen", "too few"]
# What a test of memorisation looks for. Each test's module names its patterns.
Pattern = NewType("Pattern", str)


class Finding(NamedTuple):
    """A pattern that a test found: significant at the strict alpha, or else only at the lenient one."""

    pattern: Pattern
    is_significant: bool
    subject: str | None = None
    """The one task of a group that shows it."""


class ItemEvidence(NamedTuple):
    """For each item: its score of memorisation, the probability that it is memorised, and whether it is flagged."""

    scores: np.ndarray
    probabilities: np.ndarray
    flagged: np.ndarray
    p_values: np.ndarray | None = None

    @classmethod
    def unflagged(cls, scores: np.ndarray) -> "ItemEvidence":
        return cls(scores, np.zeros(len(scores)), np.zeros(len(scores), bool))
