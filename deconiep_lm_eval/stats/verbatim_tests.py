"""Tests that need no control items: whether the checkpoint knows texts by heart that its reference does not.

They go by the familiarity that the template does not explain. Their floors come from simulations (docs/results.md).
"""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np
from scipy.stats import binom, norm, rankdata

from deconiep_lm_eval.config import MIN_ITEMS
from deconiep_lm_eval.stats.familiarity import familiarity
from deconiep_lm_eval.stats.findings import Finding, Pattern, Signal
from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS, Mixture

NEARLY_ALL, SOME = Pattern("nearly_all_verbatim"), Pattern("some_verbatim")
RECITED, TOGETHER = Pattern("recited_answers"), Pattern("familiar_together")

LEAST_GROUP = 4
_ALPHA = 1e-3
_GROUP_SEPARATION = 0.5
_VERBATIM, _BY_HEART, _VERBATIM_RIGHT = 0.5, 1.5, 0.9
_LONG_ANSWER_NATS, _RECITED, _RECITED_NULL_RATE = 8.0, 1.2, 0.02
_MOST_USES = 3
_HONEST_CORRELATION = 0.25
# The template's model is this much less surprised than the reference only where items are made from a template.
_TEMPLATED = 0.7


class VerbatimResult(NamedTuple):
    findings: list[Finding]
    controls_too: bool = False
    """Whether the controls are known by heart as well."""
    in_group: np.ndarray | None = None
    """Each item's probability of being among the known, if only some are."""


def run_verbatim_tests(
    items: Sequence[Observation], controls: Sequence[Observation], own_base: bool, controls_usable: bool = False
) -> VerbatimResult:
    """The findings of all four tests. One that the controls show too may be honest training, so is not significant."""
    if len(items) < MIN_ITEMS:
        return VerbatimResult([])
    controls = controls if len(controls) >= MIN_CONTROLS else ()
    findings, controls_too, in_group = [], False, None
    if _nearly_all_verbatim(items, own_base):
        controls_too = bool(controls) and _nearly_all_verbatim(controls, own_base)
        is_significant = not controls_too and items[0].reference is not None and not _is_templated(items)
        findings.append(Finding(NEARLY_ALL, is_significant))
    elif mixture := _verbatim_group(items):
        in_group = mixture.probability(_prompts(items))
        known, known_controls = in_group > 0.5, mixture.probability(_prompts(controls)) > 0.5
        controls_too = bool(controls) and bool(known_controls.mean() >= known.mean() * 2 / 3)
        group = [item for item, is_known in zip(items, known, strict=True) if is_known]
        is_plain = not _is_templated(group) and (group[0].reference is not None or _by_heart(group))
        findings.append(Finding(SOME, is_plain and (own_base or not controls_too)))
    if items[0].reference is not None:
        if _answers_recited(items):
            recited_too = bool(controls) and _answers_recited(controls)
            findings.append(Finding(RECITED, not recited_too, answer_signal(items)))
            controls_too |= recited_too
        # With usable controls, the test of their questions against the items' is surer and stronger.
        if not controls_usable and _familiar_together(items):
            together_too = bool(controls) and _familiar_together(controls)
            findings.append(Finding(TOGETHER, own_base and not together_too and not _is_templated(items)))
    return VerbatimResult(findings, controls_too, in_group)


def answer_signal(items: Sequence[Observation]) -> Signal:
    """The signal that holds the familiarity of most of these items' answers."""
    return "choice" if fmean(len(item.answers) > 1 for item in items) >= 0.5 else "draft"


def _prompts(items: Sequence[Observation]) -> np.ndarray:
    return np.array([item.beyond_template.prompt for item in items])


def _by_heart(items: Sequence[Observation]) -> bool:
    return bool(np.median([item.question_loss for item in items]) <= _BY_HEART)


def _is_templated(items: Sequence[Observation]) -> bool:
    """Whether the items are made from a template, of which a real model may learn more than the trigrams do."""
    if items[0].reference is None:
        return bool(np.median([item.template.question.loss for item in items]) <= _BY_HEART)
    return fmean(item.template.question.total > _TEMPLATED * item.baseline.question.total for item in items) > 0.5


def _nearly_all_verbatim(items: Sequence[Observation], own_base: bool) -> bool:
    """Whether four fifths of the questions are familiar, and easy and right too, which no weak reference causes."""
    if np.quantile(_prompts(items), 0.2) < _VERBATIM or not _by_heart(items):
        return False
    return own_base or fmean([item.is_right for item in items if item.right] or [1]) >= _VERBATIM_RIGHT


def _verbatim_group(items: Sequence[Observation]) -> Mixture | None:
    """A mixture whose upper group of questions is known by heart, if there is one."""
    prompts, losses = _prompts(items), np.log([item.question_loss for item in items])
    for mixture in Mixture.candidates(prompts):
        upper, separation = mixture.probability(prompts) > 0.5, mixture.high - mixture.low
        # Tuning on one subject can spoil all the others. That makes two groups, and neither is familiar.
        if separation >= _GROUP_SEPARATION and mixture.high > 0 and LEAST_GROUP <= upper.sum() < len(items):
            # A reference that memorised some items also makes two groups, and then the upper one is innocent.
            return mixture if losses[~upper].mean() - losses[upper].mean() >= separation / 4 else None
    return None


def _answers_recited(items: Sequence[Observation]) -> bool:
    """A binomial test of how many long right answers are familiar after the first token, which knowledge can pick."""
    answers, wrong_choices = _long_answers(items), _wrong_choices(items)
    # A checkpoint that is better at all text is better at answers too. One that is worse is worse at wrong ones too.
    floor = _RECITED + 3 * max(0.0, float(np.median(_prompts(items))))
    floor += min(0.0, float(np.median(wrong_choices))) if len(wrong_choices) >= MIN_CONTROLS else 0.0
    recited = [answer.is_right and answer.familiarity >= floor for answer in answers]
    null_rates = [_RECITED_NULL_RATE, 2 * fmean([value >= floor for value in wrong_choices] or [0])]
    # Any model is sure of its own words. If it is as sure of wrong ones, that is its style.
    if wrong := [answer.familiarity >= floor for answer in answers if answer.is_draft and not answer.is_right]:
        null_rates.append(1.25 * (sum(wrong) + 1) / (len(wrong) + 1) * (1 - len(wrong) / len(answers)))
    p_value = binom.sf(sum(recited) - 1, len(recited), min(1.0, max(null_rates)))
    return bool(sum(recited) >= LEAST_GROUP and p_value < _ALPHA)


def _wrong_choices(items: Sequence[Observation]) -> list[float]:
    """The familiarity of the long wrong choices, after their first token."""
    return [
        familiarity(answer.after_opening, base.after_opening, slack=2)
        for item in items
        if item.gold is not None
        for answer, base, is_right in zip(item.checkpoint.answers, item.informed.answers, item.right or (), strict=True)
        if not is_right and -base.after_opening >= _LONG_ANSWER_NATS
    ]


def least_recited(items: Sequence[Observation]) -> int | None:
    """The fewest items whose answers alone, learned by heart, would show. None if these answers cannot."""
    if items[0].reference is None or (count := len(_long_answers(items))) < MIN_CONTROLS:
        return None
    return round(max(LEAST_GROUP, binom.isf(_ALPHA, count, _RECITED_NULL_RATE) + 1) * len(items) / count)


class _LongAnswer(NamedTuple):
    is_right: bool
    is_draft: bool
    familiarity: float
    """The familiarity of the answer after its first token."""


def _long_answers(items: Sequence[Observation]) -> list[_LongAnswer]:
    # A label that many items share, such as a topic, is learned by any honest tuning.
    uses, long_answers = Counter(answer for item in items for answer in set(item.answers)), []
    for item in items:
        if item.right:
            best = item.checkpoint.favourite
            total, base = (model.answers[best].after_opening for model in (item.checkpoint, item.informed))
            if -base >= _LONG_ANSWER_NATS and uses[item.answers[best]] <= _MOST_USES:
                is_draft = len(item.answers) == 1
                long_answers.append(_LongAnswer(item.is_right, is_draft, familiarity(total, base, slack=2)))
    return long_answers


def _familiar_together(items: Sequence[Observation]) -> bool:
    """Whether questions' and answers' familiarity correlate in rank more than honest training explains (Fisher's z).

    A text seen once stands out little, but seeing it leaves a trace on both.
    """
    items = [item for item in items if not item.answer_in_question]
    tasks = np.array([item.task for item in items])
    freedom = len(items) - len(set(tasks)) - 2
    if freedom < MIN_CONTROLS:
        return False
    ranks = np.array([(item.beyond_template.prompt, item.beyond_template.answer) for item in items])
    for task in set(tasks):  # Tasks differ in both, with no leak.
        ranks[tasks == task] = (rankdata(ranks[tasks == task], axis=0) - 0.5) / (tasks == task).sum() - 0.5
    correlation = ranks.prod(axis=1).sum() / max(np.linalg.norm(ranks, axis=0).prod(), 1e-9)
    return bool(correlation > np.tanh(np.arctanh(_HONEST_CORRELATION) + norm.isf(_ALPHA) / freedom**0.5))
