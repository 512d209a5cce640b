"""The rule that decides `pass`, `inflated` or `inconclusive`."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto

from deconiep_lm_eval.stats.findings import Finding, Validity, Verdict
from deconiep_lm_eval.stats.intervals import Interval
from deconiep_lm_eval.stats.reference_check import Doubt

# No test can tell on fewer, whatever the tolerance.
_LEAST_ITEMS = 50


@dataclass(frozen=True)
class Criteria:
    """What a verdict depends on beside the scores."""

    tolerance: float
    trust_reference: bool = False
    tasks_audited: int = 1
    """So many tasks share each test's alpha."""
    lineage_doubt: Doubt | None = None
    """Why the reference may share a leak that its scores cannot show."""


@dataclass(frozen=True)
class Grounds:
    """All that the rule looks at in the scores."""

    items: int
    strongest: Finding | None
    inflation: Interval
    validity: Validity | None
    own_base: bool
    reference_doubt: Doubt | None
    unscored_share: float
    """Of the items, those with no text to score."""
    undetectable_gain: float
    """What a leak too small to be found could add."""
    is_blind: bool
    """Whether nothing shows how the checkpoint treats unseen items."""
    exceeds_controls: bool
    unchecked_lead: float | None
    """The checkpoint's score less the reference's, if that is large and no controls can check it."""

    @property
    def is_significant(self) -> bool:
        return bool(self.strongest and self.strongest.is_significant)


class Reason(StrEnum):
    """The branch of the rule that decided. All but the first two are inconclusive."""

    EXCEEDS_TOLERANCE = auto()
    WITHIN_TOLERANCE = auto()
    REFERENCE_KNOWS_ITEMS = auto()
    UNSCORED_ITEMS = auto()
    DOUBTFUL_LINEAGE = auto()
    GAIN_UNCERTAIN = auto()
    NOT_SIGNIFICANT = auto()
    EXCEEDS_CONTROLS = auto()
    BLIND = auto()
    UNCHECKED_LEAD = auto()
    TOO_FEW_ITEMS = auto()


@dataclass(frozen=True)
class Judgement:
    """A verdict, with why it was reached and what it was reached from."""

    reason: Reason
    grounds: Grounds
    criteria: Criteria

    @property
    def verdict(self) -> Verdict:
        if self.reason is Reason.EXCEEDS_TOLERANCE:
            return "inflated"
        return "pass" if self.reason is Reason.WITHIN_TOLERANCE else "inconclusive"

    @property
    def doubt(self) -> Doubt | None:
        return self.criteria.lineage_doubt if self.reason is Reason.DOUBTFUL_LINEAGE else self.grounds.reference_doubt

    @property
    def items_needed(self) -> int:
        """About how many items like these would bring the undetectable gain within the tolerance."""
        items, tolerance = self.grounds.items, max(self.criteria.tolerance, 1e-3)
        return max(_LEAST_ITEMS, items + 1, math.ceil(items * self.grounds.undetectable_gain / tolerance))


def judge(grounds: Grounds, criteria: Criteria) -> Judgement:
    """Apply the rule. Of the conditions below, the first that holds decides."""
    tolerance, checks_reference = criteria.tolerance, not criteria.trust_reference
    has_enough_items = grounds.items >= _LEAST_ITEMS
    is_within = grounds.inflation.high <= tolerance and has_enough_items and not grounds.is_blind
    conditions = {
        Reason.EXCEEDS_TOLERANCE: grounds.is_significant and grounds.inflation.low > tolerance,
        Reason.REFERENCE_KNOWS_ITEMS: checks_reference and grounds.reference_doubt,
        Reason.UNSCORED_ITEMS: grounds.unscored_share > tolerance,
        Reason.DOUBTFUL_LINEAGE: is_within and checks_reference and criteria.lineage_doubt,
        Reason.WITHIN_TOLERANCE: is_within,
        Reason.GAIN_UNCERTAIN: grounds.is_significant,
        Reason.NOT_SIGNIFICANT: grounds.strongest,
        Reason.EXCEEDS_CONTROLS: grounds.exceeds_controls,
        Reason.BLIND: has_enough_items and grounds.is_blind,
        Reason.UNCHECKED_LEAD: has_enough_items and grounds.unchecked_lead,
        Reason.TOO_FEW_ITEMS: True,
    }
    return Judgement(next(reason for reason, holds in conditions.items() if holds), grounds, criteria)


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """The verdict of several tasks: `inflated` if any is, and `pass` only if all do."""
    distinct = set(verdicts)
    return "inflated" if "inflated" in distinct else "pass" if distinct == {"pass"} else "inconclusive"
