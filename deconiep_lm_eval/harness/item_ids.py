"""What makes an item the same item: its content, never its row."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from typing import Any

from deconiep_lm_eval.runtime.keys import digest

Doc = Mapping[str, Any]

# Fields that differ between copies of one item.
_BOOKKEEPING = re.compile(r"(.*_)?(id|idx|index|uid|uuid)|subject|split|labels?|answerKey")


def normalised(text: str) -> str:
    return " ".join(unicodedata.normalize("NFC", text).casefold().split())


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield normalised(value)
    elif isinstance(value, int | float):
        yield str(value)
    elif isinstance(value, Mapping):
        for key, inner in value.items():
            # The index of the right choice moves when the choices do.
            if not (_BOOKKEEPING.fullmatch(str(key)) or (key == "answer" and isinstance(inner, int))):
                yield from _texts(inner)
    elif isinstance(value, list | tuple):
        for inner in value:
            yield from _texts(inner)


def item_id(doc: Doc) -> str:
    """A hash of the item's texts. Prompt format, letter case, spacing and the choices' order do not count."""
    return digest(sorted(_texts(doc)))


def question_hash(question: str) -> str:
    return digest(normalised(question))


def question_field(doc: Doc, prompt: str) -> str | None:
    """The field that holds the question: `question`, or else the longest text that the prompt shows."""
    if isinstance(doc.get("question"), str):
        return "question"
    shown = [key for key, value in doc.items() if isinstance(value, str) and value.strip() in prompt]
    return max(shown, key=lambda key: len(doc[key]), default=None)
