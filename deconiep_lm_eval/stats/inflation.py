"""The gain from memorised items, estimated from plain readings alone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deconiep_lm_eval.stats.control_gap import control_gap
from deconiep_lm_eval.stats.coverage import WHOLE, Coverage, coverage_of
from deconiep_lm_eval.stats.gate import Gate
from deconiep_lm_eval.stats.group_contrast import by_regression, second_opinion
from deconiep_lm_eval.stats.intervals import Estimate, Interval, score_interval
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.order_test import right_in_each_order
from deconiep_lm_eval.stats.rank_tests import discovery_threshold, shift_chance
from deconiep_lm_eval.stats.scores import Scores

# Of the items that stand out from the controls, so many may do so by chance. The gap takes their part out again.
_FALSE_SHARE = 0.2
_LARGE_LEAD, _RISK, _GAP_RISK = 0.04, 0.05, 0.01


@dataclass(frozen=True)
class InflationEstimator:
    """With `trust_reference`, the reference counts as a fair measure of what the checkpoint could know unseen."""

    tests: MemorisationTests
    gate: Gate
    scores: Scores
    control_scores: Scores
    trust_reference: bool = False

    @cached_property
    def memorised(self) -> np.ndarray:
        """Each item's probability."""
        return np.array([self.gate.probability(item.familiarity) for item in self.tests.items])

    @cached_property
    def second_opinion(self) -> Estimate | None:
        return second_opinion(self.scores, self._known)

    @cached_property
    def gap(self) -> Estimate | None:
        """To the controls, if they are usable."""
        return self._gap() if self.tests.validity == "usable" else None

    @cached_property
    def coverage(self) -> Coverage:
        return coverage_of(self.tests, self.scores.mean, self.gap)

    @property
    def is_blind(self) -> bool:
        """Nothing shows how the checkpoint would treat these items unseen."""
        trusted = self.trust_reference and self.tests.has_reference
        return self.coverage.gain(WHOLE) is None and not trusted

    @property
    def has_unchecked_lead(self) -> bool:
        lead, is_checked = self.scores.lead, bool(self.gap) or self.trust_reference
        return not is_checked and self.tests.has_reference and lead.value > _LARGE_LEAD and lead.exceeds(0, _RISK)

    @property
    def has_gap(self) -> bool:
        """The score alone proves nothing, since the controls may be harder. But it may be all that a leak leaves."""
        return bool(self.gap and self.gap.exceeds(0, _GAP_RISK / self.tests.audited))

    @cached_property
    def inflation(self) -> Interval:
        """Without proof its value is 0, and its interval reaches as far as a leak could have gone unproved."""
        found = [each for each in (self._by_controls(), self._by_order(), self._by_groups()) if each]
        most = score_interval(self.scores.plain, self.scores.weights).high
        highs = [self.unseen, *(each.high for each in found)]
        highs += [self.gap.interval.high] if self.gap and self.has_gap else []
        if self.has_unchecked_lead or (self.tests.findings and not found):
            highs.append(self.scores.lead.interval.high)
        if not found and (self.is_blind or self.tests.significant or (self.tests.findings and not self.tests.own_base)):
            highs.append(most)
        if not (self.tests.significant and found):
            return Interval(0.0, 0.0, min(most, max(highs)))
        # Each errs low where it misses memorised items, so the one that shows most is the best bound below.
        best = max(found, key=lambda each: each.low)
        value = min(self.scores.mean, max(0.0, best.value))
        return Interval(value, min(value, max(0.0, best.low)), min(most, max(value, *highs)))

    @property
    def unseen(self) -> float:
        """What too few items to be seen could add, or subjects with no controls. At least Wilson's bound on none."""
        nothing = Estimate.mean(np.zeros(len(self.scores.plain)), self.scores.weights)
        uncovered = self.scores.weights @ (self.scores.leads * (self.tests.comparison.subjects[0] < 0))
        return max(nothing.interval.high, self.coverage.gain(WHOLE) or 0.0, float(uncovered) if self.gap else 0.0)

    def _gap(self, within: tuple[np.ndarray, ...] | None = None) -> Estimate:
        return control_gap(self.tests.comparison, self.scores, self.control_scores, within)

    def _by_controls(self) -> Interval | None:
        standing, validity = self.tests.comparison.standing, self.tests.validity
        if standing is None or validity == "too few":
            return None
        whole, threshold = self._gap(), discovery_threshold(*standing, _FALSE_SHARE)
        part = None if threshold is None else self._gap(tuple(side >= threshold for side in standing))
        if part and self.tests.significant and shift_chance(*standing) > _RISK and not whole.exceeds(part.value, _RISK):
            # Those few are all that stands out.
            found = part.interval
        elif part:
            # The whole gap is unbiased, and the part is surer. The part stands unless the whole is clearly above it.
            value = whole.value if whole.value - whole.error > part.value else part.value
            found = Interval(value, *np.maximum(whole.interval[1:], part.interval[1:]).tolist())
        else:
            found = whole.interval
        if validity == "different":
            found = found._replace(low=min(found.low, part.interval.low if part else 0.0))
        return found if validity == "usable" else found._replace(high=1.0)

    def _by_order(self) -> Interval | None:
        """A memorised letter is wrong in another order, where the item would have had its chance unseen."""
        if self.gap or not any(finding.signal == "order" for finding in self.tests.findings):
            return None
        right = right_in_each_order(self.tests.items)
        weights = self.scores.weights * (read := ~np.isnan(right[:, 0]))
        gap = Estimate.mean((right[:, 0] - right[:, 1])[read], weights[read] / weights.sum()).interval
        guess = float(np.mean([1 / len(item.answers) for item in self.tests.items if item.reordered]))
        unseen = min(0.9, max(guess, np.average(right[read, 1], weights=weights[read]) / max(0.1, 1 - gap.value)))
        return Interval(gap.value * (1 - unseen), gap.low * (1 - unseen) * weights.sum(), gap.high)

    @property
    def _known(self) -> np.ndarray:
        in_group = self.tests.word_for_word.in_group
        return self.memorised if in_group is None else in_group

    def _by_groups(self) -> Interval | None:
        """From the items that look memorised against the others, and against the reference."""
        found, known = self.tests.word_for_word, self._known
        is_sharp = found.in_group is not None
        if not (is_sharp or (not self.gap and any(finding.is_significant for finding in found.findings))):
            return None
        estimates = [each for each in (self.second_opinion, by_regression(self.scores, known)) if each]
        if self.tests.own_base or (self.trust_reference and self.tests.has_reference):
            estimates.append(Estimate.mean(known * self.scores.leads, self.scores.weights))
            estimates += [] if is_sharp else [self.scores.lead]
        if not estimates:
            return None
        values, lows, highs = zip(*(each.interval for each in estimates), strict=True)
        return Interval(float(np.median(values)), min(lows), max(highs))
