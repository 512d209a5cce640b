"""Every test on one benchmark's readings. No model, no twin and no list of leaked items."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from deconiep_lm_eval.detection.control_tests import Comparison, Fitness
from deconiep_lm_eval.detection.observation import Observation
from deconiep_lm_eval.detection.order_test import order_matters, order_signs
from deconiep_lm_eval.detection.sign import Sign
from deconiep_lm_eval.detection.word_for_word import WordForWord, word_for_word
from deconiep_lm_eval.settings import MIN_ITEMS

Memorisation = Literal["shown", "suspected", "none"]


@dataclass(frozen=True)
class Findings:
    """`items` are distinct. With `own_base`, the reference is the checkpoint as it was before some further training.

    `audited` tasks share the risk of a false alarm.
    """

    items: Sequence[Observation]
    controls: Sequence[Observation] = ()
    own_base: bool = False
    audited: int = 1

    @cached_property
    def comparison(self) -> Comparison:
        return Comparison(self.items, self.controls, self.own_base, self.audited)

    @cached_property
    def word_for_word(self) -> WordForWord:
        return word_for_word(self.items, self.controls, self.own_base, self.comparison.fitness == "usable")

    @cached_property
    def signs(self) -> list[Sign]:
        """Proofs come first, and the plainest of them first."""
        against_controls = [sign for signs in self.comparison.signs.values() for sign in signs]
        found = [*self.word_for_word.signs, *order_signs(self.items, self.controls, self.audited), *against_controls]
        return sorted(dict.fromkeys(found), key=lambda sign: (not sign.is_proof, sign.subject is not None))

    @property
    def proofs(self) -> list[Sign]:
        return [sign for sign in self.signs if sign.is_proof]

    @property
    def memorisation(self) -> Memorisation:
        return "shown" if self.proofs else "suspected" if self.signs else "none"

    @property
    def finding(self) -> str:
        if self.proofs:
            return self.proofs[0].text
        if len(self.items) < MIN_ITEMS:
            return "too few items to look for memorisation"
        return "no proof of memorisation" if self.signs else "no sign of memorisation"

    @cached_property
    def fitness(self) -> Fitness | None:
        """Of the controls, if there are any."""
        if not self.controls:
            return None
        # Controls that are as familiar as leaked items pass for alike, and would hide the gain.
        hide_a_leak = self.word_for_word.controls_too or order_matters(self.controls)
        return "seen" if hide_a_leak and self.comparison.fitness == "usable" else self.comparison.fitness

    @property
    def has_reference(self) -> bool:
        return self.items[0].reference is not None
