"""The error that users can act on."""

from collections.abc import Iterable
from difflib import get_close_matches

from deconiep_lm_eval.credentials import without_secrets


class DeconIEPError(ValueError):
    """Bad input. The message names the cause and the remedy."""


class UnsupportedError(DeconIEPError):
    """A method cannot run on this model or task, whatever its settings."""


def did_you_mean(name: str, known: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence to append to a message, or nothing when no known name is close."""
    close = get_close_matches(name, list(known), n=1, cutoff=cutoff)
    return f" Did you mean '{close[0]}'?" if close else ""


def problem_text(error: Exception) -> str:
    """One line, with no credential, for a failure that a longer run goes on past."""
    text = without_secrets(" ".join(str(error).split()))
    return str(text) if text and isinstance(error, DeconIEPError) else f"{type(error).__name__}: {text}".rstrip(": ")


def excerpt(text: str, length: int = 60) -> str:
    return repr(text if len(text) <= length else text[: length - 1] + "…")
