"""Which part of a prompt is the item's text.

Shots and template words are the same for many items, and any tuned model knows them well. Counted as
evidence, they would drown the item's few tokens.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from deconiep_lm_eval.harness.document_text import DocumentText, Span
from deconiep_lm_eval.runtime.prefixes import common_prefix

# With no document to go by, a longer question is read from its end.
MAX_QUESTION_CHARACTERS = 1500
_MIN_WORDS = 3
# Where the document explains less of a prompt than this, the task has made its text some other way.
_LEAST_EXPLAINED = 0.2
_LABEL = r"\w[\w ]{0,24}:"


class Template(NamedTuple):
    """What a task writes before and after each item's text, and between shots."""

    head: str
    tail: str
    delimiter: str
    shared: tuple[str, ...] = ()
    """The hashes of lines that many of its documents hold, such as one of a few instructions."""

    @classmethod
    def shared_by(cls, texts: Sequence[str], prompts: Sequence[str], delimiter: str) -> "Template":
        """The template that these items share: as `texts`, asked alone, and as `prompts`, with shots and markup."""
        if len(set(texts)) < 2:  # Items that differ only in their choices have a prompt that is all template.
            fixed = texts[0].strip() if len(texts) > 1 else ""
            tail = "".join(prompts[0].rpartition(fixed)[1:]) if fixed and fixed in prompts[0] else ""
            return cls("", tail, delimiter)
        # Whole words only, so that another sample of the items gives the same template.
        head = re.sub(r"\s*\S*\Z", "", common_prefix(texts))
        tail = re.sub(r"\A\S*", "", common_prefix([prompt[::-1] for prompt in prompts])[::-1])
        return cls(head, tail, delimiter)


class ItemSpans(NamedTuple):
    """The `spans` of `text` that are evidence. δ begins at `start`."""

    text: str
    start: int
    spans: tuple[Span, ...]
    last_paragraph: int = 0
    """Where the last paragraph begins, if the spans take more than one."""

    @property
    def closing(self) -> "ItemSpans":
        """Its last paragraph alone, or nothing if it has only one."""
        at = self.last_paragraph
        return ItemSpans(self.text, at, tuple((max(at, start), end) for start, end in self.spans if 0 < at < end))

    @property
    def parts(self) -> list[str]:
        return [self.text[start:end] for start, end in self.spans]


class Locator:
    """Finds an item's text in a prompt. `markers` are the tokenizer's special tokens, which part a chat's turns."""

    def __init__(self, templates: Sequence[Template], markers: Sequence[str]) -> None:
        self._templates = sorted(templates, key=lambda t: (-len(t.tail), -len(t.head), t))
        self._shared = {key for template in templates for key in template.shared}
        marker = "|".join(re.escape(text) for text in sorted(markers, key=len, reverse=True)) or "(?!)"
        turn = f"(?:{marker})(?:(?:user|assistant|model|system)\\b)?"
        delimiters = sorted({"\n\n", *(t.delimiter for t in templates if t.delimiter.strip(" "))})
        self._boundary = re.compile("(?:" + "|".join([turn, *map(re.escape, delimiters)]) + r")\s*")
        self._turn = re.compile(turn)
        self._cue = re.compile(f"(?:{turn}|\\n{_LABEL})\\Z")

    def __call__(self, prompt: str, document: DocumentText | None = None) -> ItemSpans:
        guess = self._guessed(prompt)
        if not document:
            return guess
        tail = next((t.tail for t in self._fitting(prompt)), "")
        text = prompt[: len(prompt) - len(tail)]
        paragraphs = [0, *(match.end() for match in self._boundary.finditer(text))]
        # Each shot's question ends as the item's does, and its answer runs to the next paragraph.
        fields = document.whole_fields(text)
        tails = [match.start() for match in re.finditer(re.escape(tail), text)] if re.search(r"\w", tail) else []
        last_shot = max((at for at in tails if not any(start < at < end for start, end in fields)), default=-1)
        shots_end = 0 if last_shot < 0 else min((at for at in paragraphs if at > last_shot + len(tail)), default=0)
        head = max((t.head for t in self._templates if prompt.endswith(t.tail) and t.head in text), key=len, default="")
        heads = [match.span() for match in re.finditer(rf"(?<!\w){re.escape(head)}(?!\w)", text)] if head else []
        if len(item_heads := [start for start, _ in heads if start >= shots_end]) == 1:
            paragraphs = sorted({*paragraphs, *item_heads})  # A description may run on into the item.
        fixed = [span for span in heads if span[0] in paragraphs or text[span[0] - 1] == "\n"]
        markup = [(len(text), len(prompt)), *(match.span() for match in self._turn.finditer(text))]
        spans = document.spans(prompt, fixed + markup, paragraphs, shots_end, self._shared)
        if not spans:  # If the choices are the document's, they are all of the item.
            return ItemSpans(prompt, guess.start, ()) if document.holds_choices else guess
        has_a_field = any(start <= begin and stop <= end for start, end in spans for begin, stop in fields)
        if not has_a_field and sum(end - start for start, end in spans) < _LEAST_EXPLAINED * len(guess.parts[0]):
            return guess
        first = next((start for start, _ in spans if start + 1 >= shots_end), spans[-1][0])
        start = max(at for at in paragraphs if at <= first + 1)
        start = min([start, *(begin for begin, end in fixed if start <= end <= first + 1)])
        closings = (ItemSpans(prompt, start, tuple(spans), at) for at in reversed(paragraphs) if at > spans[0][0] + 1)
        long_enough = (each for each in closings if len(" ".join(each.closing.parts).split()) >= _MIN_WORDS)
        return next(long_enough, ItemSpans(prompt, start, tuple(spans)))

    def _fitting(self, prompt: str) -> list[Template]:
        return [template for template in self._templates if template.tail and prompt.endswith(template.tail)]

    def _guessed(self, prompt: str) -> ItemSpans:
        """What lies between a known head and tail, or else the last paragraph."""
        fitting = self._fitting(prompt)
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
        return ItemSpans(prompt, start, ((max(first, end - MAX_QUESTION_CHARACTERS), end),))

    def _before_cue(self, prompt: str) -> int:
        """Where the text ends, less a closing `Answer:` and the opening of the model's turn."""
        text = prompt.rstrip()
        while (cue := self._cue.search(text, max(0, len(text) - 100))) and cue.start():
            text = text[: cue.start()].rstrip()
        return len(text)
