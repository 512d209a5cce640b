"""Setting the gate. A mixture can always be fitted, so it is set only once memorisation has been proved."""

import dataclasses
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from deconiep_lm_eval.stats.findings import Signal
from deconiep_lm_eval.stats.gate import OPENING, Gate
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS, Mixture, honest_lead
from deconiep_lm_eval.stats.observation import Observation
from deconiep_lm_eval.stats.rank_tests import discovery_threshold
from deconiep_lm_eval.stats.verbatim_tests import NEARLY_ALL, RECITED, SOME, TOGETHER

# Where items usually lie, for a benchmark that has too few of one group to show it.
_USUAL = {"prompt": Mixture(0.5, 0.1, 0.15, 0.9, 0.3), "answer": Mixture(0.5, 0.2, 0.3, 1.3, 0.3)}
# An option that keeps its probability in another order is known. One that loses most of it may be a memorised letter.
_BY_ORDER = Mixture(0.5, 0.0, 0.2, 0.7, 0.2)
_FALSE_SHARE = 0.1
_GAP_LEFT, _LEAST_GAP, _MOST_STEPS = 0.1, 0.01, 48
_REWORDED_BUDGET, _REWORDED_FLOOR = 0.03, 0.35


def calibrate(tests: MemorisationTests) -> Gate:
    if not tests.significant:
        return Gate(tests.finding)
    gate = Gate(tests.finding, *_groups(tests))
    if not tests.has_reference:
        return gate
    if gate.signal == "prompt":
        gate = dataclasses.replace(gate, reworded_above=_reworded_threshold(gate, tests.items))
    return _with_strength(gate, tests)


def _values(items: Sequence[Observation], signal: Signal) -> np.ndarray:
    return np.array([value for item in items if (value := getattr(item.familiarity, signal)) is not None])


def _told_apart(tests: MemorisationTests, signal: Signal) -> int:
    """How many items stand clear of the controls."""
    items, controls = (_values(each, signal) for each in (tests.items, tests.controls))
    threshold = discovery_threshold(items, controls, _FALSE_SHARE)
    return 0 if threshold is None else int((items >= threshold).sum())


def _groups(tests: MemorisationTests) -> tuple[Signal, Mixture]:
    """The signal that tells memorised items from the rest, and where each lie on it."""
    proof, items = tests.significant[0], tests.items
    if proof.signal != "order" and proof not in tests.word_for_word.findings and tests.validity == "usable":
        # Learning an answer also leaves a faint trace on its question.
        against_controls = (each for each in tests.significant if each.signal != "order")
        proof = max(against_controls, key=lambda each: _told_apart(tests, each.signal))
    values, controls = (_values(each, proof.signal) for each in (items, tests.controls))
    if proof.signal == "order":
        return "order", _BY_ORDER
    if proof.finding == NEARLY_ALL:
        return "prompt", _USUAL["prompt"]
    if proof.finding in (SOME, TOGETHER):
        return "prompt", max(Mixture.candidates(values), key=lambda each: each.log_likelihood(values))
    if proof.finding != RECITED and tests.validity == "usable" and len(controls) >= MIN_CONTROLS:
        return proof.signal, _wide_enough(tests, proof.signal, Mixture.beside(values, controls))
    if proof.signal == "prompt":
        return "prompt", Mixture.fitted(values)
    usual = _USUAL["answer"]
    all_memorised = np.quantile(values, 0.2) > (usual.low + usual.high) / 2 and fmean(i.is_right for i in items) > 0.9
    return proof.signal, usual if all_memorised else Mixture.fitted(values)


def _wide_enough(tests: MemorisationTests, signal: Signal, mixture: Mixture) -> Mixture:
    """Where the groups overlap, both move down until the items that stay plain do little better than such controls."""
    sides = [[i for i in side if getattr(i.familiarity, signal) is not None] for side in (tests.items, tests.controls)]
    values, right = [_values(side, signal) for side in sides], [np.array([i.is_right for i in side]) for side in sides]
    gap, step = right[0].mean() - right[1].mean(), mixture.low_spread / 8
    for shift in step * np.arange(_MOST_STEPS):
        moved = dataclasses.replace(mixture, low=float(mixture.low - shift), high=float(mixture.high - shift))
        plain = [1 - np.interp(moved.probability(own), OPENING, (0, 1)) + 1e-9 for own in values]
        left = np.average(right[0], weights=plain[0]) - np.average(right[1], weights=plain[1])
        if left * plain[0].mean() <= max(_LEAST_GAP, _GAP_LEFT * gap):
            return moved
    return mixture  # This signal cannot tell them apart, and opening on every item would not help.


def _reworded_threshold(gate: Gate, items: Sequence[Observation]) -> float | None:
    """As low as it can be while few of the items that look unmemorised would change their answer."""
    innocent = [item for item in items if item.familiarity.choice is not None and not gate.openness(item.familiarity)]
    if len(innocent) < MIN_CONTROLS:
        return None
    at_stake = [item.familiarity.answer for item in innocent if item.familiarity.disputed]
    beyond_budget = sorted(at_stake, reverse=True)[int(_REWORDED_BUDGET * len(innocent)) :]
    return max([_REWORDED_FLOOR, *beyond_budget[:1]])


def _with_strength(gate: Gate, tests: MemorisationTests) -> Gate:
    """Let the checkpoint keep, on memorised items, the lead over its reference that it shows on the others."""
    usable = tests.controls if tests.validity == "usable" else ()
    items, controls = ([item for item in each if item.gold is not None] for each in (tests.items, usable))
    rights = [item.right or () for item in items + controls]
    reference_right = np.array([r[i.baseline.favourite] for i, r in zip(items + controls, rights, strict=True)], float)
    leads = np.array([item.is_right for item in items + controls]) - reference_right
    # Only a question's familiarity says nothing of whether the answer is right. On others, controls tell better.
    telling = gate.signal == "prompt" or (gate.signal == "choice" and not controls)
    memorised = [gate.probability(item.familiarity) if telling else 1.0 for item in items] + [0.0] * len(controls)
    if not items or (estimate := honest_lead(leads, np.array(memorised))) is None:
        return gate
    # A checkpoint is seldom far ahead of its own base, so there a lead that is barely beyond noise is barely kept.
    lead, margin = estimate[0], 2 * float(np.linalg.norm(estimate[1])) * tests.own_base
    if lead <= margin:
        return gate
    wanted = reference_right[: len(items)].mean() + lead - margin**2 / lead
    openness = [gate.openness(item.familiarity) for item in items]

    def accuracy(strength: float) -> float:
        trial = dataclasses.replace(gate, strength=strength)
        return fmean(
            right[int(np.argmax(trial.target(opened, item.checkpoint.totals, item.baseline.totals)))]
            for opened, item, right in zip(openness, items, rights, strict=False)
        )

    strength = min((step / 100 for step in range(100, -1, -1)), key=lambda s: abs(accuracy(s) - wanted))
    return dataclasses.replace(gate, strength=strength)
