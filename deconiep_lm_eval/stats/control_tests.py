"""Tests of the items against controls: items of the same kind that the checkpoint is believed not to have seen."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from deconiep_lm_eval.stats.findings import Finding, Pattern, Signal, Validity
from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.rank_tests import TESTS, fewest_at_top, mann_whitney_p_value, significantly_higher
from deconiep_lm_eval.stats.residuals import MEASURES, Residuals, measure_table, residuals, subject_numbers
from deconiep_lm_eval.stats.verbatim_tests import answer_signal

FAMILIAR_QUESTIONS, FAMILIAR_WORDING = Pattern("familiar_questions"), Pattern("familiar_wording")
FAMILIAR_ANSWERS, WIDE_MARGINS = Pattern("familiar_answers"), Pattern("wide_margins")
_PATTERNS = {
    "question": FAMILIAR_QUESTIONS,
    "closing": FAMILIAR_QUESTIONS,
    "wording": FAMILIAR_WORDING,
    "answer": FAMILIAR_ANSWERS,
    "margin": WIDE_MARGINS,
}
# For a whole audit, over all measures and subjects.
_STRICT_ALPHA, _LENIENT_ALPHA, _VALIDITY_ALPHA = 0.005, 0.1, 0.01
# The odds ratio under the null hypothesis, by kind of reference. Difficulty moves answers and margins, and only a
# reference that finds the same items hard takes it out. So a measure that is not listed is never significant.
_STRICT_ODDS = {
    "base": {"question": 1.25, "closing": 1.25, "wording": 1.5, "answer": 1.5, "margin": 3.0},
    "foreign": {"question": 1.25, "closing": 1.25, "wording": 1.5, "answer": 3.0},
    "none": {"question": 1.5, "closing": 1.5, "wording": 2.0},
}
_LENIENT_ODDS, _VALIDITY_ODDS = 1.1, 1.25
_ODDS_FACTOR_IF_DIFFERENT = 3.0


@dataclass(frozen=True)
class ControlTests:
    """Rank tests of each measure's residuals, in the whole and each subject. `MemorisationTests` tells the fields."""

    items: Sequence[Observation]
    controls: Sequence[Observation]
    own_base: bool
    tasks_audited: int

    @cached_property
    def subjects(self) -> tuple[np.ndarray, ...]:
        return subject_numbers(self.items, self.controls)

    @cached_property
    def tables(self) -> dict[str, list[np.ndarray]]:
        return {name: [measure_table(side, name) for side in (self.items, self.controls)] for name in MEASURES}

    @cached_property
    def residuals(self) -> dict[str, Residuals]:
        """The residuals of each measure that enough items and controls have."""
        return {name: sides for name, tables in self.tables.items() if (sides := residuals(tables, self.subjects))}

    @cached_property
    def validity(self) -> Validity:
        """Whether the controls can stand for unseen items. They are "seen" if their text is the more familiar."""
        if "question" not in self.residuals or (self.subjects[0] < 0).mean() > 0.1:
            return "too few"
        if self._predictors_differ:
            return "different"
        texts = [sides.without_nan() for name, sides in self.residuals.items() if name != "margin"]
        alpha = _VALIDITY_ALPHA / len(texts)
        are_seen = any(significantly_higher(controls, items, alpha, _VALIDITY_ODDS) for items, controls in texts)
        return "seen" if are_seen else "usable"

    @cached_property
    def findings(self) -> dict[str, list[Finding]]:
        """Each measure's findings, the whole's before the subjects'."""
        scopes = [None, *range(self._subjects_tested)]
        return {name: [*filter(None, (self._test(name, subject) for subject in scopes))] for name in self.residuals}

    @cached_property
    def combined_residuals(self) -> Residuals | None:
        """Σ residual / the controls' standard deviation, over the measures that have a finding. None if none has."""
        scaled = [
            [np.nan_to_num(side / max(np.nanstd(sides.controls), 1e-3)) for side in sides]
            for name, sides in self.residuals.items()
            if self.findings[name]
        ]
        return Residuals(*(np.sum(side, axis=0) for side in zip(*scaled, strict=True))) if scaled else None

    def fewest_detectable(self, measure: str) -> int | None:
        """The fewest items that would make a finding, if each lay above every control. None without the measure."""
        if measure not in self.residuals:
            return None
        items, controls = map(len, self.residuals[measure].without_nan())
        alpha = _LENIENT_ALPHA * self._alpha_share(None) / TESTS
        return round(fewest_at_top(items, controls, alpha, _LENIENT_ODDS) * len(self.items) / items)

    @cached_property
    def _predictors_differ(self) -> bool:
        """Whether items and controls differ in a predictor that the checkpoint has no part in, as it has in a draft."""
        has_drafts = answer_signal(self.items) == "draft"
        measures = [name for name in self.residuals if not (has_drafts and name in ("wording", "answer"))]
        columns = [self._centred_by_subject(measure, column) for measure in measures for column in (1, 2, 3)]
        p_values = [mann_whitney_p_value(*pair, _VALIDITY_ODDS) for sides in columns for pair in (sides, sides[::-1])]
        return bool(p_values) and min(p_values) < 5 * _VALIDITY_ALPHA / len(p_values)

    def _centred_by_subject(self, measure: str, column: int) -> Residuals:
        values, subjects = np.hstack([table[:, column] for table in self.tables[measure]]), np.hstack(self.subjects)
        for subject in np.unique(subjects[~np.isnan(values)]):
            values[subjects == subject] -= np.nanmedian(values[subjects == subject])
        return Residuals(*np.split(values, [len(self.items)])).without_nan()

    @cached_property
    def _subjects_tested(self) -> int:
        count = int(self.subjects[1].max(initial=0)) + 1
        return count if count > 1 else 0

    def _alpha_share(self, subject: int | None) -> float:
        """One test's share of alpha (Bonferroni). Any subjects share one half, and the whole, None, has the other."""
        share = 1 / self.tasks_audited / max(1, len(self.residuals)) / (2 if self._subjects_tested else 1)
        return share if subject is None else share / self._subjects_tested

    def _test(self, measure: str, subject: int | None) -> Finding | None:
        """The finding on one measure, in one subject or, for None, in the whole."""
        sides, task = self.residuals[measure], None
        if subject is not None:
            in_items, in_controls = (numbers == subject for numbers in self.subjects)
            sides = Residuals(sides.items[in_items], sides.controls[in_controls])
            task = self.items[in_items.argmax()].task
        sides, share = sides.without_nan(), self._alpha_share(subject)
        if not all(map(len, sides)) or (self._predictors_differ and measure == "margin"):
            return None
        factor = _ODDS_FACTOR_IF_DIFFERENT if self._predictors_differ else 1.0
        if not significantly_higher(*sides, _LENIENT_ALPHA * share, _LENIENT_ODDS * factor):
            return None
        signal: Signal = "prompt" if measure in ("question", "closing") else answer_signal(self.items)
        odds = _STRICT_ODDS["base" if self.own_base else "foreign" if self.items[0].reference else "none"].get(measure)
        is_significant = bool(odds and significantly_higher(*sides, _STRICT_ALPHA * share, odds * factor))
        return Finding(_PATTERNS[measure], is_significant, signal, task)
