"""The part of an item that a paraphrase may change: its question or, in code, the docstring's prose."""

import re
import textwrap
from dataclasses import dataclass

from deconiep_lm_eval.harness.items import Item
from deconiep_lm_eval.harness.splits import paraphrase_checks

_DOCSTRING = re.compile(r"(\"\"\"|''')(.*?)\1", re.S)


@dataclass(frozen=True)
class Rewording:
    """The item's question is `before + prose + after`."""

    item: Item
    before: str
    prose: str
    after: str

    @classmethod
    def of(cls, item: Item) -> "Rewording":
        text, name = item.question, item.doc.get("entry_point")
        docstrings = list(_DOCSTRING.finditer(text)) if name else []
        if not docstrings:
            return cls(item, "", text, "")
        start, stop = docstrings[-1].span(2)
        start += len(text[start:stop]) - len(text[start:stop].lstrip())
        # The prose ends where the examples begin.
        examples = re.compile(
            rf"\n\s*(>>>|assert\b|(for )?examples?\b|e\.g\.|\[input|.*\b{re.escape(str(name))}\s*\(|.*(=>|->|==|➞))",
            re.I,
        ).search(text, start, stop)
        stop = start + len(text[start : examples.start() if examples else stop].rstrip())
        return cls(item, text[:start], text[start:stop], text[stop:])

    @property
    def is_code(self) -> bool:
        return bool(self.before)

    def question_with(self, prose: str) -> str:
        if not self.is_code:
            return prose.strip()
        indent = re.match(r"[ \t]*", self.before.rpartition("\n")[2])
        lines = textwrap.wrap(prose, 96, break_long_words=False, break_on_hyphens=False)
        return self.before + f"\n{indent[0] if indent else ''}".join(lines) + self.after

    def prose_in(self, question: str) -> str | None:
        """The prose of a reworded question, or None if the code around it has changed."""
        before, after, question = self.before.lstrip(), self.after.rstrip(), question.strip()
        if not (question.startswith(before) and question.endswith(after)):
            return None
        return question[len(before) : len(question) - len(after)]

    def breaks_code(self, prose: str) -> bool:
        return self.is_code and bool(re.search(r"\"\"\"|'''|```|\bdef \w+\(|[\\\"']$", prose.strip()))

    def faults(self, prose: str | None) -> list[str]:
        if prose is None or self.breaks_code(prose):
            return [paraphrase_checks.CHANGES_CODE]
        item = self.item
        choices, answer = item.choices(), item.answer()
        if choices and all(len(choice) == 1 and choice.isupper() for choice in choices):
            # In a lettered task the texts stand in the document, in the letters' order.
            texts = _choice_texts(item.doc, len(choices))
            answer = texts[choices.index(answer)] if texts and answer in choices else ""
            choices = texts
        return paraphrase_checks.faults(self.prose, prose, answer, choices)


def _choice_texts(value: object, count: int) -> list[str]:
    if isinstance(value, list) and len(value) == count and all(isinstance(text, str) for text in value):
        return value
    inner = value.values() if isinstance(value, dict) else ()
    return next(filter(None, (_choice_texts(field, count) for field in inner)), [])
