"""What the tests conclude, as values. `reports/wording.py` has the sentence for each."""

from collections.abc import Iterable
from typing import Literal, NamedTuple, NewType

Verdict = Literal["pass", "inflated", "inconclusive"]
Memorisation = Literal["shown", "suspected", "none"]
# Whether controls can stand for unseen items. "different" ones are not exchangeable with the items.
Validity = Literal["usable", "different", "seen", "too few"]
CleanMethod = Literal["plain", "delta", "estimate", "range"]
# δ cannot aim at the metric, no placebo was run, it lost skill, or the score is outside the estimate's interval.
DeltaFault = Literal["metric", "unchecked", "placebo", "estimate"]
# What a test of memorisation looks for. Each test's module names its patterns.
Pattern = NewType("Pattern", str)


class Finding(NamedTuple):
    """A pattern that a test found: significant at the strict alpha, or else only at the lenient one."""

    pattern: Pattern
    is_significant: bool
    subject: str | None = None
    """The one task of a group that shows it."""


def overall(verdicts: Iterable[Verdict]) -> Verdict:
    """The verdict of several tasks: `inflated` if any is, and `pass` only if all do."""
    distinct = set(verdicts)
    return "inflated" if "inflated" in distinct else "pass" if distinct == {"pass"} else "inconclusive"
