"""What a scan looks for: the parts of each item as its dataset has them, with no template."""

import re
from collections.abc import Iterator, Mapping
from string import ascii_uppercase
from typing import Any

from deconiep_lm_eval.harness.files.final_answer import final_answer
from deconiep_lm_eval.harness.items import Item
from deconiep_lm_eval.scanning.item_index import Sought

# A field that is as long says something of the item, and is no subject or tag.
_SHORTEST_PASSAGE = 80


def _values(value: Any) -> Iterator[Any]:
    """Each text and each list of texts."""
    if isinstance(value, Mapping):
        for inner in value.values():
            yield from _values(inner)
    elif isinstance(value, str | list | tuple):
        yield value


def _are_labels(choices: list[str]) -> bool:
    return all(str(choice).strip("() .") == label for choice, label in zip(choices, ascii_uppercase, strict=False))


def _options(item: Item, prompt: str) -> list[str]:
    """The options' texts, where the task scores their letters or has the model write one."""
    if item.task.multiple_input:  # As in WinoGrande, each choice is the sentence up to one option.
        texts = [each for each in _values(item.doc) if isinstance(each, str) and each.strip()]
        ends = [[each for each in texts if choice.endswith(each)] for choice in item.choices()]
        return [max(found, key=len) for found in ends] if all(ends) else []
    choices = [*map(str, item.choices())]
    if choices and not _are_labels(choices):
        return choices
    values = list(_values(item.doc))
    lists = [[*map(str, each)] for each in values if not isinstance(each, str) and len(each) > 1]
    shown = [each for each in lists if not _are_labels(each) and all(option.strip() in prompt for option in each)]
    if shown or not choices:
        return next(iter(shown), [])
    fields = {each.strip() for each in values if isinstance(each, str) and each != item.question}
    # One field for each option, as in GPQA.
    after = [[each for each in fields if re.search(rf"{re.escape(c)}\W* {re.escape(each)}", prompt)] for c in choices]
    return [max(found, key=len) for found in after] if all(after) else []


def _answers(item: Item, options: list[str]) -> list[str]:
    if (gold := item.gold_index()) is not None:
        return [options[gold]] if len(options) == len(item.choices()) else []
    answer = item.answer().strip()
    if options and (label := answer.strip("()")) in list(ascii_uppercase[: len(options)]):
        return [options[ascii_uppercase.index(label)]]
    return [*filter(None, [answer, final_answer(answer)])]


def sought(item: Item, benchmark: str) -> Sought:
    prompt = "\n".join(map(str, item.texts()))
    texts = [each for each in _values(item.doc) if isinstance(each, str)]
    # With no field that the prompt shows whole, as in LAMBADA or WinoGrande, the item is its longest one.
    question = item.question if (item.field and not item.task.multiple_input) or not texts else max(texts, key=len)
    options = _options(item, prompt)
    others = [each for each in texts if each != question and each not in options]
    passages = [each for each in others if len(each) >= _SHORTEST_PASSAGE and each.strip() in prompt]
    return Sought(benchmark, item.id, question, tuple(options), tuple(_answers(item, options)), tuple(passages))


def forms_of(item: Item, benchmark: str) -> list[Sought]:
    """An item with a blank may also stand in the data with that filled in."""
    found = [sought(item, benchmark)]
    if item.task.multiple_input and (gold := item.gold_index()) is not None:
        sentence = f"{item.choices()[gold]} {item.task.doc_to_target(item.doc)}"
        found.append(Sought(benchmark, item.id, sentence, is_filled_in=True))
    return found
