"""Every test of memorisation, run on one task's log-likelihoods. A new test is registered in `findings`."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

from deconiep_lm_eval.stats.control_tests import ControlTests
from deconiep_lm_eval.stats.findings import Finding, Memorisation, Validity
from deconiep_lm_eval.stats.item_scores import Observation
from deconiep_lm_eval.stats.order_test import order_findings, order_matters
from deconiep_lm_eval.stats.verbatim_tests import VerbatimResult, run_verbatim_tests


@dataclass(frozen=True)
class MemorisationTests:
    """The results of the tests on a task's distinct items. Each is computed when it is first used."""

    items: Sequence[Observation]
    controls: Sequence[Observation] = ()
    own_base: bool = False
    """Whether the reference is the checkpoint as it was before some further training."""
    tasks_audited: int = 1
    """So many tasks share each test's alpha."""

    @cached_property
    def findings(self) -> list[Finding]:
        """Every test's findings: the significant first, then the whole's before a subject's, then in this order."""
        # One line for each test. Its module names a `Pattern`, whose sentence is in `PATTERNS` in reports/wording.py.
        by_test = [
            self.verbatim.findings,
            order_findings(self.items, self.controls, self.tasks_audited),
            chain.from_iterable(self.control_tests.findings.values()),
        ]
        distinct = dict.fromkeys(chain.from_iterable(by_test))
        return sorted(distinct, key=lambda finding: (not finding.is_significant, finding.subject is not None))

    @cached_property
    def control_tests(self) -> ControlTests:
        return ControlTests(self.items, self.controls, self.own_base, self.tasks_audited)

    @cached_property
    def verbatim(self) -> VerbatimResult:
        return run_verbatim_tests(self.items, self.controls, self.own_base, self.control_tests.validity == "usable")

    @property
    def significant(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.is_significant]

    @property
    def memorisation(self) -> Memorisation:
        return "shown" if self.significant else "suspected" if self.findings else "none"

    @cached_property
    def validity(self) -> Validity | None:
        """Whether the controls can stand for unseen items. None if there are none."""
        if not self.controls:
            return None
        # Controls that are as familiar as leaked items pass for exchangeable, and would hide the gain.
        hide_a_leak = self.verbatim.controls_too or order_matters(self.controls)
        return "seen" if hide_a_leak and self.control_tests.validity == "usable" else self.control_tests.validity

    @property
    def has_reference(self) -> bool:
        return self.items[0].reference is not None
