"""Setting the gate. A mixture can always be fitted, so one is set only once a finding is significant."""

import dataclasses
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from deconiep_lm_eval.stats.estimators import unmemorised_intercept
from deconiep_lm_eval.stats.findings import Signal
from deconiep_lm_eval.stats.gate import OPENING, Gate
from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS, Mixture
from deconiep_lm_eval.stats.rank_tests import discovery_threshold
from deconiep_lm_eval.stats.verbatim_tests import NEARLY_ALL, RECITED, SOME, TOGETHER

# Where items usually lie, for a benchmark that has too few of one group to show it.
_USUAL_PROMPTS, _USUAL_ANSWERS = Mixture(0.5, 0.1, 0.15, 0.9, 0.3), Mixture(0.5, 0.2, 0.3, 1.3, 0.3)
# An option that keeps its probability in another order is known. One that loses most of it may be a memorised letter.
_BY_ORDER = Mixture(0.5, 0.0, 0.2, 0.7, 0.2)
_FALSE_DISCOVERY_RATE = 0.1
_SHARE_LEFT, _NEGLIGIBLE_DIFFERENCE, _MAX_STEPS = 0.1, 0.01, 48
_REWORDED_BUDGET, _REWORDED_FLOOR = 0.03, 0.35


def calibrate(tests: MemorisationTests) -> Gate:
    """The gate for the tested items. With no significant finding, it never opens."""
    if not tests.significant:
        return Gate()
    gate = Gate(*_signal_and_mixture(tests))
    if not tests.has_reference:
        return gate
    if gate.signal == "prompt":
        gate = dataclasses.replace(gate, reworded_above=_reworded_threshold(gate, tests.items))
    return dataclasses.replace(gate, strength=_strength(gate, tests))


def _values(tests: MemorisationTests, signal: Signal) -> list[np.ndarray]:
    """The signal's values for the items that have it, and for the controls."""
    sides = tests.items, tests.controls
    return [np.array([v for item in side if (v := getattr(item.familiarity, signal)) is not None]) for side in sides]


def _discoveries(tests: MemorisationTests, signal: Signal) -> int:
    """How many items Benjamini–Hochberg tells from the controls by this signal."""
    items, controls = _values(tests, signal)
    threshold = discovery_threshold(items, controls, _FALSE_DISCOVERY_RATE)
    return 0 if threshold is None else int((items >= threshold).sum())


def _signal_and_mixture(tests: MemorisationTests) -> tuple[Signal, Mixture]:
    """The signal that tells memorised items from the rest, and where the two groups lie on it."""
    finding = tests.significant[0]
    if finding.signal == "order":
        return "order", _BY_ORDER
    if finding not in tests.verbatim.findings and tests.validity == "usable":
        # Learning an answer also leaves a faint trace on its question.
        against_controls = (other for other in tests.significant if other.signal != "order")
        finding = max(against_controls, key=lambda other: _discoveries(tests, other.signal))
    values, controls = _values(tests, signal := finding.signal)
    if finding.pattern == NEARLY_ALL:
        return "prompt", _USUAL_PROMPTS
    if finding.pattern in (SOME, TOGETHER):
        return "prompt", max(Mixture.candidates(values), key=lambda mixture: mixture.log_likelihood(values))
    if finding.pattern != RECITED and tests.validity == "usable" and len(controls) >= MIN_CONTROLS:
        return signal, _lowered(tests, signal, Mixture.from_controls(values, controls))
    are_familiar = signal != "prompt" and np.quantile(values, 0.2) > (_USUAL_ANSWERS.low + _USUAL_ANSWERS.high) / 2
    all_memorised = are_familiar and fmean(item.is_right for item in tests.items) > 0.9
    return signal, _USUAL_ANSWERS if all_memorised else Mixture.fitted(values)


def _lowered(tests: MemorisationTests, signal: Signal, mixture: Mixture) -> Mixture:
    """The mixture, moved down until the items that the gate leaves alone do little better than such controls."""
    values, sides = _values(tests, signal), (tests.items, tests.controls)
    right = [np.array([i.is_right for i in side if getattr(i.familiarity, signal) is not None]) for side in sides]
    allowed = max(_NEGLIGIBLE_DIFFERENCE, _SHARE_LEFT * (right[0].mean() - right[1].mean()))
    for shift in mixture.low_spread / 8 * np.arange(_MAX_STEPS):
        moved = dataclasses.replace(mixture, low=float(mixture.low - shift), high=float(mixture.high - shift))
        closed = [1 - np.interp(moved.probability(side), OPENING, (0, 1)) + 1e-9 for side in values]
        items_minus_controls = np.average(right[0], weights=closed[0]) - np.average(right[1], weights=closed[1])
        if items_minus_controls * closed[0].mean() <= allowed:
            return moved
    return mixture  # This signal cannot tell them apart, and opening on every item would not help.


def _reworded_threshold(gate: Gate, items: Sequence[Observation]) -> float | None:
    """The lowest `Gate.reworded_above` at which few of the items that look unmemorised would change their answer."""
    familiarities = [item.familiarity for item in items if item.familiarity.choice is not None]
    unmemorised = [familiarity for familiarity in familiarities if not gate.openness(familiarity)]
    if len(unmemorised) < MIN_CONTROLS:
        return None
    at_stake = sorted((familiarity.answer for familiarity in unmemorised if familiarity.disputed), reverse=True)
    beyond_budget = at_stake[int(_REWORDED_BUDGET * len(unmemorised)) :]
    return max([_REWORDED_FLOOR, *beyond_budget[:1]])


def _strength(gate: Gate, tests: MemorisationTests) -> float:
    """The `Gate.strength` at which checkpoint − reference is the same on memorised items as on the others."""
    usable = tests.controls if tests.validity == "usable" else ()
    items, controls = ([item for item in side if item.gold is not None] for side in (tests.items, usable))
    rights = [item.right or () for item in items + controls]
    reference_right = np.array([r[i.baseline.favourite] for i, r in zip(items + controls, rights, strict=True)], float)
    minus_reference = np.array([item.is_right for item in items + controls]) - reference_right
    # Only a question's familiarity says nothing of whether the answer is right. On others, controls tell better.
    by_gate = gate.signal == "prompt" or (gate.signal == "choice" and not controls)
    memorised = [gate.probability(item.familiarity) if by_gate else 1.0 for item in items] + [0.0] * len(controls)
    if not items or (intercept := unmemorised_intercept(minus_reference, np.array(memorised))) is None:
        return 1.0
    # A checkpoint is seldom far ahead of its own base, so there a difference barely beyond noise is barely kept.
    difference, margin = intercept[0], 2 * float(np.linalg.norm(intercept[1])) * tests.own_base
    if difference <= margin:
        return 1.0
    wanted = reference_right[: len(items)].mean() + difference - margin**2 / difference
    openness = [gate.openness(item.familiarity) for item in items]

    def accuracy(strength: float) -> float:
        trial = dataclasses.replace(gate, strength=strength)
        return fmean(
            right[int(np.argmax(trial.target(opened, item.checkpoint.totals, item.baseline.totals)))]
            for opened, item, right in zip(openness, items, rights, strict=False)
        )

    return min((step / 100 for step in range(100, -1, -1)), key=lambda strength: abs(accuracy(strength) - wanted))
