"""The sentence for each value that the `test` step gives. No other module puts a finding or a verdict into words."""

from deconiep_lm_eval.stats import by_heart_test, control_test, order_test
from deconiep_lm_eval.stats.clean_score import DeltaScore
from deconiep_lm_eval.stats.coverage import LeakKind
from deconiep_lm_eval.stats.findings import CleanMethod, DeltaFault, Finding, Pattern, Validity
from deconiep_lm_eval.stats.prospect import Prospect, Way
from deconiep_lm_eval.stats.reference_check import Doubt
from deconiep_lm_eval.stats.thresholds import LEAST_CONTROLS, LEAST_ITEMS
from deconiep_lm_eval.stats.verdict import Grounds, Judgement, Reason

PATTERNS: dict[Pattern, str] = {
    control_test.ABOVE_CONTROLS: "items are more familiar than their controls",
    by_heart_test.SOME_QUESTIONS: "some questions are known by heart",
    by_heart_test.SOME_ANSWERS: "some long answers are known by heart",
    by_heart_test.MOST_QUESTIONS: "most questions are far more familiar than unseen text is",
    by_heart_test.MOST_ANSWERS: "most long answers are far more familiar than unseen text is",
    order_test.ORDER: "answers are right in the published order of the options, and wrong in another",
}
DOUBTS = {
    Doubt.NEAR_COPY: "its scores or its weights show it to be a near-copy of the checkpoint",
    Doubt.KNOWS_ITEMS: "it knows many items by heart",
    Doubt.BASE_NOT_FOUND: "the model cards could not be followed to a first base",
    Doubt.INFLATED_ON_BOARD: "it, or a model behind it, is inflated on this board",
    Doubt.NOT_VOUCHED_FOR: "only a model card names it, and it has not passed on this board",
}
LEAK_KINDS = {
    LeakKind.WHOLE: "whole items",
    LeakKind.ANY: "a leak of any kind",
    LeakKind.SHARED: "a shared leak",
}
INVALID_CONTROLS: dict[Validity | None, str] = {
    None: "there are no controls",
    "too few": "the controls are too few",
    "different": "the controls are not like the items",
    "seen": "the checkpoint seems to have seen the controls",
}
UNMATCHED: dict[Validity | None, str] = {
    "too few": "Too few items are left to tell the gain.",
    "different": "The others are not like them, and so cannot tell the gain.",
    "seen": "The checkpoint seems to have seen the others too, so they cannot tell the gain.",
}
CLEAN_METHODS: dict[CleanMethod, str] = {
    "plain": "the plain score",
    "delta": "decontaminated with δ",
    "estimate": "estimated",
    "range": "only a range",
}
_NEW_CONTROLS = "Name items of the same kind that the checkpoint cannot have seen, with --controls"


def summary(strongest: Finding | None, items: int) -> str:
    """What the tests of so many items found, in a clause. It leaves out a subject's name, which is a user's text."""
    if strongest and strongest.is_significant:
        return _clause(strongest)
    if items < LEAST_CONTROLS:
        return "too few items to look for memorisation"
    return "no significant evidence of memorisation" if strongest else "no sign of memorisation"


def explanation(judgement: Judgement) -> tuple[str, str | None]:
    """The reason for a verdict and, if it is inconclusive, what would settle it."""
    grounds, tolerance = judgement.grounds, f"{judgement.criteria.tolerance:g}"
    finding, doubt = grounds.strongest and _clause(grounds.strongest), judgement.doubt and DOUBTS[judgement.doubt]
    invalid = INVALID_CONTROLS.get(grounds.validity)
    more = f"{_NEW_CONTROLS}: {invalid}." if invalid else "More items or more controls would settle it."
    share = grounds.data and f"The training data holds {grounds.data.share:.1%} of the items"
    unread = " The scan clears nothing, since it read no rows or not all, or did not look for rewordings." * bool(
        grounds.data and not grounds.data.is_complete
    )
    match judgement.reason:
        case Reason.IN_THE_DATA:
            return f"{share}. Their gain exceeds {tolerance}.", None
        case Reason.MOST_IN_THE_DATA:
            lead = f"The checkpoint leads its base by {grounds.lead.value:.2f}" if grounds.lead else ""
            return f"{share}. {lead}, and only controls could show how much is skill.", None
        case Reason.MATCHES_MAY_GAIN:
            reason = f"{share}. With any that are too short to search for, they may gain over {tolerance}."
            return reason, "Read the matches in the scan's page, and train without the rows that hold items."
        case Reason.CLEAN_DATA:
            found = f"{share}, and their gain is {tolerance} or less"
            found = found if grounds.data and grounds.data.share else "The training data holds none of the items"
            rests = "This pass rests on that data being all that the checkpoint saw after its base."
            return f"{found}. Rewordings were looked for, and the model shows no sign of a leak. {rests}", None
        case Reason.EXCEEDS_TOLERANCE:
            return f"Items are memorised: {finding}. Their gain exceeds {tolerance}.", None
        case Reason.ALL_MEMORISED:
            lead = f"The checkpoint leads its base by {grounds.lead.value:.2f}" if grounds.lead else ""
            return f"Items are memorised: {finding}. {lead}, and only controls could show how much is skill.", None
        case Reason.WITHIN_TOLERANCE:
            return _cleared(grounds, tolerance), None
        case Reason.DOUBTFUL_REFERENCE:
            remedy = f"{_NEW_CONTROLS}, or use a reference that was trained before the benchmark appeared."
            return f"The reference may know these items itself, which would hide a leak: {doubt}.", remedy
        case Reason.DOUBTFUL_LINEAGE:
            remedy = f"{_NEW_CONTROLS}, name a base that you trust with --reference, or pass --trust-reference."
            return f"No leak shows against the reference, but it may share one: {doubt}.", remedy
        case Reason.ZERO_SCORE:
            remedy = "Look at the answers with --log_samples. Check the chat template, --gen_kwargs and --metric."
            return "The plain score is 0. That usually means that the answers were misread.", remedy
        case Reason.UNSCORED_ITEMS:
            reason = f"{grounds.unscored_share:.0%} of the items have no text to score, so their leak would not show."
            return reason, "Use a task that shows each item's text in its prompt or its choices."
        case Reason.GAIN_UNCERTAIN:
            return f"Items are memorised: {finding}. Whether they gain over {tolerance} is not shown.", more
        case Reason.NOT_SIGNIFICANT:
            reason = f"There is a sign of a leak, but it is not significant: {finding}."
            return f"{reason} Chance or honest training could explain it.", more
        case Reason.EXCEEDS_CONTROLS:
            gap = f"The items score {grounds.gap.value:.2f} above their controls." if grounds.gap else ""
            return f"{gap} Chance, harder controls or a leak could explain it.", more
        case Reason.BLIND:
            blind = f"Nothing shows how the checkpoint treats items that it has not seen: {invalid}"
            remedy = f"{_NEW_CONTROLS}, or give its base as --reference."
            return f"{blind}, and its own base is not the reference.", remedy
        case Reason.UNCHECKED_LEAD:
            lead = f"The checkpoint leads its reference by {grounds.lead.value:.2f}." if grounds.lead else ""
            return f"{lead} Skill and a leak would look the same, since {invalid}.{unread}", f"{_NEW_CONTROLS}."
        case Reason.TOO_FEW_ITEMS:
            count, controls = judgement.items_needed, ", and as many controls," * (not grounds.rests_on_reference)
            return (
                f"{grounds.items} items are too few to tell whether the gain exceeds {tolerance}. Copies of an item "
                f"count once.{unread}",
                f"{f'About {count:,}' if count else 'More'} items{controls} would settle it, if they are like these. "
                "Raise or drop --limit, or set a --tolerance that the benchmark's size can resolve.",
            )


def _cleared(grounds: Grounds, tolerance: str) -> str:
    """What a pass means: what was found, the sizes that would have been, and what it does not clear."""
    found = "No leak was found."
    if finding := grounds.strongest:
        opening = "Items are memorised" if finding.is_significant else "There is a sign of a leak"
        found = f"{opening}: {_clause(finding)}. But the gain is {tolerance} or less."
    sizes = []
    if whole := grounds.whole_limit:
        sizes.append(f"a leak of {whole.items} whole items, worth {whole.gain:.3f}")
    if grounds.any_limit:
        beyond = " over the reference's score" * grounds.rests_on_reference
        sizes.append(f"a leak of any kind that adds {grounds.any_limit.gain:.3f}{beyond}")
    only_after = "This clears only what the checkpoint learned after its reference." * grounds.rests_on_reference
    would_show = f"The audit would have found {', or '.join(sizes)}." * bool(sizes)
    return " ".join(filter(None, [found, would_show, only_after]))


def outlook(prospect: Prospect) -> str:
    """What follows a task's name in a dry run: whether it can pass, and what would let it."""
    invalid, otherwise = INVALID_CONTROLS.get(prospect.validity), f"{_NEW_CONTROLS}, or make it advisory in a suite."
    match prospect.way:
        case Way.BY_CONTROLS if prospect.least_score < 0.005:
            return "can pass."
        case Way.BY_CONTROLS:
            remedy = "More items or controls, or a wider --tolerance, would lower that."
            return f"can pass if the checkpoint scores {prospect.least_score:.2f} or more. {remedy}"
        case Way.BY_DATA:
            return "can pass if a whole scan of the training data, rewordings included, finds next to none of it."
        case Way.BY_OWN_BASE:
            return f"can pass only if the checkpoint is no better at it than its base, since {invalid}. {otherwise}"
        case Way.TOO_FEW_ITEMS:
            return f"cannot pass with under {LEAST_ITEMS} distinct items. Raise or drop --limit, or make it advisory."
        case Way.BLIND:
            return f"cannot pass, since {invalid} and the reference is not the checkpoint's base. {otherwise}"
        case Way.DOUBTFUL_LINEAGE:
            return f"cannot pass, since {invalid} and its lineage is in doubt. Name its base with --reference."


def why_not_looked_for(kind: LeakKind, grounds: Grounds) -> str:
    if kind is LeakKind.SHARED:
        return f"one that {'the reference has' if grounds.rests_on_reference else 'the controls have'} too may not show"
    if grounds.any_limit:
        return "no number of them would stand out"
    return f"{INVALID_CONTROLS[grounds.validity]}, and no base of its own vouches for the checkpoint"


def why_not_delta(fault: DeltaFault, delta: DeltaScore) -> str:
    match fault:
        case "metric":
            why = "δ decides which choice wins, and this metric grades their probabilities"
        case "unchecked":
            why = "too few items are unseen to check δ with a placebo"
        case "placebo":
            why = "δ also changes the score of items that never leaked"
        case "estimate":
            why = f"δ took away {delta.drop.value:z.3f}, which is outside the inflation's interval"
    return f"The clean score is the estimate, since {why}."


def _clause(finding: Finding) -> str:
    return "in a subject, " * (finding.subject is not None) + PATTERNS[finding.pattern]
