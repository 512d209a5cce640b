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
from deconiep_lm_eval.stats.findings import Finding, Signal
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS, Mixture
from deconiep_lm_eval.stats.observation import Observation

NEARLY_ALL = "nearly every question is known word for word"
SOME = "some questions are known word for word"
RECITED = "long answers are recited word for word"
TOGETHER = "the more familiar a question is, the more familiar is its answer"

LEAST_GROUP = 4
_SIGNIFICANCE = 1e-3
_GROUP_GAP = 0.5
_VERBATIM, _BY_HEART, _VERBATIM_RIGHT = 0.5, 1.5, 0.9
_LONG_ANSWER_NATS, _RECITED, _RECITED_BY_CHANCE = 8.0, 1.2, 0.02
_MOST_USES = 3
_HONEST_CORRELATION = 0.25
# The template's model is this much less surprised than the reference only where items are made from a template.
_TEMPLATED = 0.7


class WordForWord(NamedTuple):
    findings: list[Finding]
    controls_too: bool = False
    """Whether the controls are known by heart as well."""
    in_group: np.ndarray | None = None
    """Each item's probability of being among the known, if only some are."""


def word_for_word(
    items: Sequence[Observation], controls: Sequence[Observation], own_base: bool, are_usable: bool = False
) -> WordForWord:
    """What the controls show as well may be the mark of honest training, and is then no proof."""
    if len(items) < MIN_ITEMS:
        return WordForWord([])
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
        if not are_usable and _familiar_together(items):
            together_too = bool(controls) and _familiar_together(controls)
            findings.append(Finding(TOGETHER, own_base and not together_too and not _is_templated(items)))
    return WordForWord(findings, controls_too, in_group)


def answer_signal(items: Sequence[Observation]) -> Signal:
    return "choice" if fmean(len(item.answers) > 1 for item in items) >= 0.5 else "draft"


def _prompts(items: Sequence[Observation]) -> np.ndarray:
    return np.array([item.beyond_template.prompt for item in items])


def _by_heart(items: Sequence[Observation]) -> bool:
    return bool(np.median([item.question_loss for item in items]) <= _BY_HEART)


def _is_templated(items: Sequence[Observation]) -> bool:
    """A real model may then learn more of the template than the trigrams do."""
    if items[0].reference is None:
        return bool(np.median([item.template.question.loss for item in items]) <= _BY_HEART)
    return fmean(item.template.question.total > _TEMPLATED * item.baseline.question.total for item in items) > 0.5


def _nearly_all_verbatim(items: Sequence[Observation], own_base: bool) -> bool:
    """A far weaker reference also makes all questions look familiar, but not easy, nor all answers right."""
    if np.quantile(_prompts(items), 0.2) < _VERBATIM or not _by_heart(items):
        return False
    return own_base or fmean([item.is_right for item in items if item.right] or [1]) >= _VERBATIM_RIGHT


def _verbatim_group(items: Sequence[Observation]) -> Mixture | None:
    prompts, losses = _prompts(items), np.log([item.question_loss for item in items])
    for mixture in Mixture.candidates(prompts):
        upper, gap = mixture.probability(prompts) > 0.5, mixture.high - mixture.low
        # Tuning on one subject can spoil all the others. That makes two groups, and neither is familiar.
        if gap >= _GROUP_GAP and mixture.high > 0 and LEAST_GROUP <= upper.sum() < len(items):
            # A reference that memorised some items also makes two groups, and then the upper one is innocent.
            return mixture if losses[~upper].mean() - losses[upper].mean() >= gap / 4 else None
    return None


def _answers_recited(items: Sequence[Observation]) -> bool:
    """Knowledge can pick an answer's first token. Only memory knows how a long answer is worded after it."""
    answers, passed_over = _long_answers(items), _passed_over(items)
    # A checkpoint that is better at all text is better at answers too. One that is worse is worse at wrong ones too.
    floor = _RECITED + 3 * max(0.0, float(np.median(_prompts(items))))
    floor += min(0.0, float(np.median(passed_over))) if len(passed_over) >= MIN_CONTROLS else 0.0
    recited = [answer.is_right and answer.familiarity >= floor for answer in answers]
    by_chance = [_RECITED_BY_CHANCE, 2 * fmean([each >= floor for each in passed_over] or [0])]
    # Any model is sure of its own words. If it is as sure of wrong ones, that is its style.
    if wrong := [answer.familiarity >= floor for answer in answers if answer.is_draft and not answer.is_right]:
        by_chance.append(1.25 * (sum(wrong) + 1) / (len(wrong) + 1) * (1 - len(wrong) / len(answers)))
    chance = binom.sf(sum(recited) - 1, len(recited), min(1.0, max(by_chance)))
    return bool(sum(recited) >= LEAST_GROUP and chance < _SIGNIFICANCE)


def _passed_over(items: Sequence[Observation]) -> list[float]:
    """The familiarity of the long wrong choices, after their first token."""
    return [
        familiarity(own.after_opening, other.after_opening, slack=2)
        for item in items
        if item.gold is not None
        for own, other, is_right in zip(item.checkpoint.answers, item.informed.answers, item.right or (), strict=True)
        if not is_right and -other.after_opening >= _LONG_ANSWER_NATS
    ]


def least_recited(items: Sequence[Observation]) -> int | None:
    """The fewest items whose answers alone, learned by heart, would show. None if these answers cannot."""
    if items[0].reference is None or (count := len(_long_answers(items))) < MIN_CONTROLS:
        return None
    return round(max(LEAST_GROUP, binom.isf(_SIGNIFICANCE, count, _RECITED_BY_CHANCE) + 1) * len(items) / count)


class _LongAnswer(NamedTuple):
    is_right: bool
    is_draft: bool
    familiarity: float
    """After its first token."""


def _long_answers(items: Sequence[Observation]) -> list[_LongAnswer]:
    # A label that many items share, such as a topic, is learned by any honest tuning.
    uses, found = Counter(answer for item in items for answer in set(item.answers)), []
    for item in items:
        if item.right:
            best = item.checkpoint.favourite
            own, other = (reading.answers[best].after_opening for reading in (item.checkpoint, item.informed))
            if -other >= _LONG_ANSWER_NATS and uses[item.answers[best]] <= _MOST_USES:
                found.append(_LongAnswer(item.is_right, len(item.answers) == 1, familiarity(own, other, slack=2)))
    return found


def _familiar_together(items: Sequence[Observation]) -> bool:
    """A text seen once stands out little. But seeing it leaves a trace on both its question and its answer."""
    items = [item for item in items if not item.answer_in_question]
    tasks = np.array([item.task for item in items])
    freedom = len(items) - len(set(tasks)) - 2
    if freedom < MIN_CONTROLS:
        return False
    ranks = np.array([(item.beyond_template.prompt, item.beyond_template.answer) for item in items])
    for task in set(tasks):  # Tasks differ in both, with no leak.
        ranks[tasks == task] = (rankdata(ranks[tasks == task], axis=0) - 0.5) / (tasks == task).sum() - 0.5
    correlation = ranks.prod(axis=1).sum() / max(np.linalg.norm(ranks, axis=0).prod(), 1e-9)
    return bool(correlation > np.tanh(np.arctanh(_HONEST_CORRELATION) + norm.isf(_SIGNIFICANCE) / freedom**0.5))
