"""Items in other words: what may be reworded of a question, and the file of paraphrases."""

import logging
import re
import textwrap
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from deconiep_lm_eval.harness.files.tables import read_table
from deconiep_lm_eval.harness.items import Item, question_hash
from deconiep_lm_eval.harness.splits import paraphrase_checks
from deconiep_lm_eval.harness.splits.paraphrase_checks import CHANGES_CODE, EMPTY, words
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.storage import check_format_version

_DOCSTRING = re.compile(r"(\"\"\"|''')(.*?)\1", re.S)
log = logging.getLogger(__name__)
FORMAT_VERSION = 1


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
            return [CHANGES_CODE]
        choices, answer = self.item.choices(), self.item.answer()
        if choices and all(len(choice) == 1 and choice.isupper() for choice in choices):
            # In a lettered task the texts stand in the document, in the letters' order.
            texts = _choice_texts(self.item.doc, len(choices))
            answer = texts[choices.index(answer)] if texts and answer in choices else ""
            choices = texts
        return paraphrase_checks.faults(self.prose, prose, answer, choices)


def _choice_texts(value: object, count: int) -> list[str]:
    if isinstance(value, list) and len(value) == count and all(isinstance(text, str) for text in value):
        return value
    inner = value.values() if isinstance(value, dict) else ()
    return next(filter(None, (_choice_texts(field, count) for field in inner)), [])


def read_paraphrases(path: Path) -> dict[str, str]:
    """Paraphrases by their question's hash. Of several rows for one question, the first with a paraphrase counts."""
    paraphrases: dict[str, str] = {}
    for row in read_table(path, required=["question|question_hash", "paraphrase"]):
        if version := row.text("format_version"):
            record = {"format_version": int(version) if version.isdecimal() else None}
            check_format_version(record, FORMAT_VERSION, row.place, "a row of paraphrases")
        if not (row.text("question") or row.text("question_hash")):
            raise DeconIEPError(f"{row.place}: the question is empty. Give the original beside its paraphrase.")
        key = row.text("question_hash") or question_hash(row.text("question"))
        paraphrases[key] = paraphrases.get(key) or row.text("paraphrase")
    return paraphrases


def reworded_items(path: Path, items: Sequence[Item]) -> list[Item]:
    """The items that have a paraphrase, with it in place of their question."""
    paraphrases = read_paraphrases(path)
    reworded, fault_counts = [], Counter[str]()
    for item in items:
        text = paraphrases.get(question_hash(item.question), "")
        if not text or words(text) == words(item.question):
            continue
        rewording = Rewording.of(item)
        prose = rewording.prose_in(text)
        faults = rewording.faults(prose)
        if prose is not None and not {EMPTY, CHANGES_CODE}.intersection(faults):
            reworded.append(item.reworded(rewording.before + prose + rewording.after))
            fault_counts.update(faults)
    if not reworded:
        raise DeconIEPError(
            f"{path} has a paraphrase for none of the {len(items)} items. "
            "Make one for this benchmark and these splits with `deconiep paraphrase`."
        )
    if left_out := len(items) - len(reworded):
        log.warning(f"{left_out} of {len(items)} items have no paraphrase in {path} and are left out.")
    if fault_counts:
        log.warning(
            f"Some paraphrases in {path} fail our checks but are used as given: "
            f"{'; '.join(f'{reason}: {count}' for reason, count in fault_counts.items())}. "
            "`deconiep paraphrase --rewrites FILE` writes a copy without them."
        )
    return reworded
