"""What several texts, or several runs of tokens, begin with."""

from collections.abc import Sequence
from typing import TypeVar

Text = TypeVar("Text", tuple[int, ...], str)


def common_prefix(sequences: Sequence[Text]) -> Text:
    # What the first and the last in sort order share, all share.
    first, last = min(sequences), max(sequences)
    return first[: next((i for i, (a, b) in enumerate(zip(first, last, strict=False)) if a != b), len(first))]
