"""The text of a row, wherever it keeps it: in a column, in chat turns, or in a chosen and a rejected reply."""

from contextlib import suppress
from typing import Any

# A shorter list of whole numbers may be labels.
_FEWEST_TOKENS = 16


def text_of(row: Any) -> str:
    """Every text and number of the row, each on lines of its own. Raises ValueError for token ids with no text."""
    if type(row) is str:
        return row
    parts: list[str] = []
    tokens = _gather(row, parts)
    if tokens > len(text := "\n".join(parts)):
        raise ValueError("it holds token ids and not their text")
    return text


def _gather(value: Any, parts: list[str]) -> int:
    """Add the value's texts to `parts`. Returns the length of its longest list of token ids."""
    if isinstance(value, dict):
        value = value.values()
    elif not isinstance(value, list | tuple):
        value = [value]
    elif len(value) >= _FEWEST_TOKENS and isinstance(value[0], int | float):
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
