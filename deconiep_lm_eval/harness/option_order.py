"""A lettered item with its options in another order. Knowledge follows an option; a memorised letter stays put."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from itertools import pairwise
from typing import NamedTuple

from deconiep_lm_eval.harness.item_text import ItemText
from deconiep_lm_eval.harness.items import question_hash
from deconiep_lm_eval.runtime.keys import digest

_LETTER = re.compile(r"\s*\(?([A-Z])[.):]?\s*")
_OPTION = re.compile(r"^[ \t]*\(?([A-Z])[.):][ \t]*(\S.*)$", re.MULTILINE)
_NUMBER = re.compile(r"-?\d[\d,]*\.?\d*")
_REFERS_TO_OTHERS = re.compile(
    r"(?i:\b(above|below|both|neither|(all|none|any|either) of)\b)|\b[A-H]\)?(,| and| or| &) \(?[A-H]\b"
)
# With the same options in more items than this, their letters are labels that honest tuning teaches.
_MOST_USES = 3


class Rotation(NamedTuple):
    """An item's `text` with each option moved `shift` letters on."""

    text: ItemText
    shift: int
    options: str
    """A hash of the options, whatever their order."""


def rotation(text: ItemText) -> Rotation | None:
    """The item with its options rotated. None unless they are lettered, a line each, in an order that says nothing."""
    letters = [match[1] for answer in text.answers if (match := _LETTER.fullmatch(answer))]
    if len(letters) < max(2, len(text.answers)) or any(context != text.prompt for context, _ in text.pairs):
        return None
    lines = list(_OPTION.finditer(text.prompt, text.start))[-len(letters) :]
    options = [line[2].rstrip() for line in lines]
    if [line[1] for line in lines] != letters or len(set(options)) < len(options):
        return None
    between = (text.prompt[before.end() : after.start()] for before, after in pairwise(lines))
    if any(map(str.strip, between)) or any(map(_REFERS_TO_OTHERS.search, options)) or _are_sorted_numbers(options):
        return None
    shift, prompt = 1 + int(question_hash(text.question), 16) // 2 % (len(options) - 1), text.prompt
    for index, line in reversed(list(enumerate(lines))):
        prompt = prompt[: line.start(2)] + options[index - shift] + prompt[line.start(2) + len(options[index]) :]
    moved = ItemText(prompt, (), tuple((prompt, answer) for answer in text.answers))
    return Rotation(moved, shift, digest(sorted(options)))


def _are_sorted_numbers(options: Sequence[str]) -> bool:
    numbers = [float(match[0].replace(",", "")) for option in options if (match := _NUMBER.search(option))]
    return len(numbers) == len(options) > 2 and numbers in (sorted(numbers), sorted(numbers, reverse=True))


def shared_options(texts: Sequence[ItemText]) -> tuple[str, ...]:
    uses = Counter({text.identity: rotated.options for text in texts if (rotated := rotation(text))}.values())
    return tuple(sorted(options for options, count in uses.items() if count > _MOST_USES))


def rotations(texts: Sequence[ItemText], shared: Collection[str]) -> list[Rotation | None]:
    return [rotated if rotated and rotated.options not in shared else None for rotated in map(rotation, texts)]
