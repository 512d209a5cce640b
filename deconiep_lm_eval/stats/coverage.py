"""Which kinds of leak an audit looked for, the smallest that it would have seen, and which it could not look for."""

from enum import Enum, auto
from typing import NamedTuple

from deconiep_lm_eval.stats.intervals import Estimate
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.order_test import least_reordered
from deconiep_lm_eval.stats.verbatim_tests import LEAST_GROUP, least_recited

# The standard errors of items − controls at which a gain is detected with a power of 80%, at an alpha of 1%.
_ERRORS_TO_DETECT = 3.2
# A mixture finds a group of this share, or of this many in a large benchmark.
_GROUP_SHARE, _GROUP_AT_MOST = 0.01, 25


class LeakKind(Enum):
    WHOLE = auto()
    ANSWERS = auto()
    FAINT = auto()
    SHARED = auto()
    """A leak that the reference or the controls have too."""


class DetectionLimit(NamedTuple):
    """The smallest leak of a kind that would be found: its number of items, and what it adds to the score."""

    items: int | None
    gain: float


class Coverage(NamedTuple):
    """The detection limit of each kind of leak that has one."""

    limits: dict[LeakKind, DetectionLimit]
    too_few_items: set[LeakKind]
    """The kinds that have none for this reason, and not for want of valid controls."""

    def gain(self, kind: LeakKind) -> float | None:
        return self.limits[kind].gain if kind in self.limits else None


def coverage_of(tests: MemorisationTests, score: float, minus_controls: Estimate | None) -> Coverage:
    """The detection limits. k leaked items of n add k / n × (1 − score). `minus_controls` needs usable controls."""
    items, coverage, has_controls = tests.items, Coverage({}, set()), tests.validity == "usable"
    fewest = tests.control_tests.fewest_detectable
    by_question, by_answer = (fewest("question"), fewest("answer")) if has_controls else (None, None)
    in_a_group = max(LEAST_GROUP, min(round(_GROUP_SHARE * len(items)), _GROUP_AT_MOST))
    smallest_by_test = {
        LeakKind.WHOLE: [by_question, in_a_group if tests.own_base else None],
        LeakKind.ANSWERS: [by_answer, least_recited(items), least_reordered(items)],
    }
    for kind, sizes in smallest_by_test.items():
        if (least := min(filter(None, sizes), default=None)) and least <= len(items):
            coverage.limits[kind] = DetectionLimit(least, least / len(items) * (1 - score))
        elif least or has_controls:
            coverage.too_few_items.add(kind)
    if minus_controls:
        coverage.limits[LeakKind.FAINT] = DetectionLimit(None, min(1.0, _ERRORS_TO_DETECT * minus_controls.error))
    return coverage
