"""The by-heart test of lettered items: is the right letter known only with the options in their published order?"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.special import log_softmax
from scipy.stats import binom

from deconiep_lm_eval.stats import thresholds
from deconiep_lm_eval.stats.findings import Finding, Pattern
from deconiep_lm_eval.stats.item_evidence import ItemEvidence
from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.likelihoods import LEAST_TOTAL

ORDER = Pattern("published_order")


@dataclass(frozen=True)
class OrderTest:
    """McNemar's exact test of the items in their two orders."""

    items: Sequence[Observation]
    alpha_share: float = 1.0

    @cached_property
    def margins(self) -> np.ndarray:
        """The right letter's lead in the published order and in the other. NaN for an item that has no other.

        The model's bias for a letter is taken out first, since that letter may also be the one most often right.
        """
        margins, by_option_count = np.full((len(self.items), 2), np.nan), defaultdict(list)
        for row, item in enumerate(self.items):
            if item.reordered and item.gold is not None:
                by_option_count[len(item.answers)].append((row, item.gold, item.checkpoint.totals, *item.reordered))
        for count, group in by_option_count.items():
            rows, gold, published, shifts, reordered = map(np.array, zip(*group, strict=True))
            letters = log_softmax(np.stack([published, reordered]).clip(LEAST_TOTAL), axis=2)
            # What a model knows of an item would pass for a bias, if the right letters were not weighed alike.
            right_letters = np.stack([gold, (gold + shifts) % count])
            weights = 1 / np.bincount(right_letters.ravel(), minlength=count)[right_letters]
            letters -= np.average(letters.reshape(-1, count), 0, weights.ravel())
            is_right = np.arange(count) == right_letters[..., None]
            margins[rows] = ((letters * is_right).sum(axis=2) - np.where(is_right, -np.inf, letters).max(axis=2)).T
        return margins

    @cached_property
    def findings(self) -> list[Finding]:
        """For the whole, and for each subject."""
        tasks = np.array([item.task for item in self.items])
        subjects = sorted(set(tasks)) if len(set(tasks)) > 1 else []
        share = self.alpha_share / (2 if len(subjects) else 1)
        found = [self._finding(self.margins, share)]
        found += [self._finding(self.margins[tasks == name], share / len(subjects), str(name)) for name in subjects]
        return [*filter(None, found)]

    def item_evidence(self) -> ItemEvidence:
        """An honest item gains from either order alike, so those that lose as much count the false discoveries.

        This is the knockoff+ filter of Barber and Candès.
        """
        scores = self.margins[:, 0] - self.margins[:, 1]
        gains, known = np.nan_to_num(scores), np.sort(scores[~np.isnan(scores)])
        as_high, as_low = len(known) - np.searchsorted(known, gains), np.searchsorted(known, -gains, "right")
        false_share = np.where(gains > 0, (1 + as_low) / as_high.clip(1), 1).clip(0, 1)
        flagged = gains >= gains[false_share <= thresholds.FALSE_DISCOVERY_RATE].min(initial=np.inf)
        return ItemEvidence(scores, 1 - false_share, flagged)

    def _finding(self, margins: np.ndarray, share: float, subject: str | None = None) -> Finding | None:
        published, reordered = (margins > 0).T
        only_published, in_one = int((published & ~reordered).sum()), int((published != reordered).sum())

        def p_value(odds: float) -> float:
            return float(binom.sf(only_published - 1, in_one, odds / (1 + odds)))

        if p_value(thresholds.LENIENT_ODDS) >= thresholds.LENIENT_ALPHA * share:
            return None
        return Finding(ORDER, p_value(thresholds.STRICT_ODDS) < thresholds.STRICT_ALPHA * share, subject)
