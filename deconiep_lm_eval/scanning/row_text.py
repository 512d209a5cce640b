"""The text of a row, wherever it keeps it: in a column, in chat turns, or in a chosen and a rejected reply."""

import re
from contextlib import suppress
from typing import Any

# A shorter list of whole numbers may be labels.
_FEWEST_TOKENS = 16
_WRITTEN_TOKENS = re.compile(rf"\[\s*(?:\d++[,\s]++){{{_FEWEST_TOKENS},}}+\d*\]")


def text_of(row: Any) -> str:
    """Every text and number of the row, each on lines of its own. Raises ValueError for token ids with no text."""
    if type(row) is str:
        return row
    parts: list[str] = []
    if tokens := _gather(row, parts):
        _check_has_text(tokens, parts)
    return "\n".join(parts)


def check_cells(line: str) -> None:
    """As `text_of` checks a row, for one whose lists are written as text."""
    if lists := _WRITTEN_TOKENS.findall(line):
        tokens = max(len(each.replace(",", " ").split()) for each in lists)
        _check_has_text(tokens, re.split(r"[,;\t|]", _WRITTEN_TOKENS.sub("", line)))


def _check_has_text(tokens: int, parts: list[str]) -> None:
    """A text has more characters than tokens. An id or a path is none."""
    if tokens > sum(len(part) for part in parts if " " in part or not part.isascii()):
        raise ValueError("it holds token ids and not their text")


def _gather(value: Any, parts: list[str]) -> int:
    """Add the value's texts to `parts`. Returns the length of its longest list of token ids."""
    if isinstance(value, dict):
        # A key may be the question itself, where a file maps each to its answer.
        value = [each for key, inner in value.items() for each in ((key, inner) if " " in key else (inner,))]
    elif not isinstance(value, list | tuple):
        value = [value]
    elif len(value) >= _FEWEST_TOKENS and {*map(type, value)} <= {int, float}:
        return len(value) * isinstance(value[0], int)
    tokens = 0
    for each in value:
        if (kind := type(each)) is str:
            parts.append(each)
        elif kind is dict or kind is list or kind is tuple:
            tokens = max(tokens, _gather(each, parts))
        elif kind is int or kind is float:
            parts.append(str(each))
        elif kind is bytes:
            with suppress(UnicodeDecodeError):  # An image, or sound.
                parts.append(each.decode())
    return tokens
