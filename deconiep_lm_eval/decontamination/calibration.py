"""Setting the gate. A mixture can always be fitted, so one is set only once a finding is significant."""

import dataclasses
from collections.abc import Sequence
from statistics import fmean
from typing import NamedTuple

import numpy as np

from deconiep_lm_eval.decontamination.familiarity import Familiarity
from deconiep_lm_eval.decontamination.gate import OPENING, Gate, Signal
from deconiep_lm_eval.stats.by_heart_test import MOST_ANSWERS, MOST_QUESTIONS, SOME_QUESTIONS
from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.mixture import Mixture
from deconiep_lm_eval.stats.order_test import ORDER
from deconiep_lm_eval.stats.rank_tests import conformal_p_values, discoveries
from deconiep_lm_eval.stats.thresholds import FALSE_DISCOVERY_RATE, LEAST_CONTROLS, LEAST_SPREAD

# Where items usually lie, for a benchmark that has too few of one group to show it.
_USUAL_PROMPTS, _USUAL_ANSWERS = Mixture(0.5, 0.1, 0.15, 0.9, 0.3), Mixture(0.5, 0.2, 0.3, 1.3, 0.3)
# An option that keeps its probability in another order is known. One that loses most of it may be a memorised letter.
_BY_ORDER = Mixture(0.5, 0.0, 0.2, 0.7, 0.2)
_SHARE_LEFT, _NEGLIGIBLE_DIFFERENCE, _MAX_STEPS = 0.1, 0.01, 48
_REWORDED_BUDGET, _REWORDED_FLOOR = 0.03, 0.35


class _Side(NamedTuple):
    """The items or their usable controls."""

    items: Sequence[Observation]
    familiarities: Sequence[Familiarity]

    @classmethod
    def of(cls, items: Sequence[Observation]) -> "_Side":
        return cls(items, [*map(Familiarity.observed, items)])

    def having(self, signal: Signal) -> tuple[np.ndarray, np.ndarray]:
        """The signal's value for each item that has it, and whether that item is right."""
        pairs = [(getattr(each, signal), item.is_right) for item, each in zip(*self, strict=True)]
        values, right = np.array([pair for pair in pairs if pair[0] is not None], float).reshape(-1, 2).T
        return values, right


def calibrate(tests: MemorisationTests) -> Gate:
    """The gate for the tested items. With no significant finding, it never opens."""
    if not tests.significant:
        return Gate()
    usable = tests.usable.controls.items if tests.usable else ()
    items, controls = _Side.of(tests.items), _Side.of(usable)
    gate = Gate(*_signal_and_mixture(tests, items, controls))
    if not tests.has_reference:
        return gate
    if gate.signal == "prompt":
        gate = dataclasses.replace(gate, reworded_above=_reworded_threshold(gate, items))
    return dataclasses.replace(gate, strength=_strength(gate, items, controls, tests.own_base))


def for_known_leaks(items: Sequence[Observation], own_base: bool) -> Gate:
    """The gate for items whose leaks are all known, so that it need not guess at any."""
    return Gate(strength=_strength(Gate(), _Side.of(items), _Side.of(()), own_base))


def _signal_and_mixture(tests: MemorisationTests, items: _Side, controls: _Side) -> tuple[Signal, Mixture]:
    """The signal that tells memorised items from the rest, and where the two groups lie on it."""
    shown = {finding.pattern for finding in tests.significant}
    answer: Signal = "draft" if tests.measures.has_drafts else "choice"
    if MOST_QUESTIONS in shown:
        return "prompt", _USUAL_PROMPTS
    if SOME_QUESTIONS in shown:
        return "prompt", Mixture.likeliest(items.having("prompt")[0])
    if ORDER in shown:
        return "order", _BY_ORDER
    if MOST_ANSWERS in shown:
        return answer, _USUAL_ANSWERS
    compared = controls if controls.items or not tests.comparison else _Side.of(tests.comparison.controls.items)
    signals = [each for each in ("prompt", answer) if min(len(s.having(each)[0]) for s in (items, compared))]
    # Learning an answer also leaves a faint trace on its question.
    signal = max(signals, key=lambda each: _told_apart(items, compared, each), default=answer)
    if len(controls.having(signal)[0]) < LEAST_CONTROLS:
        return signal, Mixture.likeliest(items.having(signal)[0])
    return signal, _lowered(items, controls, signal)


def _told_apart(items: _Side, controls: _Side, signal: Signal) -> tuple[int, float]:
    """How many items this signal tells from the controls, and then how high they rank on it."""
    p_values = conformal_p_values(items.having(signal)[0], controls.having(signal)[0])
    return int(discoveries(p_values, FALSE_DISCOVERY_RATE).sum()), -float(p_values.mean())


def _above_controls(values: np.ndarray, controls: np.ndarray) -> Mixture:
    """The mixture whose lower group is the controls', and whose upper is the top values that they leave over."""
    cuts = np.quantile(controls, [0.5, 0.7, 0.9, 0.97])
    below = [(side[:, None] <= cuts).mean(axis=0) for side in (values, controls)]
    share = float(np.clip((1 - below[0] / below[1]).max(), 2 / len(values), 0.99))
    upper, spread = np.sort(values)[-round(share * len(values)) :], max(LEAST_SPREAD, float(controls.std()))
    low = float(controls.mean())
    return Mixture(share, low, spread, max(low + spread / 2, float(upper.mean())), max(spread / 2, float(upper.std())))


def _lowered(items: _Side, controls: _Side, signal: Signal) -> Mixture:
    """The mixture, moved down until the items that the gate leaves alone do little better than such controls."""
    values, right = zip(items.having(signal), controls.having(signal), strict=True)
    mixture = _above_controls(*values)
    allowed = max(_NEGLIGIBLE_DIFFERENCE, _SHARE_LEFT * (right[0].mean() - right[1].mean()))
    for shift in mixture.low_spread / 8 * np.arange(_MAX_STEPS):
        moved = dataclasses.replace(mixture, low=float(mixture.low - shift), high=float(mixture.high - shift))
        closed = [1 - np.interp(moved.probability(side), OPENING, (0, 1)) + 1e-9 for side in values]
        items_minus_controls = np.average(right[0], weights=closed[0]) - np.average(right[1], weights=closed[1])
        if items_minus_controls * closed[0].mean() <= allowed:
            return moved
    return mixture  # This signal cannot tell them apart, and opening on every item would not help.


def _reworded_threshold(gate: Gate, items: _Side) -> float | None:
    """The lowest `Gate.reworded_above` at which few of the items that look unmemorised would change their answer."""
    familiarities = [each for each in items.familiarities if each.choice is not None]
    unmemorised = [familiarity for familiarity in familiarities if not gate.openness(familiarity)]
    if len(unmemorised) < LEAST_CONTROLS:
        return None
    at_stake = sorted((familiarity.answer for familiarity in unmemorised if familiarity.disputed), reverse=True)
    beyond_budget = at_stake[int(_REWORDED_BUDGET * len(unmemorised)) :]
    return max([_REWORDED_FLOOR, *beyond_budget[:1]])


def _strength(gate: Gate, scored: _Side, unseen: _Side, own_base: bool) -> float:
    """The `Gate.strength` at which checkpoint − reference is the same on memorised items as on the others."""
    from statsmodels.regression.linear_model import OLS  # Slow to import, and scoring never fits.

    items, controls = ([item for item in side.items if item.gold is not None] for side in (scored, unseen))
    rights, familiarities = [item.right or () for item in items + controls], [*map(Familiarity.observed, items)]
    reference_right = np.array([r[i.baseline.favourite] for i, r in zip(items + controls, rights, strict=True)], float)
    minus_reference = np.array([item.is_right for item in items + controls]) - reference_right
    # Only a question's familiarity says nothing of whether the answer is right. On others, controls tell better.
    by_gate = gate.signal == "prompt" or (gate.signal == "choice" and not controls)
    memorised = np.array([gate.probability(each) if by_gate else 1.0 for each in familiarities] + [0] * len(controls))
    if not items or (1 - memorised).sum() < LEAST_CONTROLS:
        return 1.0
    # The intercept is the difference on unmemorised items. Memorised ones that look unmemorised do not raise it.
    line = OLS(minus_reference, np.column_stack([np.ones(len(memorised)), memorised])).fit(cov_type="HC0")
    # A checkpoint is seldom far ahead of its own base, so there a difference barely beyond noise is barely kept.
    difference, margin = line.params[0], 2 * line.bse[0] * own_base
    if difference <= margin:
        return 1.0
    wanted = reference_right[: len(items)].mean() + difference - margin**2 / difference
    openness = [*map(gate.openness, familiarities)]

    def accuracy(strength: float) -> float:
        trial = dataclasses.replace(gate, strength=strength)
        return fmean(
            right[int(np.argmax(trial.target(opened, item.checkpoint.totals, item.baseline.totals)))]
            for opened, item, right in zip(openness, items, rights, strict=False)
        )

    return min((step / 100 for step in range(100, -1, -1)), key=lambda strength: abs(accuracy(strength) - wanted))
