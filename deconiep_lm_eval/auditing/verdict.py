"""The rule that turns a task's estimates into `pass`, `inflated` or `inconclusive`."""

import math
from collections.abc import Iterable
from typing import Literal, NamedTuple

from deconiep_lm_eval.auditing.statistics import Sample

Verdict = Literal["pass", "inflated", "inconclusive"]
EXIT_CODES = {"pass": 0, "inflated": 1, "inconclusive": 3}
# For a whole audit, when every task's inflation is just at the tolerance.
_FALSE_ALARMS = 0.01
# The gate cannot be set on fewer, whatever the tolerance.
_LEAST_ITEMS = 50
_UNSEEN = "This task's answers are too short or too alike to show a leak of the answers alone."


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str
    remedy: str | None = None


def judge(
    sample: Sample,
    tolerance: float,
    tasks: int = 1,
    reference_doubt: str | None = None,
    short_answers: bool = False,
    trust_reference: bool = False,
    unread: float = 0.0,
) -> Judgement:
    """The tasks of an audit share its risk of a false alarm. With `short_answers`, recitation cannot be seen.
    `unread` is the share of the items whose question could not be read."""
    inflation, second, items = sample.inflation, sample.second_opinion, len(sample.plain)
    risk = _FALSE_ALARMS / tasks
    shown = [estimate.exceeds(tolerance, risk) for estimate in (sample.drop_if_all_corrected, second) if estimate]
    if all(shown):
        basis = "The second opinion agrees."
        if not second:
            basis = "Too few other items are left to show an honest lead over the reference, so any is counted in."
        return Judgement("inflated", f"The gain from items that look memorised exceeds {tolerance:g}. {basis}")
    if reference_doubt and not trust_reference:
        return Judgement(
            "inconclusive",
            f"The reference may know these items itself, which would hide a leak: {reference_doubt}.",
            "Use a reference that was trained before the benchmark appeared, or pass --trust-reference.",
        )
    if failed := int(sample.uncorrected.sum()):
        return Judgement(
            "inconclusive",
            f"δ failed to correct {failed} of the flagged items, so the inflation may be larger than it shows.",
            "Raise --refine-steps.",
        )
    if unread > tolerance:
        return Judgement(
            "inconclusive",
            f"{unread:.0%} of the items have no text of their own that could be read, so their leak would not show.",
            "Use a task that shows each item's text in its prompt or its choices.",
        )
    if inflation.high <= tolerance and items >= _LEAST_ITEMS:
        reason = f"The gain from items that look memorised is shown to be {tolerance:g} or less."
        if not short_answers:
            return Judgement("pass", reason)
        if trust_reference or not sample.beyond_halfway.exceeds(0, risk):
            return Judgement("pass", f"{reason} {_UNSEEN}")
        return Judgement(
            "inconclusive",
            f"The checkpoint makes under half as many errors as its reference. {_UNSEEN} Skill would look the same.",
            "Use a reference that is closer to the checkpoint, or pass --trust-reference.",
        )
    if any(shown):
        return Judgement(
            "inconclusive",
            f"Only one of the two estimates shows a gain above {tolerance:g}.",
            "Audit more items, or use a reference that is closer to the checkpoint, such as its own base.",
        )
    # An interval narrows with the root of the items, or with the items themselves while none is flagged.
    ratio = (inflation.high - inflation.value) / max(abs(tolerance - inflation.value), 1e-3)
    needed = max(_LEAST_ITEMS, items + 1, math.ceil(items * ratio ** (2 if sample.probability.any() else 1)))
    return Judgement(
        "inconclusive",
        f"{items} items are too few to tell whether the gain exceeds {tolerance:g}. Copies of an item count once.",
        f"About {needed:,} items would settle it, if they are like these. Raise or drop --limit, or set a "
        "--tolerance that the benchmark's size can resolve.",
    )


def overall(verdicts: Iterable[str]) -> Verdict:
    found = set(verdicts)
    return "inflated" if "inflated" in found else "pass" if found == {"pass"} else "inconclusive"
