"""The detectors as the rivals use them: on an item's question, against a threshold."""

from collections.abc import Sequence

import numpy as np

from deconiep_lm_eval.harness.item_text import ItemText
from deconiep_lm_eval.harness.task_texts import texts_of
from deconiep_lm_eval.methods.base.checkpoint import Checkpoint
from deconiep_lm_eval.methods.base.tuning import Tuning
from deconiep_lm_eval.runtime.errors import UnsupportedError
from deconiep_lm_eval.stats.detectors import DETECTORS, Passage

WITHOUT_REFERENCE = ("min_k", "min_k_plus_plus", "loss", "zlib")


def detected(checkpoint: Checkpoint, texts: Sequence[ItemText], detectors: Sequence[str]) -> np.ndarray:
    """The detectors' values, with a row for each item. One with no question has NaN, which is above no threshold."""
    likelihoods = checkpoint.model.score(texts)
    references = checkpoint.reference.model.score(texts) if "reference" in detectors else likelihoods
    scored = zip(texts, likelihoods, references, strict=True)
    passages = [Passage(text.question, ours.question, reference.question_as(ours)) for text, ours, reference in scored]
    rows = [[DETECTORS[name](each) if each.checkpoint.tokens else np.nan for name in detectors] for each in passages]
    return np.array(rows, dtype=float).reshape(len(texts), len(detectors))


def labelled(tuning: Tuning, detectors: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The detectors' values on the auxiliary items that they can score, and which of those leaked."""
    values = detected(tuning.checkpoint, texts_of(tuning.questions, tuning.checkpoint.model.locator()), detectors)
    scored = np.isfinite(values).all(axis=1)
    if len(set(tuning.leaked[scored])) < 2:
        raise UnsupportedError(
            "A detector is tuned on leaked and unleaked auxiliary items, and one kind is missing. Simulate again "
            "with a smaller --leak-size."
        )
    return values[scored], tuning.leaked[scored]
