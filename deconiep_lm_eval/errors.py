"""The error that users can act on."""

from collections.abc import Iterable
from difflib import get_close_matches


class DeconIEPError(ValueError):
    """Bad input. The message names the cause and the remedy."""


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to a message, or nothing when no known name is close."""
    close = get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean '{close[0]}'?" if close else ""


def excerpt(text: str, length: int = 60) -> str:
    return repr(text if len(text) <= length else text[: length - 1] + "…")
