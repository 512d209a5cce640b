"""The tests of memorisation on one task's log-likelihoods. A new test is registered in `findings`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean

from deconiep_lm_eval.stats.by_heart_test import MOST, ByHeartTest
from deconiep_lm_eval.stats.control_test import ControlTest
from deconiep_lm_eval.stats.findings import Finding, Memorisation, Validity
from deconiep_lm_eval.stats.item_evidence import ItemEvidence
from deconiep_lm_eval.stats.item_scores import ControlSet, Observation
from deconiep_lm_eval.stats.measures import Measures
from deconiep_lm_eval.stats.order_test import OrderTest
from deconiep_lm_eval.stats.reference_check import Doubt, reference_doubt

_BEST_FIRST: tuple[Validity, ...] = ("usable", "seen", "different", "too few")


@dataclass(frozen=True)
class ControlComparison:
    """The items against one set of controls: with no reference, and then with any."""

    controls: ControlSet
    runs: Sequence[ControlTest]
    known_too: bool
    """Whether the controls are known by heart as the items are. They would pass for exchangeable, and hide a leak."""

    @property
    def findings(self) -> list[Finding]:
        return [finding for run in self.runs for finding in run.findings]

    @property
    def strength(self) -> tuple[bool, bool]:
        return _strength(self.findings)

    @property
    def run(self) -> ControlTest:
        """The run that shows most. Of two that show as much, the one with the reference has the sharper scores."""
        return max(reversed(self.runs), key=lambda run: _strength(run.findings))

    @property
    def validity(self) -> Validity:
        """By the run that has a finding, so that no reference can set that aside. Otherwise by the worse run."""
        judged = [self.run] if self.findings else self.runs
        validity = max((run.validity for run in judged), key=_BEST_FIRST.index)
        return "seen" if validity == "usable" and self.known_too else validity


@dataclass(frozen=True)
class MemorisationTests:
    """The results of the tests on a task's distinct items. Each is computed when it is first used."""

    items: Sequence[Observation]
    controls: Sequence[ControlSet] = ()
    same_family: bool = False
    """Whether the reference has the checkpoint's architecture and tokenizer."""
    tasks_audited: int = 1
    """So many tasks share each test's alpha."""
    is_noised_copy: bool = False

    @cached_property
    def findings(self) -> list[Finding]:
        """The significant first, then the whole's before a subject's. Each pattern stands once, at its strongest."""
        # One line for each test. Its module names a `Pattern`, whose sentence is in `PATTERNS` in reports/wording.py.
        found = [
            *(self.comparison.findings if self.comparison else ()),
            *(self._unless_honest(finding) for test in self.by_heart for finding in test.findings),
            *map(self._unless_honest, self.order.findings),
        ]
        found.sort(key=lambda finding: (not finding.is_significant, finding.subject is not None))
        first: dict[tuple[str, str | None], Finding] = {}
        for finding in found:
            first.setdefault((finding.pattern, finding.subject), finding)
        return list(first.values())

    @property
    def significant(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_significant]

    @property
    def memorisation(self) -> Memorisation:
        return "shown" if self.significant else "suspected" if self.findings else "none"

    @cached_property
    def measures(self) -> Measures:
        return Measures.of(self.items)

    @cached_property
    def reference_doubt(self) -> Doubt | None:
        if self.is_noised_copy:
            return Doubt.NEAR_COPY
        return reference_doubt(self.items, self.measures) if self.items[0].reference else None

    @property
    def has_reference(self) -> bool:
        """Whether there is one, and it is not a near-copy of the checkpoint."""
        return self.items[0].reference is not None and self.reference_doubt is not Doubt.NEAR_COPY

    @property
    def own_base(self) -> bool:
        """Whether the reference is taken for the checkpoint as it was before some further training."""
        return self.same_family and self.has_reference

    @cached_property
    def comparisons(self) -> list[ControlComparison]:
        return [self._compared(controls) for controls in self.controls]

    @cached_property
    def comparison(self) -> ControlComparison | None:
        """The controls that show most, since one split may have leaked where another has not. Then the most valid."""

        def merit(each: ControlComparison) -> tuple[object, ...]:
            return each.strength, -_BEST_FIRST.index(each.validity), -each.run.p_value * bool(each.findings)

        return max(self.comparisons, key=merit, default=None)

    @property
    def validity(self) -> Validity | None:
        return self.comparison.validity if self.comparison else None

    @property
    def usable(self) -> ControlComparison | None:
        """The `comparison`, if its controls can stand for unseen items."""
        return self.comparison if self.validity == "usable" else None

    @cached_property
    def by_heart(self) -> list[ByHeartTest]:
        """With no reference, and then with any."""
        return self._by_heart(self.items, self.measures)

    @cached_property
    def order(self) -> OrderTest:
        return OrderTest(self.items, 1 / self.tasks_audited)

    @cached_property
    def item_evidence(self) -> ItemEvidence:
        """By the first test that is significant and flags an item. Usable controls come first."""
        usable = self.usable.run if self.usable else None
        by_heart, shown = self.by_heart[-1], {finding.pattern for finding in self.significant}
        scores = usable.scores[~usable.is_control] if usable else by_heart.scores()
        found = [usable.item_evidence()] if usable and shown and usable.findings else []
        if shown & {finding.pattern for finding in by_heart.findings}:
            found.append(by_heart.item_evidence())
        if shown & {finding.pattern for finding in self.order.findings}:
            found.append(self.order.item_evidence())
        return max(found, key=lambda each: each.flagged.any(), default=ItemEvidence.unflagged(scores))

    def _by_heart(self, items: Sequence[Observation], measures: Measures) -> list[ByHeartTest]:
        right_share = fmean([item.is_right for item in items if item.right] or [1])
        alone = ByHeartTest(measures.without_reference(), right_share)
        return [alone, *[ByHeartTest(measures, right_share, self.own_base)] * self.has_reference]

    def _compared(self, controls: ControlSet) -> ControlComparison:
        measures = Measures.of(controls.items)
        sides = [(self.measures.without_reference(), measures.without_reference())]
        sides += [(self.measures, measures)] * self.has_reference
        share = 1 / self.tasks_audited / len(self.controls)
        runs = [ControlTest(*pair, controls.looks_alike, share) for pair in sides]
        return ControlComparison(controls, runs, self._known_too(controls, measures))

    def _known_too(self, controls: ControlSet, measures: Measures) -> bool:
        if any(test.findings for test in self.by_heart) and any(
            test.findings for test in self._by_heart(controls.items, measures)
        ):
            return True
        return bool(self.order.findings and OrderTest(controls.items).findings)

    def _unless_honest(self, finding: Finding) -> Finding:
        """What is true of all the controls too, or of their order, may be honest learning."""
        is_of_all = finding.pattern in MOST.values() or finding in self.order.findings
        is_shared = bool(self.comparisons) and all(each.known_too for each in self.comparisons)
        return finding._replace(is_significant=False) if is_of_all and is_shared else finding


def _strength(findings: Sequence[Finding]) -> tuple[bool, bool]:
    return any(finding.is_significant for finding in findings), bool(findings)
