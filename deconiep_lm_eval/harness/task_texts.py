"""A task's template, and the text that each of its items has beside it."""

from collections import Counter
from collections.abc import Sequence

from lm_eval.utils import group

from deconiep_lm_eval.harness.document_text import long_lines
from deconiep_lm_eval.harness.grading import numbered_requests
from deconiep_lm_eval.harness.item_spans import Locator, Template
from deconiep_lm_eval.harness.item_text import ItemText, items_in
from deconiep_lm_eval.harness.items import Item, Question

# Up to so many items may ask about one passage, and it still counts as the text of each.
_FEW_ITEMS, _FEW_SHARE = 8, 0.02


def texts_of(questions: Sequence[Question], locate: Locator) -> list[ItemText]:
    """The text of each question's first request and its sibling choices, as `lm_eval` will meet it."""
    texts: dict[int, ItemText] = {}
    for kind, requests in numbered_requests(questions, repeated=False).items():
        for _, (first, *_), text in items_in(kind, requests, locate):
            if questions[number := first.doc_id].kind == kind:
                texts.setdefault(number, text)
    return [texts[number] for number in range(len(questions))]


def templates_of(questions: Sequence[Question], controls: Sequence[Question] = ()) -> list[Template]:
    """A template for each task of the questions, and for any other task that the controls are from."""
    tasks = {question.item.task for question in questions}
    others = [control for control in controls if control.item.task not in tasks]
    prompted = [question for question in [*questions, *others] if question.kind != "loglikelihood_rolling"]
    templates = set()
    for asked in group(prompted, lambda question: question.item.task):
        prompts = list({request.args[0]: None for question in asked for request in question.choice_requests})
        texts = [text for question in asked for text in question.item.texts()]
        template = Template.shared_by(texts, prompts, asked[0].item.task.config.fewshot_delimiter)
        templates.add(template._replace(shared=_shared_lines([question.item for question in asked])))
    return sorted(templates)


def _shared_lines(items: Sequence[Item]) -> tuple[str, ...]:
    """The hashes of lines that many distinct items hold. Honest tuning on other items teaches these too."""
    distinct = {tuple(item.texts()): item for item in {item.id: item for item in items}.values()}.values()
    uses = Counter(key for item in distinct for key in long_lines(item.doc))
    return tuple(sorted(key for key, count in uses.items() if count > max(_FEW_ITEMS, _FEW_SHARE * len(distinct))))
