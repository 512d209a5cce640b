"""The rule that turns a task's assessment into `pass`, `inflated` or `inconclusive`."""

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from deconiep_lm_eval.stats.coverage import UNFIT
from deconiep_lm_eval.stats.inflation import InflationEstimator
from deconiep_lm_eval.stats.reference_check import reference_doubt

Verdict = Literal["pass", "inflated", "inconclusive"]
_EXIT_CODES = {"pass": 0, "inflated": 1, "inconclusive": 3}
_AS_VERDICT = {"shown": "inflated", "suspected": "inconclusive", "none": "pass"}
# No test can tell on fewer, whatever the tolerance.
_LEAST_ITEMS = 50
_NEW_CONTROLS = "Name items of the same kind that the checkpoint cannot have seen, with --controls"


class Judgement(NamedTuple):
    verdict: Verdict
    reason: str
    remedy: str | None = None
    reference_doubt: str | None = None


def judge(assessed: InflationEstimator, tolerance: float) -> Judgement:
    doubt = reference_doubt(assessed.tests, assessed.scores.reference >= 0.5)
    return _judged(assessed, tolerance, doubt)._replace(reference_doubt=doubt)


def _judged(assessed: InflationEstimator, tolerance: float, doubt: str | None) -> Judgement:
    tests, inflation = assessed.tests, assessed.inflation
    if tests.significant and inflation.low > tolerance:
        return Judgement("inflated", f"Items are memorised: {tests.finding}. Their gain exceeds {tolerance:g}.")
    if doubt and not assessed.trust_reference:
        return Judgement(
            "inconclusive",
            f"The reference may know these items itself, which would hide a leak: {doubt}.",
            "Use a reference that was trained before the benchmark appeared, or pass --trust-reference.",
        )
    if (unread := assessed.scores.weights @ [not item.is_scored for item in tests.items]) > tolerance:
        return Judgement(
            "inconclusive",
            f"{unread:.0%} of the items have no text of their own that could be read, so their leak would not show.",
            "Use a task that shows each item's text in its prompt or its choices.",
        )
    if inflation.high <= tolerance and len(tests.items) >= _LEAST_ITEMS and not assessed.is_blind:
        if tests.significant:
            found = f"Items are memorised: {tests.finding}. But their gain is"
        elif tests.findings:
            found = f"There is a sign of a leak: {tests.findings[0].text}. But its gain is"
        else:
            found = "No leak of the kinds looked for was proved. The gain from whole items known by heart is"
        return Judgement("pass", f"{found} {tolerance:g} or less.")
    return Judgement("inconclusive", *_what_is_open(assessed, tolerance))


def _what_is_open(assessed: InflationEstimator, tolerance: float) -> tuple[str, str]:
    tests, items = assessed.tests, len(assessed.tests.items)
    unfit = UNFIT.get(tests.validity)
    more = f"{_NEW_CONTROLS}: {unfit}." if unfit else "More items or more controls would settle it."
    if tests.significant:
        return f"Items are memorised: {tests.finding}. Whether they gain over {tolerance:g} is not shown.", more
    if tests.findings:
        finding = tests.findings[0].text
        return (
            f"There is a sign of a leak, short of proof: {finding}. Chance or honest training could explain it.",
            more,
        )
    if assessed.has_gap:
        return "The items score above their controls. Chance, harder controls or a leak could explain it.", more
    if items >= _LEAST_ITEMS and assessed.is_blind:
        return (
            f"Nothing shows how the checkpoint treats items that it has not seen: {unfit}, and its own base is not the "
            "reference.",
            f"{_NEW_CONTROLS}, or give its base as --reference.",
        )
    if items >= _LEAST_ITEMS and assessed.has_unchecked_lead:
        return (
            f"The checkpoint leads its reference by {assessed.scores.lead.value:.2f}. Skill and a leak in another "
            f"format would look the same, since {unfit}.",
            f"{_NEW_CONTROLS}, or pass --trust-reference.",
        )
    needed = max(_LEAST_ITEMS, items + 1, math.ceil(items * assessed.unseen / max(tolerance, 1e-3)))
    size = f"About {needed:,} items{', and as many controls,' * (not tests.own_base)} would settle it"
    return (
        f"{items} items are too few to tell whether the gain exceeds {tolerance:g}. Copies of an item count once.",
        f"{size if not assessed.is_blind else 'More items would settle it'}, if they are like these. Raise or drop "
        "--limit, or set a --tolerance that the benchmark's size can resolve.",
    )


def with_doubt(task: dict[str, Any], doubt: str | None) -> dict[str, Any]:
    """A task's report, given what its readings cannot show of the reference."""
    if not doubt or task["verdict"] != "pass" or task["settings"]["trust_reference"]:
        return task
    return task | {
        "verdict": "inconclusive",
        "reason": f"No leak shows against the reference, but it may share one: {doubt}.",
        "remedy": "Name an earlier model, or none, as the reference, or pass --trust-reference.",
        "reference_doubt": doubt,
    }


def overall(verdicts: Iterable[str]) -> Verdict:
    found = set(verdicts)
    return "inflated" if "inflated" in found else "pass" if found == {"pass"} else "inconclusive"


def exit_code(report: dict[str, Any]) -> int:
    """--fail-on memorisation changes this, and leaves the verdict on the score as it is."""
    tasks = report["tasks"] if report["fail_on"] == "memorisation" else []
    return _EXIT_CODES[overall([report["verdict"], *(_AS_VERDICT[task["memorisation"]] for task in tasks)])]
