"""Whether the gate found an item's own text, judged with what the gate does not have: the task itself.

Each word of the document is changed in turn. If the item's requests change with it, the task shows that word.
"""

import dataclasses
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from deconiep_lm_eval.harness.document_text import long_lines
from deconiep_lm_eval.harness.item_spans import Template
from deconiep_lm_eval.harness.item_text import ItemText
from deconiep_lm_eval.harness.items import Item, Question
from deconiep_lm_eval.runtime.errors import excerpt

_WORD = re.compile(r"[^\W_]+")
_MARK = "zq"


def _marked(value: Any) -> Any:
    """With every word of three letters or more changed. Shorter ones may be labels that the task looks up."""
    if isinstance(value, dict):
        return {key: _marked(inner) for key, inner in value.items()}
    if isinstance(value, list):
        return [*map(_marked, value)]
    return re.sub(r"[^\W\d_]{3,}", rf"\g<0>{_MARK}", value) if isinstance(value, str) else value


def _shown_words(item: Item) -> Counter[str]:
    """Those that come from the document, in the item's first prompt."""
    task, words = item.task, Counter[str]()
    for field, value in item.doc.items():
        changed = dataclasses.replace(item, doc={**item.doc, field: _marked(value)})
        with suppress(Exception):  # The task does more with this field than show it.
            shown = changed.texts()[0] + " " + (task.resolve_field(changed.doc, task.config.description) or "")
            words.update(word.replace(_MARK, "") for word in _WORD.findall(shown.casefold()) if word.endswith(_MARK))
    return words


def faults_in(question: Question, text: ItemText, templates: Sequence[Template]) -> list[str]:
    item, context = question.item, question.requests[0].args[0]
    own = next((each for each in text.questions if each.text.startswith(context)), None)
    if own is None:
        return [f"nothing read of {excerpt(item.question)}"]
    found = Counter(_WORD.findall(" ".join(own.parts).casefold()))
    # What every item begins or ends with is template, even where it stands in the documents.
    shared = Counter(_WORD.findall(" ".join(t.head + " " + t.tail for t in templates).casefold()))
    lines = long_lines(item.doc)  # So is a line that many documents share.
    shared.update(word for t in templates for key in t.shared for word in lines.get(key, ()))
    faults = (
        [f"missed {list(missed)[:5]} of {excerpt(item.question)}"]
        if (missed := _shown_words(item) - found - shared)
        else []
    )
    turn = item.texts()[0].strip()
    start = context.rfind(turn) if turn else len(context)
    described = (item.task.resolve_field(item.doc, item.task.config.description) or "") != (
        item.task.config.description or ""
    )
    for begin, end in own.spans:
        before, after = begin + 1 < start and not described, start + len(turn) < end <= len(context)
        if (
            start >= 0
            and (before or (after and "{{" not in (item.task.config.gen_prefix or "")))
            and own.text[begin:end].strip()
            and end < len(own.text) + (own.text == context)
        ):
            faults.append(f"took {excerpt(own.text[begin:end])} from outside {excerpt(item.question)}")
    return faults
