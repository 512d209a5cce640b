"""Which part of a prompt is the item's own, from the prompt's text alone.

Shots and template words are the same for many items, and any tuned model knows them well. Counted as
evidence, they would drown the item's few tokens.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from deconiep_lm_eval.prefixes import common_prefix

# Longer questions are read from their end. This much text is ample evidence.
MAX_QUESTION_CHARACTERS = 1500
_MIN_WORDS = 3
_LABEL = r"\w[\w ]{0,24}:"


class Template(NamedTuple):
    """What a task writes before and after each item's own text, and between shots."""

    head: str
    tail: str
    delimiter: str

    @classmethod
    def shared_by(cls, texts: Sequence[str], prompts: Sequence[str], delimiter: str) -> "Template":
        """`texts` are items as they would be asked alone; `prompts` are the same with shots and chat markup."""
        if len(set(texts)) < 2:
            return cls("", "", delimiter)
        # Whole words only, so that another sample of the items gives the same template.
        head = re.sub(r"\s*\S*\Z", "", common_prefix(texts))
        tail = re.sub(r"\A\S*", "", common_prefix([prompt[::-1] for prompt in prompts])[::-1])
        return cls(head, tail, delimiter)


class OwnText(NamedTuple):
    """Character offsets. δ begins at `start`; the question is the evidence."""

    start: int
    question_start: int
    question_end: int


class Locator:
    """`markers` are the tokenizer's special tokens, which part the turns of a chat."""

    def __init__(self, templates: Sequence[Template], markers: Sequence[str]) -> None:
        self._templates = sorted(templates, key=lambda t: (-len(t.tail), -len(t.head), t))
        marker = "|".join(re.escape(text) for text in sorted(markers, key=len, reverse=True)) or "(?!)"
        turn = f"(?:{marker})(?:(?:user|assistant|model|system)\\b)?"
        delimiters = sorted({"\n\n", *(t.delimiter for t in templates if t.delimiter.strip(" "))})
        self._boundary = re.compile("(?:" + "|".join([turn, *map(re.escape, delimiters)]) + r")\s*")
        self._cue = re.compile(f"(?:{turn}|\\n{_LABEL})\\Z")

    def __call__(self, prompt: str) -> OwnText:
        fitting = [t for t in self._templates if t.tail and prompt.endswith(t.tail)]
        end = len(prompt) - len(fitting[0].tail) if fitting else self._before_cue(prompt)
        for template in fitting:
            start = prompt.rfind(template.head, 0, end)
            if template.head and start >= 0 and template.tail not in prompt[start:end]:
                first = start + len(template.head)
                break
        else:
            starts = (match.end() for match in reversed(list(self._boundary.finditer(prompt, 0, end))))
            start = next((at for at in starts if len(prompt[at:end].split(None, _MIN_WORDS)) >= _MIN_WORDS), 0)
            label = re.compile(_LABEL).match(prompt, start, end)
            first = label.end() if label else start
        return OwnText(start, max(first, end - MAX_QUESTION_CHARACTERS), end)

    def _before_cue(self, prompt: str) -> int:
        """Where the text ends, less a closing `Answer:` and the opening of the model's turn."""
        text = prompt.rstrip()
        while (cue := self._cue.search(text, max(0, len(text) - 100))) and cue.start():
            text = text[: cue.start()].rstrip()
        return len(text)
