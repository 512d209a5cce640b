"""Whether a reference can vouch for a checkpoint. One that knows the items would hide the same leak in it."""

from collections.abc import Sequence
from enum import StrEnum, auto
from statistics import fmean

import numpy as np

from deconiep_lm_eval.stats import thresholds
from deconiep_lm_eval.stats.by_heart_test import ByHeartTest
from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.measures import CHECKPOINT, REFERENCE, Measures


class Doubt(StrEnum):
    """Why a reference may hide a leak. Its scores show the first two, and its lineage the others."""

    NEAR_COPY = auto()
    KNOWS_ITEMS = auto()
    BASE_NOT_FOUND = auto()
    INFLATED_ON_BOARD = auto()
    NOT_VOUCHED_FOR = auto()


def reference_doubt(items: Sequence[Observation], measures: Measures) -> Doubt | None:
    """What the reference's own scores show against it."""
    if distance(measures) < thresholds.NEAR_COPY:
        return Doubt.NEAR_COPY
    right_share = fmean([item.right[item.baseline.favourite] for item in items if item.right] or [1])
    knows_items = ByHeartTest(measures.without_reference(REFERENCE), right_share).findings
    return Doubt.KNOWS_ITEMS if knows_items else None


def distance(measures: Measures) -> float:
    """The standard deviation of log(the reference's loss / the checkpoint's), on the text where it is largest.

    Scaling a model's weights moves all its losses alike, and so adds little to it.
    """
    ratios = [table[:, CHECKPOINT] - table[:, REFERENCE] for name, table in measures.tables.items() if name != "margin"]
    known = [each[~np.isnan(each)] for each in ratios]
    return max((float(each.std()) for each in known if len(each) > 1), default=np.inf)
