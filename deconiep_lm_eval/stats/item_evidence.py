"""What a test of memorisation says of each item."""

from typing import NamedTuple

import numpy as np


class ItemEvidence(NamedTuple):
    """For each item: its score of memorisation, the probability that it is memorised, and whether it is flagged."""

    scores: np.ndarray
    probabilities: np.ndarray
    flagged: np.ndarray
    p_values: np.ndarray | None = None

    @classmethod
    def unflagged(cls, scores: np.ndarray) -> "ItemEvidence":
        return cls(scores, np.zeros(len(scores)), np.zeros(len(scores), bool))
