"""The sentence for each value that the `test` step gives. No other module puts a finding or a verdict into words."""

from deconiep_lm_eval.config import MIN_ITEMS
from deconiep_lm_eval.stats import control_tests, order_test, verbatim_tests
from deconiep_lm_eval.stats.coverage import Coverage, LeakKind
from deconiep_lm_eval.stats.findings import Finding, Pattern, Validity
from deconiep_lm_eval.stats.intervals import Interval
from deconiep_lm_eval.stats.reference_check import Doubt
from deconiep_lm_eval.stats.verdict import Judgement, Reason

PATTERNS: dict[Pattern, str] = {
    verbatim_tests.NEARLY_ALL: "nearly every question is known word for word",
    verbatim_tests.SOME: "some questions are known word for word",
    verbatim_tests.RECITED: "long answers are recited word for word",
    verbatim_tests.TOGETHER: "the more familiar a question is, the more familiar is its answer",
    order_test.ORDER: "answers are right in the published order of the options, and wrong in another",
    control_tests.FAMILIAR_QUESTIONS: "questions are more familiar than the controls'",
    control_tests.FAMILIAR_WORDING: "long answers' wording is more familiar than the controls'",
    control_tests.FAMILIAR_ANSWERS: "answers are more familiar than the controls'",
    control_tests.WIDE_MARGINS: "right answers lead by more than the controls' do",
}
DOUBTS = {
    Doubt.SAME_SCORES: "it scores every item exactly as the checkpoint does",
    Doubt.KNOWS_QUESTIONS: "it knows many questions word for word, and answers those correctly",
    Doubt.RECITES_ANSWERS: "it recites many long answers word for word",
    Doubt.MORE_MEMORISED: "it shows the signs of memorisation that the checkpoint lacks",
    Doubt.BASE_NOT_FOUND: "its own base could not be found",
    Doubt.INFLATED_ON_BOARD: "it, or a model behind it, is inflated on this board",
}
LEAK_KINDS = {
    LeakKind.WHOLE: "whole items",
    LeakKind.ANSWERS: "answers alone",
    LeakKind.FAINT: "faint, reworded or reformatted items",
    LeakKind.SHARED: "what the reference or the controls share",
}
INVALID_CONTROLS: dict[Validity | None, str] = {
    None: "there are no controls",
    "too few": "the controls are too few",
    "different": "the controls differ from the items",
    "seen": "the checkpoint seems to have seen the controls",
}
_NOT_LOOKED_FOR = {
    LeakKind.WHOLE: "{invalid}, and the checkpoint's own base is not the reference",
    LeakKind.ANSWERS: "{invalid}, and the answers are neither long ones with a reference to compare, nor letters to "
    "reorder",
    LeakKind.FAINT: "{invalid}",
    LeakKind.SHARED: "it leaves no difference to see",
}
_NEW_CONTROLS = "Name items of the same kind that the checkpoint cannot have seen, with --controls"


def summary(strongest: Finding | None, items: int) -> str:
    """What the tests of so many items found, in a clause. It leaves out a subject's name, which is a user's text."""
    if strongest and strongest.is_significant:
        return _clause(strongest)
    if items < MIN_ITEMS:
        return "too few items to look for memorisation"
    return "no significant evidence of memorisation" if strongest else "no sign of memorisation"


def explanation(judgement: Judgement) -> tuple[str, str | None]:
    """The reason for a verdict and, if it is inconclusive, what would settle it."""
    grounds, tolerance = judgement.grounds, f"{judgement.criteria.tolerance:g}"
    finding, doubt = grounds.strongest and _clause(grounds.strongest), judgement.doubt and DOUBTS[judgement.doubt]
    invalid = INVALID_CONTROLS.get(grounds.validity)
    more = f"{_NEW_CONTROLS}: {invalid}." if invalid else "More items or more controls would settle it."
    match judgement.reason:
        case Reason.EXCEEDS_TOLERANCE:
            return f"Items are memorised: {finding}. Their gain exceeds {tolerance}.", None
        case Reason.WITHIN_TOLERANCE if grounds.is_significant:
            return f"Items are memorised: {finding}. But their gain is {tolerance} or less.", None
        case Reason.WITHIN_TOLERANCE if finding:
            return f"There is a sign of a leak: {finding}. But its gain is {tolerance} or less.", None
        case Reason.WITHIN_TOLERANCE:
            gain = f"The gain from whole items known by heart is {tolerance} or less."
            return f"No leak of the kinds looked for was found. {gain}", None
        case Reason.REFERENCE_KNOWS_ITEMS:
            remedy = "Use a reference that was trained before the benchmark appeared, or pass --trust-reference."
            return f"The reference may know these items itself, which would hide a leak: {doubt}.", remedy
        case Reason.DOUBTFUL_LINEAGE:
            remedy = "Name an earlier model, or none, as the reference, or pass --trust-reference."
            return f"No leak shows against the reference, but it may share one: {doubt}.", remedy
        case Reason.UNSCORED_ITEMS:
            reason = f"{grounds.unscored_share:.0%} of the items have no text to score, so their leak would not show."
            return reason, "Use a task that shows each item's text in its prompt or its choices."
        case Reason.GAIN_UNCERTAIN:
            return f"Items are memorised: {finding}. Whether they gain over {tolerance} is not shown.", more
        case Reason.NOT_SIGNIFICANT:
            reason = f"There is a sign of a leak, but it is not significant: {finding}."
            return f"{reason} Chance or honest training could explain it.", more
        case Reason.EXCEEDS_CONTROLS:
            return "The items score above their controls. Chance, harder controls or a leak could explain it.", more
        case Reason.BLIND:
            blind = f"Nothing shows how the checkpoint treats items that it has not seen: {invalid}"
            remedy = f"{_NEW_CONTROLS}, or give its base as --reference."
            return f"{blind}, and its own base is not the reference.", remedy
        case Reason.UNCHECKED_LEAD:
            lead = f"The checkpoint leads its reference by {grounds.unchecked_lead:.2f}."
            remedy = f"{_NEW_CONTROLS}, or pass --trust-reference."
            return f"{lead} Skill and a leak in another format would look the same, since {invalid}.", remedy
        case Reason.TOO_FEW_ITEMS:
            needed = f"About {judgement.items_needed:,} items{', and as many controls,' * (not grounds.own_base)}"
            return (
                f"{grounds.items} items are too few to tell whether the gain exceeds {tolerance}. Copies of an item "
                "count once.",
                f"{'More items' if grounds.is_blind else needed} would settle it, if they are like these. Raise or "
                "drop --limit, or set a --tolerance that the benchmark's size can resolve.",
            )


def why_not_looked_for(kind: LeakKind, coverage: Coverage, validity: Validity | None) -> str:
    if kind in coverage.too_few_items:
        return "the items are too few"
    return _NOT_LOOKED_FOR[kind].format(invalid=INVALID_CONTROLS.get(validity))


def disagreement(removed: Interval, inflation: Interval) -> str | None:
    """A warning if what δ took off the score lies outside the inflation's interval."""
    if inflation.low <= removed.value <= inflation.high:
        return None
    amount, error = ("less", "high") if removed.value < inflation.low else ("more", "low")
    return (
        f"δ took away {removed.value:.3f}, which is {amount} than the inflation, so the decontaminated score may be "
        f"too {error}."
    )


def _clause(finding: Finding) -> str:
    return "in a subject, " * (finding.subject is not None) + PATTERNS[finding.pattern]
