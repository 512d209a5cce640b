"""The rule that decides `pass`, `inflated` or `inconclusive`."""

import math
from dataclasses import dataclass
from enum import StrEnum, auto

from deconiep_lm_eval.stats import thresholds
from deconiep_lm_eval.stats.coverage import DetectionLimit
from deconiep_lm_eval.stats.data_test import DataGrounds
from deconiep_lm_eval.stats.findings import Finding, Validity, Verdict
from deconiep_lm_eval.stats.intervals import Interval
from deconiep_lm_eval.stats.reference_check import Doubt


@dataclass(frozen=True)
class Criteria:
    """What a verdict depends on beside the scores."""

    tolerance: float
    trust_reference: bool = False
    """Whether the `lineage_doubt` is waived."""
    tasks_audited: int = 1
    """So many tasks share each test's alpha."""
    lineage_doubt: Doubt | None = None
    """Why the reference may share a leak that its scores cannot show."""

    @property
    def has_unwaived_doubt(self) -> bool:
        return bool(self.lineage_doubt) and not self.trust_reference


@dataclass(frozen=True)
class Grounds:
    """All that the rule looks at in the scores."""

    items: int
    score: float
    strongest: Finding | None
    inflation: Interval
    is_measured: bool
    """Whether the inflation has an estimate, and not only bounds."""
    validity: Validity | None
    own_base: bool
    reference_doubt: Doubt | None
    unscored_share: float
    """Of the items, those with no text to score."""
    whole_limit: DetectionLimit | None
    """The smallest leak of whole items that would have been found."""
    any_limit: DetectionLimit | None
    gap: Interval | None
    """The score less that of some controls, valid or not, if it is significantly higher."""
    lead: Interval | None
    """The score less that of the checkpoint's own base, if it is significantly higher and no controls can check it."""
    all_memorised: bool
    data: DataGrounds | None = None

    @property
    def is_significant(self) -> bool:
        return bool(self.strongest and self.strongest.is_significant)

    @property
    def rests_on_reference(self) -> bool:
        """Whether a pass would clear only what the checkpoint learned after its reference."""
        return self.validity != "usable"

    @property
    def data_can_vouch(self) -> bool:
        """Whether the training data may take the place of controls. Any sign in the model overrules it."""
        return bool(self.data and self.data.is_complete and self.own_base and not self.strongest and not self.gap)


class Reason(StrEnum):
    """The branch of the rule that decided. The first four are `inflated`, and the last two are `pass`."""

    EXCEEDS_TOLERANCE = auto()
    IN_THE_DATA = auto()
    ALL_MEMORISED = auto()
    MOST_IN_THE_DATA = auto()
    GAIN_UNCERTAIN = auto()
    NOT_SIGNIFICANT = auto()
    EXCEEDS_CONTROLS = auto()
    MATCHES_MAY_GAIN = auto()
    DOUBTFUL_REFERENCE = auto()
    UNSCORED_ITEMS = auto()
    BLIND = auto()
    UNCHECKED_LEAD = auto()
    TOO_FEW_ITEMS = auto()
    ZERO_SCORE = auto()
    DOUBTFUL_LINEAGE = auto()
    CLEAN_DATA = auto()
    WITHIN_TOLERANCE = auto()


@dataclass(frozen=True)
class Judgement:
    """A verdict, with why it was reached and what it was reached from."""

    reason: Reason
    grounds: Grounds
    criteria: Criteria

    @property
    def verdict(self) -> Verdict:
        if self.reason in list(Reason)[:4]:
            return "inflated"
        return "pass" if self.reason in (Reason.CLEAN_DATA, Reason.WITHIN_TOLERANCE) else "inconclusive"

    @property
    def is_measured_leak(self) -> bool:
        by_model = self.reason in (Reason.EXCEEDS_TOLERANCE, Reason.ALL_MEMORISED) and self.grounds.is_measured
        return by_model or self.gain_in_the_data is not None

    @property
    def gain_in_the_data(self) -> Interval | None:
        """That of the items which the training data holds, if it is shown to exceed the tolerance."""
        gain = self.grounds.data.gain if self.grounds.data else None
        return gain if gain and gain.low > self.criteria.tolerance else None

    @property
    def inflation(self) -> Interval:
        """The data's estimate comes first, since it knows which items leaked. Otherwise the data only bounds it."""
        by_model, data = self.grounds.inflation, self.grounds.data
        if self.gain_in_the_data or not data or self.is_measured_leak:
            return self.gain_in_the_data or by_model
        is_bound = self.reason in (Reason.CLEAN_DATA, Reason.MATCHES_MAY_GAIN) and self.grounds.data_can_vouch
        least = 0.0 if is_bound else by_model.high
        return by_model._replace(high=max(least, data.most_gain))

    @property
    def doubt(self) -> Doubt | None:
        return self.criteria.lineage_doubt if self.reason is Reason.DOUBTFUL_LINEAGE else self.grounds.reference_doubt

    @property
    def waived(self) -> Doubt | None:
        return self.criteria.lineage_doubt if self.criteria.trust_reference else None

    @property
    def items_needed(self) -> int | None:
        """About how many items like these would bring the smallest leak that shows within the tolerance."""
        items, limit, tolerance = self.grounds.items, self.grounds.whole_limit, self.criteria.tolerance
        if not (limit and tolerance):
            return None
        # Half as many again, since a larger sample has more cuts to test, and so needs a few more leaked items.
        return max(thresholds.LEAST_ITEMS, math.ceil(1.5 * items * max(1, limit.gain / tolerance)))


def judge(grounds: Grounds, criteria: Criteria) -> Judgement:
    """Apply the rule. Of the conditions below, the first that holds decides."""
    tolerance, on_reference = criteria.tolerance, grounds.rests_on_reference
    gap, lead, limit = grounds.gap, grounds.lead, grounds.whole_limit
    may_exceed, is_sensitive = grounds.inflation.high > tolerance, limit and limit.gain <= tolerance
    unchecked = lead and lead.high > tolerance
    too_few = grounds.items < thresholds.LEAST_ITEMS or (may_exceed and not is_sensitive)
    data, leads = grounds.data, lead and lead.low > tolerance
    by_data = (unchecked or too_few) and grounds.data_can_vouch
    conditions = {
        Reason.EXCEEDS_TOLERANCE: grounds.is_significant and grounds.inflation.low > tolerance,
        Reason.IN_THE_DATA: data and data.gain and data.gain.low > tolerance,
        Reason.ALL_MEMORISED: grounds.all_memorised and leads,
        Reason.MOST_IN_THE_DATA: data and not data.gain and data.share > 1 / 2 and leads,
        Reason.GAIN_UNCERTAIN: grounds.is_significant and may_exceed,
        Reason.NOT_SIGNIFICANT: grounds.strongest and may_exceed,
        Reason.EXCEEDS_CONTROLS: gap and gap.high > tolerance,
        Reason.MATCHES_MAY_GAIN: data and data.most_gain > tolerance,
        Reason.DOUBTFUL_REFERENCE: (on_reference or by_data) and grounds.reference_doubt,
        Reason.UNSCORED_ITEMS: grounds.unscored_share > tolerance,
        Reason.BLIND: on_reference and not grounds.own_base,
        Reason.UNCHECKED_LEAD: unchecked and not by_data,
        Reason.TOO_FEW_ITEMS: too_few and not by_data,
        Reason.ZERO_SCORE: grounds.score == 0,
        Reason.DOUBTFUL_LINEAGE: (on_reference or by_data) and criteria.has_unwaived_doubt,
        Reason.CLEAN_DATA: by_data,
        Reason.WITHIN_TOLERANCE: True,
    }
    return Judgement(next(reason for reason, holds in conditions.items() if holds), grounds, criteria)
