"""The inflation: what memorised items add to a score, estimated from plain scores alone."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deconiep_lm_eval.stats.coverage import Coverage, LeakKind, coverage_of
from deconiep_lm_eval.stats.estimators import contrast_by_regression, contrast_by_weighting, items_minus_controls
from deconiep_lm_eval.stats.gate import Gate
from deconiep_lm_eval.stats.intervals import Estimate, Interval, score_interval
from deconiep_lm_eval.stats.item_scores import Grades
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.order_test import right_in_each_order
from deconiep_lm_eval.stats.rank_tests import discovery_threshold, mann_whitney_p_value

# Of the items that stand out from the controls. Subtracting the controls' score takes the false ones' part out again.
_FALSE_DISCOVERY_RATE = 0.2
_FAR_ABOVE_REFERENCE, _ALPHA, _EXCEEDS_CONTROLS_ALPHA = 0.04, 0.05, 0.01


@dataclass(frozen=True)
class InflationEstimator:
    """Estimates of the inflation from the controls, from the options' order and from the items, and their union."""

    tests: MemorisationTests
    gate: Gate
    grades: Grades
    control_grades: Grades
    trust_reference: bool = False
    """Whether the reference counts as a fair measure of what the checkpoint could know unseen."""

    @cached_property
    def memorised(self) -> np.ndarray:
        """Each item's probability of being memorised, by the gate."""
        return np.array([self.gate.probability(item.familiarity) for item in self.tests.items])

    @cached_property
    def group_contrast(self) -> Estimate | None:
        return contrast_by_weighting(self.grades, self._in_memorised_group)

    @cached_property
    def minus_controls(self) -> Estimate | None:
        """The items' score minus the controls'. None unless those are usable."""
        return self._minus_controls() if self.tests.validity == "usable" else None

    @cached_property
    def coverage(self) -> Coverage:
        return coverage_of(self.tests, self.grades.mean, self.minus_controls)

    @property
    def is_blind(self) -> bool:
        """Whether nothing shows how the checkpoint would treat these items unseen."""
        return self.coverage.gain(LeakKind.WHOLE) is None and not (self.trust_reference and self.tests.has_reference)

    @property
    def exceeds_reference_unchecked(self) -> bool:
        """Whether the checkpoint scores far above a reference that is not trusted, with no controls to check that."""
        if self.minus_controls or self.trust_reference or not self.tests.has_reference:
            return False
        difference = self.grades.mean_minus_reference
        return difference.value > _FAR_ABOVE_REFERENCE and difference.exceeds(0, _ALPHA)

    @property
    def exceeds_controls(self) -> bool:
        """Whether the items score above the controls. Those may be harder, but it may be all that a leak leaves."""
        alpha = _EXCEEDS_CONTROLS_ALPHA / self.tests.tasks_audited
        return bool(self.minus_controls and self.minus_controls.exceeds(0, alpha))

    @cached_property
    def inflation(self) -> Interval:
        """The inflation. With no significant finding it is 0, with an interval as high as a missed leak could be."""
        tests, estimates = self.tests, [*filter(None, (self._by_controls(), self._by_order(), self._by_groups()))]
        ceiling = score_interval(self.grades.plain, self.grades.weights).high
        highs = [self.undetectable_gain, *(estimate.high for estimate in estimates)]
        highs += [self.minus_controls.interval.high] if self.minus_controls and self.exceeds_controls else []
        if self.exceeds_reference_unchecked or (tests.findings and not estimates):
            highs.append(self.grades.mean_minus_reference.interval.high)
        if not estimates and (self.is_blind or tests.significant or (tests.findings and not tests.own_base)):
            highs.append(ceiling)
        if not (tests.significant and estimates):
            return Interval(0.0, 0.0, min(ceiling, max(highs)))
        # Each errs low where it misses memorised items, so the one that shows most is the best bound below.
        best = max(estimates, key=lambda estimate: estimate.low)
        value = min(self.grades.mean, max(0.0, best.value))
        return Interval(value, min(value, max(0.0, best.low)), min(ceiling, max(value, *highs)))

    @property
    def undetectable_gain(self) -> float:
        """What a leak too small to detect, or subjects with no controls, could add. At least Wilson's bound on 0."""
        grades, lacks_controls = self.grades, self.tests.control_tests.subjects[0] < 0
        zero = Estimate.mean(np.zeros(len(grades.plain)), grades.weights)
        uncovered = float(grades.weights @ (grades.minus_reference * lacks_controls)) if self.minus_controls else 0.0
        return max(zero.interval.high, self.coverage.gain(LeakKind.WHOLE) or 0.0, uncovered)

    def _minus_controls(self, within: tuple[np.ndarray, ...] | None = None) -> Estimate:
        return items_minus_controls(self.tests.control_tests, self.grades, self.control_grades, within)

    def _by_controls(self) -> Interval | None:
        """Items minus controls, over the `whole` of each or over the `top` that Benjamini–Hochberg selects."""
        residuals, validity = self.tests.control_tests.combined_residuals, self.tests.validity
        if residuals is None or validity == "too few":
            return None
        whole, threshold = self._minus_controls(), discovery_threshold(*residuals, _FALSE_DISCOVERY_RATE)
        top = None if threshold is None else self._minus_controls(tuple(side >= threshold for side in residuals))
        only_top_stands_out = self.tests.significant and mann_whitney_p_value(*residuals) > _ALPHA
        if not top:
            estimate = whole.interval
        elif only_top_stands_out and not whole.exceeds(top.value, _ALPHA):
            estimate = top.interval
        else:
            # The whole is unbiased, and the top is more precise. The top stands unless the whole is clearly above it.
            value = whole.value if whole.value - whole.error > top.value else top.value
            estimate = Interval(value, *np.maximum(whole.interval[1:], top.interval[1:]).tolist())
        if validity == "different":
            estimate = estimate._replace(low=min(estimate.low, top.interval.low if top else 0.0))
        return estimate if validity == "usable" else estimate._replace(high=1.0)

    def _by_order(self) -> Interval | None:
        """(published − reordered accuracy) × (1 − unseen accuracy): a memorised letter might have been right unseen."""
        if self.minus_controls or not any(finding.signal == "order" for finding in self.tests.findings):
            return None
        published, reordered = right_in_each_order(self.tests.items).T
        weights = self.grades.weights * (scored := ~np.isnan(published))
        difference = Estimate.mean((published - reordered)[scored], weights[scored] / weights.sum()).interval
        guess = float(np.mean([1 / len(item.answers) for item in self.tests.items if item.reordered]))
        unseen_accuracy = np.average(reordered[scored], weights=weights[scored]) / max(0.1, 1 - difference.value)
        wrong_unseen = 1 - min(0.9, max(guess, unseen_accuracy))
        return Interval(difference.value * wrong_unseen, difference.low * wrong_unseen * weights.sum(), difference.high)

    @property
    def _in_memorised_group(self) -> np.ndarray:
        in_group = self.tests.verbatim.in_group
        return self.memorised if in_group is None else in_group

    def _by_groups(self) -> Interval | None:
        """The median of the estimates that compare the memorised items with the others, or with the reference."""
        verbatim, grades, memorised = self.tests.verbatim, self.grades, self._in_memorised_group
        has_group = verbatim.in_group is not None
        if not (has_group or (not self.minus_controls and any(f.is_significant for f in verbatim.findings))):
            return None
        estimates = [*filter(None, (self.group_contrast, contrast_by_regression(grades, memorised)))]
        if self.tests.own_base or (self.trust_reference and self.tests.has_reference):
            estimates.append(Estimate.mean(memorised * grades.minus_reference, grades.weights))
            estimates += [] if has_group else [grades.mean_minus_reference]
        if not estimates:
            return None
        values, lows, highs = zip(*(estimate.interval for estimate in estimates), strict=True)
        return Interval(float(np.median(values)), min(lows), max(highs))
