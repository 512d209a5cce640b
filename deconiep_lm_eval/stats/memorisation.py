"""Every test on one benchmark's readings. No model, no twin and no list of leaked items."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from deconiep_lm_eval.config import MIN_ITEMS
from deconiep_lm_eval.stats.control_tests import ControlTests, Validity
from deconiep_lm_eval.stats.findings import Finding
from deconiep_lm_eval.stats.observation import Observation
from deconiep_lm_eval.stats.order_test import order_findings, order_matters
from deconiep_lm_eval.stats.verbatim_tests import WordForWord, word_for_word

Memorisation = Literal["shown", "suspected", "none"]


@dataclass(frozen=True)
class MemorisationTests:
    """`items` are distinct. With `own_base`, the reference is the checkpoint as it was before some further training.

    `audited` tasks share the risk of a false alarm.
    """

    items: Sequence[Observation]
    controls: Sequence[Observation] = ()
    own_base: bool = False
    audited: int = 1

    @cached_property
    def comparison(self) -> ControlTests:
        return ControlTests(self.items, self.controls, self.own_base, self.audited)

    @cached_property
    def word_for_word(self) -> WordForWord:
        return word_for_word(self.items, self.controls, self.own_base, self.comparison.validity == "usable")

    @cached_property
    def findings(self) -> list[Finding]:
        """Proofs come first, and the plainest of them first."""
        against_controls = [finding for findings in self.comparison.findings.values() for finding in findings]
        found = [
            *self.word_for_word.findings,
            *order_findings(self.items, self.controls, self.audited),
            *against_controls,
        ]
        return sorted(
            dict.fromkeys(found), key=lambda finding: (not finding.is_significant, finding.subject is not None)
        )

    @property
    def significant(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_significant]

    @property
    def memorisation(self) -> Memorisation:
        return "shown" if self.significant else "suspected" if self.findings else "none"

    @property
    def finding(self) -> str:
        if self.significant:
            return self.significant[0].text
        if len(self.items) < MIN_ITEMS:
            return "too few items to look for memorisation"
        return "no proof of memorisation" if self.findings else "no sign of memorisation"

    @cached_property
    def validity(self) -> Validity | None:
        """Of the controls, if there are any."""
        if not self.controls:
            return None
        # Controls that are as familiar as leaked items pass for alike, and would hide the gain.
        hide_a_leak = self.word_for_word.controls_too or order_matters(self.controls)
        return "seen" if hide_a_leak and self.comparison.validity == "usable" else self.comparison.validity

    @property
    def has_reference(self) -> bool:
        return self.items[0].reference is not None
