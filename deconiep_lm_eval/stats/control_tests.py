"""The items against controls: items of the same kind that the checkpoint is believed not to have seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from deconiep_lm_eval.stats.findings import Finding, Signal
from deconiep_lm_eval.stats.observation import Observation
from deconiep_lm_eval.stats.rank_tests import TESTS, least_at_top, lie_above, shift_chance
from deconiep_lm_eval.stats.residuals import MEASURES, Residuals, residuals, subjects_of, table_of
from deconiep_lm_eval.stats.verbatim_tests import answer_signal

Validity = Literal["usable", "different", "seen", "too few"]

_FINDINGS = {
    "question": "questions are more familiar than the controls'",
    "closing": "questions are more familiar than the controls'",
    "wording": "long answers' wording is more familiar than the controls'",
    "answer": "answers are more familiar than the controls'",
    "margin": "right answers lead by more than the controls' do",
}
# For a whole audit, over all measures and subjects.
_PROOF_RISK, _SUSPICION_RISK, _UNFIT_RISK = 0.005, 0.1, 0.01
# The odds that a difference between the samples may give an honest item. Difficulty moves answers and margins, and only
# a reference that finds the same items hard takes it out. So a measure that is not listed gives no proof.
_PROOF_ODDS = {
    "own": {"question": 1.25, "closing": 1.25, "wording": 1.5, "answer": 1.5, "margin": 3.0},
    "foreign": {"question": 1.25, "closing": 1.25, "wording": 1.5, "answer": 3.0},
    "none": {"question": 1.5, "closing": 1.5, "wording": 2.0},
}
_SUSPICION_ODDS, _UNFIT_ODDS = 1.1, 1.25
_ODDS_IF_DIFFERENT = 3.0


@dataclass(frozen=True)
class ControlTests:
    """`audited` tasks share the risk of a false alarm."""

    items: Sequence[Observation]
    controls: Sequence[Observation]
    own_base: bool = False
    audited: int = 1

    @cached_property
    def subjects(self) -> tuple[np.ndarray, np.ndarray]:
        return subjects_of(self.items, self.controls)

    @cached_property
    def tables(self) -> dict[str, list[np.ndarray]]:
        return {name: [table_of(each, name) for each in (self.items, self.controls)] for name in MEASURES}

    @cached_property
    def residuals(self) -> dict[str, Residuals]:
        found = {name: residuals(tables, self.subjects) for name, tables in self.tables.items() if self.controls}
        return {name: each for name, each in found.items() if each}

    @cached_property
    def validity(self) -> Validity:
        if "question" not in self.residuals or (self.subjects[0] < 0).mean() > 0.1:
            return "too few"
        if self._differ:
            return "different"
        texts = [own.known() for name, own in self.residuals.items() if name != "margin"]
        risk = _UNFIT_RISK / len(texts)
        return "seen" if any(lie_above(own.controls, own.items, risk, _UNFIT_ODDS) for own in texts) else "usable"

    @cached_property
    def _differ(self) -> bool:
        """In anything that the checkpoint has no part in. A draft is its own."""
        has_drafts = answer_signal(self.items) == "draft"
        names = [name for name in self.residuals if not (has_drafts and name in ("wording", "answer"))]
        columns = [self._within_subjects(name, column) for name in names for column in (1, 2, 3)]
        chances = [shift_chance(*sides, _UNFIT_ODDS) for own in columns for sides in (own, own[::-1])]
        return bool(chances) and min(chances) < 5 * _UNFIT_RISK / len(chances)

    def _within_subjects(self, name: str, column: int) -> Residuals:
        values, subjects = np.concatenate([table[:, column] for table in self.tables[name]]), np.hstack(self.subjects)
        for subject in np.unique(subjects[~np.isnan(values)]):
            values[subjects == subject] -= np.nanmedian(values[subjects == subject])
        return Residuals(*np.split(values, [len(self.items)])).known()

    @cached_property
    def _parts(self) -> list[tuple[str | None, np.ndarray | bool, np.ndarray | bool, float]]:
        """The whole and each subject: its name, its items and controls, and its share of the risk."""
        count, share = self.subjects[1].max(initial=0) + 1, 1 / self.audited / max(1, len(self.residuals))
        parts: list[tuple[str | None, np.ndarray | bool, np.ndarray | bool, float]] = []
        for number in range(count if count > 1 else 0):
            own, controls = (each == number for each in self.subjects)
            parts.append((self.items[own.argmax()].task, own, controls, share / 2 / count))
        return [(None, True, True, share / 2 if parts else share), *parts]

    @cached_property
    def findings(self) -> dict[str, list[Finding]]:
        """By measure."""
        return {name: [*filter(None, (self._sign(name, *part) for part in self._parts))] for name in self.residuals}

    def _sign(
        self, name: str, subject: str | None, items: np.ndarray | bool, controls: np.ndarray | bool, share: float
    ) -> Finding | None:
        own, doubt = self.residuals[name].known(items, controls), _ODDS_IF_DIFFERENT if self._differ else 1.0
        if not all(map(len, own)) or (self._differ and name == "margin"):
            return None
        if not lie_above(*own, _SUSPICION_RISK * share, _SUSPICION_ODDS * doubt):
            return None
        signal: Signal = "prompt" if name in ("question", "closing") else answer_signal(self.items)
        odds = _PROOF_ODDS["own" if self.own_base else "foreign" if self.items[0].reference else "none"].get(name)
        return Finding(
            _FINDINGS[name], bool(odds and lie_above(*own, _PROOF_RISK * share, odds * doubt)), signal, subject
        )

    def least_seen(self, name: str) -> int | None:
        """The fewest items that would raise a suspicion, if each lay above every control."""
        if name not in self.residuals:
            return None
        own, risk = self.residuals[name].known(), _SUSPICION_RISK * self._parts[0][3] / TESTS
        return round(
            least_at_top(len(own.items), len(own.controls), risk, _SUSPICION_ODDS) * len(self.items) / len(own.items)
        )

    @cached_property
    def standing(self) -> Residuals | None:
        """One value for each item and control, from the measures that show a sign, in the controls' deviations."""
        shown = [self.residuals[name] for name, findings in self.findings.items() if findings]
        if not shown:
            return None
        scaled = [[np.nan_to_num(side / max(np.nanstd(own.controls), 1e-3)) for side in own] for own in shown]
        return Residuals(*(np.sum(side, axis=0) for side in zip(*scaled, strict=True)))
