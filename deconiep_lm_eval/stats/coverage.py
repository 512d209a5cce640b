"""Which kinds of leak an audit looked for, the smallest that it would have seen, and which it could not look for."""

from typing import NamedTuple

from deconiep_lm_eval.stats.intervals import Estimate
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.order_test import least_reordered
from deconiep_lm_eval.stats.verbatim_tests import LEAST_GROUP, least_recited

WHOLE, ANSWERS, FAINT = "whole items", "answers alone", "faint, reworded or reformatted items"
_SHARED = "what the reference or the controls share"
# The errors of the gap to the controls by which a gain is seen four times in five, at a level of 1%.
_ERRORS_TO_SEE = 3.2
# A mixture finds a group of this share, or of this many in a large benchmark.
_GROUP_SHARE, _GROUP_AT_MOST = 0.01, 25
UNFIT = {
    None: "there are no controls",
    "too few": "the controls are too few",
    "different": "the controls differ from the items",
    "seen": "the checkpoint seems to have seen the controls",
}


class Looked(NamedTuple):
    """`gain` is what the smallest such leak that would be seen adds to the score, and `items` is its size."""

    kind: str
    items: int | None
    gain: float


class NotLooked(NamedTuple):
    kind: str
    why: str


class Coverage(NamedTuple):
    looked_for: list[Looked]
    not_looked_for: list[NotLooked]

    def gain(self, kind: str) -> float | None:
        return next((each.gain for each in self.looked_for if each.kind == kind), None)


def coverage_of(tests: MemorisationTests, score: float, gap: Estimate | None) -> Coverage:
    """`gap` is that to the controls, if they are usable."""
    items, found = tests.items, Coverage([], [])
    unfit = UNFIT.get(tests.validity, "")
    against_controls = {name: None if unfit else tests.comparison.least_seen(name) for name in ("question", "answer")}
    in_a_group = max(LEAST_GROUP, min(round(_GROUP_SHARE * len(items)), _GROUP_AT_MOST))
    kinds = {
        WHOLE: (
            [against_controls["question"], in_a_group if tests.own_base else None],
            f"{unfit}, and the checkpoint's own base is not the reference",
        ),
        ANSWERS: (
            [against_controls["answer"], least_recited(items), least_reordered(items)],
            f"{unfit}, and the answers are neither long ones with a reference to compare, nor letters to reorder",
        ),
    }
    for kind, (sizes, why) in kinds.items():
        if (least := min(filter(None, sizes), default=None)) and least <= len(items):
            found.looked_for.append(Looked(kind, least, least / len(items) * (1 - score)))
        else:
            found.not_looked_for.append(NotLooked(kind, why if unfit and not least else "the items are too few"))
    if gap:
        found.looked_for.append(Looked(FAINT, None, min(1.0, _ERRORS_TO_SEE * gap.error)))
    else:
        found.not_looked_for.append(NotLooked(FAINT, unfit))
    found.not_looked_for.append(NotLooked(_SHARED, "it leaves no difference to see"))
    return found
