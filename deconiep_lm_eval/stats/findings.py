"""What one test found."""

from typing import Literal, NamedTuple

Signal = Literal["prompt", "choice", "draft", "order"]


class Finding(NamedTuple):
    """Without `is_significant`, chance or an honest model could have left it."""

    finding: str
    is_significant: bool
    signal: Signal = "prompt"
    subject: str | None = None
    """The one task of a group that shows it."""

    @property
    def text(self) -> str:
        """Without the subject's name, which is a user's text."""
        return self.finding if self.subject is None else f"in a subject, {self.finding}"
