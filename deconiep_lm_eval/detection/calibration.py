"""Setting the gate from a checkpoint, its reference and a benchmark. No twin, and no list of leaked items.

A mixture can always be fitted, so the gate is set only after one of four tests has shown memorisation.
Their floors come from the tuning simulations in docs/results.md.
"""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import binom, norm, rankdata

from deconiep_lm_eval.detection.evidence import Observation, familiarity, most_familiar_question
from deconiep_lm_eval.detection.gate import Gate
from deconiep_lm_eval.detection.mixture import MIN_CONTROLS, Mixture, honest_lead
from deconiep_lm_eval.settings import MIN_ITEMS

NOTHING = "no sign of memorisation"
_SIGNIFICANCE = 1e-3
_GROUP_GAP, _LEAST_GROUP = 0.5, 4
_VERBATIM, _VERBATIM_LOSS, _VERBATIM_RIGHT = 0.5, 1.5, 0.9
# Where items usually lie, for a benchmark that has too few of one group to show it.
_USUAL = {"prompt": Mixture(0.5, 0.1, 0.15, 0.9, 0.3), "answer": Mixture(0.5, 0.2, 0.3, 1.3, 0.3)}
_LONG_ANSWER_NATS, _RECITED, _RECITED_BY_CHANCE = 8.0, 1.2, 0.02
_MOST_USES = 3
_HONEST_CORRELATION = 0.25
_REWORDED_BUDGET, _REWORDED_FLOOR = 0.03, 0.35


def calibrate(items: Sequence[Observation]) -> Gate:
    if len(items) < MIN_ITEMS:
        return Gate("too few items to look for memorisation")
    prompts = np.array([item.evidence.prompt for item in items])
    mixture = Mixture.fitted(prompts)
    upper = mixture.probability(prompts) > 0.5
    if _nearly_all_verbatim(items, prompts):
        gate = Gate("nearly every question is known word for word", mixture=_USUAL["prompt"])
    elif mixture.high - mixture.low >= _GROUP_GAP and _LEAST_GROUP <= upper.sum() < len(items):
        if not _is_checkpoints_doing(items, upper, mixture):
            return Gate(NOTHING)
        gate = Gate("some questions are known word for word", mixture=mixture)
    elif _answers_recited(items, float(np.median(prompts))):
        return _with_strength(_answer_gate(items), items)
    elif _familiar_together(items):
        gate = Gate("the more familiar a question is, the more familiar is its answer", mixture=mixture)
    else:
        return Gate(NOTHING)
    return _with_strength(dataclasses.replace(gate, reworded_above=_reworded_threshold(gate, items)), items)


def _question_losses(items: Sequence[Observation]) -> np.ndarray:
    return np.array([most_familiar_question(item.checkpoint, item.reference)[1].loss for item in items]).clip(0.05, 20)


def _is_checkpoints_doing(items: Sequence[Observation], upper: np.ndarray, mixture: Mixture) -> bool:
    """A reference that memorised some items also makes two groups, and then the upper one is innocent."""
    losses = np.log(_question_losses(items))
    return bool(losses[~upper].mean() - losses[upper].mean() >= (mixture.high - mixture.low) / 4)


def _nearly_all_verbatim(items: Sequence[Observation], prompts: np.ndarray) -> bool:
    """A far weaker reference also makes all questions look familiar, but not easy, nor all answers right."""
    right = [item.is_right for item in items if item.right and item.evidence.choice is not None]
    familiar = np.quantile(prompts, 0.2) >= _VERBATIM and np.median(_question_losses(items)) <= _VERBATIM_LOSS
    return bool(familiar and fmean(right or [1]) >= _VERBATIM_RIGHT)


def _answers_recited(items: Sequence[Observation], general_lead: float) -> bool:
    """Knowledge can pick an answer's first token. Only memory knows how a long answer is worded after it."""
    # A checkpoint that is better at all text is better at answers too.
    floor = _RECITED + 3 * max(0.0, general_lead)
    recited = [right and familiarity(own, other, slack=2) >= floor for right, own, other in _long_answers(items)]
    by_chance = binom.sf(sum(recited) - 1, len(recited), _RECITED_BY_CHANCE)
    return bool(sum(recited) >= _LEAST_GROUP and by_chance < _SIGNIFICANCE)


def could_show_recitation(items: Sequence[Observation]) -> bool:
    """Whether a leak of the answers alone could be seen on these items."""
    return len(list(_long_answers(items))) >= MIN_CONTROLS


def _long_answers(items: Sequence[Observation]) -> Iterator[tuple[bool, float, float]]:
    """Whether each is right, and both models' log-likelihoods of it after its first token."""
    # A label that many items share, such as a topic, is learned by any honest tuning.
    uses = Counter(answer for item in items for answer in set(item.answers))
    for item in items:
        if item.right:
            best = item.checkpoint.favourite
            checkpoint, reference = (
                reading.answers[best].after_opening for reading in (item.checkpoint, item.reference)
            )
            if -reference >= _LONG_ANSWER_NATS and uses[item.answers[best]] <= _MOST_USES:
                yield item.is_right, checkpoint, reference


def _answer_gate(items: Sequence[Observation]) -> Gate:
    signal: Any = "choice" if fmean(item.evidence.choice is not None for item in items) >= 0.5 else "draft"
    values = np.array([value for item in items if (value := getattr(item.evidence, signal)) is not None])
    mixture, usual = Mixture.fitted(values), _USUAL["answer"]
    all_memorised = np.quantile(values, 0.2) > (usual.low + usual.high) / 2 and fmean(i.is_right for i in items) > 0.9
    return Gate("long answers are recited word for word", signal, usual if all_memorised else mixture)


def _familiar_together(items: Sequence[Observation]) -> bool:
    """A text seen once stands out little. But seeing it leaves a trace on both its question and its answer."""
    items = [item for item in items if not item.answer_in_question]
    tasks = np.array([item.task for item in items])
    freedom = len(items) - len(set(tasks)) - 2
    if freedom < MIN_CONTROLS:
        return False
    ranks = np.array([(item.evidence.prompt, item.evidence.answer) for item in items])
    for task in set(tasks):  # Tasks differ in both, with no leak.
        ranks[tasks == task] = (rankdata(ranks[tasks == task], axis=0) - 0.5) / (tasks == task).sum() - 0.5
    correlation = ranks.prod(axis=1).sum() / max(np.linalg.norm(ranks, axis=0).prod(), 1e-9)
    return bool(correlation > np.tanh(np.arctanh(_HONEST_CORRELATION) + norm.isf(_SIGNIFICANCE) / freedom**0.5))


def _reworded_threshold(gate: Gate, items: Sequence[Observation]) -> float | None:
    """As low as it can be while few of the items that look unmemorised would change their answer."""
    controls = [item for item in items if item.evidence.choice is not None and not gate.openness(item.evidence)]
    if len(controls) < MIN_CONTROLS:
        return None
    at_stake = [item.evidence.answer for item in controls if item.evidence.disputed]
    beyond_budget = sorted(at_stake, reverse=True)[int(_REWORDED_BUDGET * len(controls)) :]
    return max([_REWORDED_FLOOR, *beyond_budget[:1]])


def _with_strength(gate: Gate, items: Sequence[Observation]) -> Gate:
    """Let the checkpoint keep, on memorised items, the lead over its reference that it shows on the others."""
    items = [item for item in items if item.evidence.choice is not None and item.right]
    rights = [item.right or () for item in items]
    reference_right = np.array(
        [right[item.reference.favourite] for item, right in zip(items, rights, strict=True)], dtype=float
    )
    leads = np.array([item.is_right for item in items]) - reference_right
    estimate = honest_lead(leads, np.array([gate.probability(item.evidence) for item in items]))
    if estimate is None:
        return gate
    lead, margin = estimate[0], 2 * float(np.linalg.norm(estimate[1]))
    if lead <= margin:
        return gate
    # A lead that is barely beyond noise is barely kept.
    wanted = reference_right.mean() + lead - margin**2 / lead
    openness = [gate.openness(item.evidence) for item in items]

    def accuracy(strength: float) -> float:
        trial = dataclasses.replace(gate, strength=strength)
        return fmean(
            right[int(np.argmax(trial.target(opened, item.checkpoint.totals, item.reference.totals)))]
            for opened, item, right in zip(openness, items, rights, strict=True)
        )

    strength = min((step / 100 for step in range(100, -1, -1)), key=lambda s: abs(accuracy(s) - wanted))
    return dataclasses.replace(gate, strength=strength)
