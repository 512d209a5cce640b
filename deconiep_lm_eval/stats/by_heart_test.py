"""The by-heart test, which needs no controls: are some texts, or all, far easier to the checkpoint than predicted?"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.optimize import minimize
from scipy.stats import chi2

from deconiep_lm_eval.stats import thresholds
from deconiep_lm_eval.stats.findings import Finding, Pattern
from deconiep_lm_eval.stats.item_evidence import ItemEvidence
from deconiep_lm_eval.stats.measures import CHECKPOINT, LENGTH, REFERENCE, TEMPLATE, Measures, residuals
from deconiep_lm_eval.stats.mixture import Mixture

SOME_QUESTIONS, SOME_ANSWERS = Pattern("some_questions"), Pattern("some_answers")
MOST_QUESTIONS, MOST_ANSWERS = Pattern("most_questions"), Pattern("most_answers")
_SOME = {"question": SOME_QUESTIONS, "closing": SOME_QUESTIONS, "wording": SOME_ANSWERS}
MOST = {"question": MOST_QUESTIONS, "wording": MOST_ANSWERS}


class Groups(NamedTuple):
    """Two groups of items along one measure's residuals."""

    measure: str
    scores: np.ndarray
    mixture: Mixture

    @property
    def probabilities(self) -> np.ndarray:
        """Of being in the upper group. NaN for an item that lacks the measure."""
        return self.mixture.probability(self.scores)

    def item_evidence(self) -> ItemEvidence:
        """Flagged are the most items whose mean probability of being in the lower group is within the rate."""
        probabilities = np.nan_to_num(self.probabilities)
        order, flagged = np.argsort(-probabilities), np.zeros(len(probabilities), bool)
        false_share = np.cumsum(1 - probabilities[order]) / np.arange(1, len(order) + 1)
        flagged[order] = false_share <= thresholds.FALSE_DISCOVERY_RATE
        return ItemEvidence(self.scores, probabilities, flagged & (probabilities > 0.5))


@dataclass(frozen=True)
class ByHeartTest:
    """The test on one set of items. With no reference, famous items look the same, so nothing is significant."""

    items: Measures
    right_share: float
    own_base: bool = False

    @cached_property
    def findings(self) -> list[Finding]:
        if self.groups:
            return [Finding(_SOME[self.groups.measure], self.items.has_reference)]
        return [*filter(None, (self._most_are_known(name, each) for each in self.items.scopes for name in MOST))]

    @cached_property
    def groups(self) -> Groups | None:
        """The first split into two groups. A question's comes first, as it owes least to a right answer."""
        return next(filter(None, map(self._groups, _SOME)), None)

    def item_evidence(self) -> ItemEvidence:
        """The upper group, or else all items of each scope that is known by heart."""
        if self.groups:
            return self.groups.item_evidence()
        known = np.any([self.items.rows_of(each.subject) for each in self.findings if each.is_significant], axis=0)
        return ItemEvidence(self.scores(), known.astype(float), known)

    def scores(self, measure: str = "question") -> np.ndarray:
        """The residuals from a fit to the items themselves."""
        table = self.items.tables[measure]
        known = ~np.isnan(table[:, CHECKPOINT])
        return residuals(table, self.items.tasks, known) if known.any() else table[:, CHECKPOINT]

    def _rows(self, measure: str, subject: str | None = None) -> np.ndarray | None:
        """The rows of the items that have the measure, or None if it can show nothing of them."""
        table = self.items.tables[measure][self.items.rows_of(subject)]
        rows = table[~np.isnan(table[:, CHECKPOINT])]
        if len(rows) < thresholds.LEAST_CONTROLS:
            return None
        # An honest model is sure of its own words, and of a label where it has the skill.
        return None if measure == "wording" and (self.items.has_drafts or self._is_templated(rows)) else rows

    def _is_templated(self, rows: np.ndarray) -> bool:
        """Whether learning the other items' words could by itself make these texts a group's distance more familiar."""
        if self.items.has_reference:
            return bool(np.median(rows[:, TEMPLATE] - rows[:, REFERENCE]) >= thresholds.GROUP_DISTANCE)
        return _median_loss(rows, TEMPLATE) <= thresholds.BY_HEART_LOSS

    def _groups(self, measure: str) -> Groups | None:
        if self._rows(measure) is None:
            return None
        scores = self.scores(measure)
        if len(values := scores[~np.isnan(scores)]) < thresholds.LEAST_CONTROLS:
            return None
        mixtures = [each for each in Mixture.candidates(values) if each.high - each.low >= thresholds.GROUP_DISTANCE]
        if not mixtures:
            return None
        mixture = max(mixtures, key=lambda each: each.log_likelihood(values))
        statistic = 2 * (mixture.log_likelihood(values) - _as_one_group(values))
        is_significant = chi2.sf(statistic, 2) < thresholds.STRICT_ALPHA / len(_SOME)
        return Groups(measure, scores, mixture) if is_significant else None

    def _most_are_known(self, measure: str, subject: str | None) -> Finding | None:
        """Where all items of the task or of a subject leaked they make one group, which only its level can show."""
        if (rows := self._rows(measure, subject)) is None or self._is_templated(rows):
            return None
        familiarity = np.median(rows[:, CHECKPOINT] - rows[:, [REFERENCE, TEMPLATE]].max(axis=1))
        is_by_heart = familiarity >= thresholds.GROUP_DISTANCE and _median_loss(rows) <= thresholds.BY_HEART_LOSS
        # A far better model of another family may find texts that easy, but is not then right on nearly all of them.
        if is_by_heart and (self.own_base or self.right_share >= thresholds.BY_HEART_SCORE):
            is_significant = self.own_base or (self.items.has_reference and measure == "question")
            return Finding(MOST[measure], is_significant, subject)
        return Finding(MOST[measure], False, subject) if self.own_base and familiarity >= thresholds.FAMILIAR else None


def _as_one_group(values: np.ndarray) -> float:
    """The greatest log-likelihood under Johnson's SU, which is skewed and heavy-tailed as honest scores are.

    It takes asinh((value − centre) / scale) as normal. Fitting those two alone is far quicker than SciPy's fit of four.
    """

    def loss(guess: np.ndarray) -> float:
        scaled = (values - guess[0]) / math.exp(guess[1])
        entropy = np.log(2 * math.pi * math.e * np.arcsinh(scaled).var()) / 2
        return len(values) * (entropy + guess[1]) + np.log1p(scaled**2).sum() / 2

    centre, scale = np.median(values), values.std()
    # Without a least scale, a few equal values would have an infinite likelihood.
    bounds = [(None, None), (math.log(min(scale, thresholds.LEAST_SPREAD)), math.log(100 * scale))]
    return -float(minimize(loss, [centre, math.log(scale)], bounds=bounds).fun)


def _median_loss(rows: np.ndarray, model: int = CHECKPOINT) -> float:
    """In nats for each token."""
    return float(np.median((np.exp(-rows[:, model]) - thresholds.SLACK) / np.exp(rows[:, LENGTH])))
