"""What the tests conclude, as values. `reports/wording.py` has the sentence for each."""

from typing import Literal, NamedTuple, NewType

Verdict = Literal["pass", "inflated", "inconclusive"]
Memorisation = Literal["shown", "suspected", "none"]
# Whether controls can stand for unseen items. "different" ones are not exchangeable with the items.
Validity = Literal["usable", "different", "seen", "too few"]
# The field of `Familiarity` that tells memorised items from the rest.
Signal = Literal["prompt", "choice", "draft", "order"]
# What a test of memorisation looks for. Each test's module names its patterns.
Pattern = NewType("Pattern", str)


class Finding(NamedTuple):
    """A pattern that a test found: significant at its strict alpha, or else only at its lenient one."""

    pattern: Pattern
    is_significant: bool
    signal: Signal = "prompt"
    subject: str | None = None
    """The one task of a group that shows it."""
