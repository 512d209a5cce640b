"""The detectors as the rivals use them: on an item's question, against a threshold."""

from collections.abc import Sequence

import numpy as np

from deconiep_lm_eval.detection.signals import DETECTORS, Passage
from deconiep_lm_eval.errors import UnsupportedError
from deconiep_lm_eval.mitigation.grading import requests_of
from deconiep_lm_eval.mitigation.host import Asked, Host
from deconiep_lm_eval.mitigation.tuning import Tuning
from deconiep_lm_eval.training.survey import Question

WITHOUT_REFERENCE = ("min_k", "min_k_plus_plus", "loss", "zlib")


def detected(host: Host, items: Sequence[Asked], detectors: Sequence[str]) -> np.ndarray:
    """A row for each item. One with no question to read has NaN, which is above no threshold."""
    probes = [item.probe for item in items]
    own = host.reader.read(probes)
    theirs = host.reference.reader.read(probes) if "reference" in detectors else own
    passages = (Passage(p.question, a.question, b.question) for p, a, b in zip(probes, own, theirs, strict=True))
    rows = [[DETECTORS[name](text) if text.checkpoint.log_probs else np.nan for name in detectors] for text in passages]
    return np.array(rows, dtype=float).reshape(len(items), len(detectors))


def detected_in_questions(host: Host, questions: Sequence[Question], detectors: Sequence[str]) -> np.ndarray:
    """A row for each question, whatever its kind."""
    return detected(host, [host.asked(requests_of([question]))[0] for question in questions], detectors)


def labelled(tuning: Tuning, detectors: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """The detectors' values on the auxiliary items that they can read, and which of those leaked."""
    values = detected_in_questions(tuning.host, tuning.questions, detectors)
    readable = np.isfinite(values).all(axis=1)
    if len(set(tuning.leaked[readable])) < 2:
        raise UnsupportedError(
            "A detector is tuned on leaked and unleaked auxiliary items, and one kind is missing. Simulate again "
            "with a smaller --leak-size."
        )
    return values[readable], tuning.leaked[readable]
