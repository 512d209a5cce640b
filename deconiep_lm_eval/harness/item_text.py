"""An item as the gate sees it: a request and its sibling choices, and nothing else."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from deconiep_lm_eval.config import FOLDS
from deconiep_lm_eval.harness.document_text import DocumentText
from deconiep_lm_eval.harness.item_spans import MAX_QUESTION_CHARACTERS, ItemSpans, Locator
from deconiep_lm_eval.harness.items import normalised, question_hash
from deconiep_lm_eval.runtime.keys import digest, undated
from deconiep_lm_eval.runtime.prefixes import common_prefix

T = TypeVar("T")
TextPair = tuple[str, str]
# A prompt and its options.
Generative = tuple[str, dict[str, Any]]


class Draft(NamedTuple):
    """The opening of a model's greedy answer, and any reasoning that came before it."""

    reasoning: str = ""
    answer: str = ""


class ItemText(NamedTuple):
    """What a model scores of an item: its question, and `pairs` of a context and an answer.

    The pairs are sorted and distinct, so the order and repeats of requests do not matter. There is one of `questions`
    or, where the choices are themselves the item's text, one for each pair.
    """

    prompt: str
    questions: tuple[ItemSpans, ...]
    pairs: tuple[TextPair, ...] = ()
    reasoning: str = ""
    is_written: bool = False
    """Whether its answer is a draft, which `reasoning` comes before."""

    @classmethod
    def of(cls, requests: Sequence[Any], locate: Locator) -> "ItemText":
        pairs = tuple(sorted({request.args for request in requests}))
        contexts = list(dict.fromkeys(context for context, _ in pairs))
        prompt = contexts[0] if len(contexts) == 1 else common_prefix(contexts)
        document = _document(requests[0], [ending for _, ending in pairs])
        located = {context: locate(context, document) for context in contexts}
        if len(contexts) == 1 and "".join(located[prompt].parts).strip():
            return cls(prompt, (located[prompt],), pairs)
        # In WinoGrande and its like, the choices differ in their contexts. In BLiMP there is no context.
        whole = (
            ItemSpans(context + ending, question.start, (*question.spans, (len(context), len(context + ending))))
            for context, ending in pairs
            for question in [located[context]]
        )
        return cls(prompt, tuple(whole), pairs)

    @classmethod
    def of_prompt(cls, request: Any, locate: Locator) -> "ItemText":
        prompt = request.args[0]
        return cls(prompt, (locate(prompt, _document(request, [])),) if prompt.strip() else (), is_written=True)

    @classmethod
    def of_passage(cls, text: str) -> "ItemText":
        opening = text[:MAX_QUESTION_CHARACTERS]
        return cls(opening, (ItemSpans(opening, 0, ((0, len(opening)),)),) if opening.strip() else ())

    def with_draft(self, draft: Draft) -> "ItemText":
        pairs = ((self.prompt, draft.answer),) if draft.answer.strip() else ()
        return self._replace(pairs=pairs, reasoning=draft.reasoning)

    @property
    def question(self) -> str:
        return " ".join(self.questions[0].parts) if self.questions else ""

    @property
    def start(self) -> int:
        """Where δ begins in the prompt."""
        return min([len(self.prompt), *(question.start for question in self.questions)])

    @property
    def answers(self) -> list[str]:
        return [continuation for _, continuation in self.pairs]

    @property
    def is_in_its_choices(self) -> bool:
        return any(len(question.text) > len(self.prompt) for question in self.questions)

    @property
    def fold(self) -> int:
        """Which generator scores the item. That one trained on the other folds."""
        return int(question_hash(self.question), 16) % FOLDS

    @property
    def identity(self) -> str:
        """A hash that is the same for copies of an item, whatever their shots, other fields and order of choices."""
        asked = [part for question in self.questions for part in question.parts] + (
            [] if self.is_written else self.answers
        )
        return digest(sorted(map(normalised, asked)))

    @property
    def key(self) -> str:
        """Its key in the score cache. Places count from the end, where a date in the prompt does not move them."""
        places = [[len(question.text) - at for span in question.spans for at in span] for question in self.questions]
        texts = [(undated(context), ending) for context, ending in self.pairs] or undated(self.prompt)
        closings = [
            question.last_paragraph and len(question.text) - question.last_paragraph for question in self.questions
        ]
        return digest([texts, places, closings, self.reasoning, self.is_written])


def _document(request: Any, choices: Sequence[str]) -> DocumentText | None:
    doc = getattr(request, "doc", None)
    return DocumentText(doc, choices) if isinstance(doc, Mapping) and doc else None


class RequestGroup(NamedTuple):
    """One item, and the positions of its requests."""

    places: list[int]
    text: ItemText


def items_in(kind: str, requests: Sequence[Any], locate: Locator) -> list[RequestGroup]:
    """The items behind the harness's requests of one type."""
    if kind == "loglikelihood":
        return [item for places in _grouped(requests, _item_number) for item in _siblings(requests, places, locate)]
    groups = _grouped(requests, id)  # The harness asks for several samples by repeating one request.
    if kind == "loglikelihood_rolling":
        return [RequestGroup(places, ItemText.of_passage(requests[places[0]].args[0])) for places in groups]
    return [RequestGroup(places, ItemText.of_prompt(requests[places[0]], locate)) for places in groups]


def _item_number(request: Any) -> tuple[Any, Any]:
    return getattr(request, "task_name", None), getattr(request, "doc_id", None)


def _grouped(requests: Sequence[Any], key: Callable[[Any], Hashable]) -> list[list[int]]:
    places = defaultdict(list)
    for place, request in enumerate(requests):
        places[key(request)].append(place)
    return list(places.values())


def _siblings(requests: Sequence[Any], places: list[int], locate: Locator) -> Iterator[RequestGroup]:
    """The items among one document's requests. The choices of an item share their context or their ending."""
    asked = [requests[place] for place in places]
    numbered = _item_number(asked[0])[1] is not None
    one_ending = numbered and len({request.args[1] for request in asked}) == 1
    groups = _grouped(asked, lambda request: bool(request.args[0]) if one_ending else request.args[0])
    for group in groups:
        text = ItemText.of([asked[at] for at in group], locate)
        # acc_mutual_info asks for each choice again with no context. Those requests are no item.
        is_aside = numbered and len(groups) > 1 and not any(asked[at].args[0] for at in group)
        yield RequestGroup([places[at] for at in group], text._replace(questions=()) if is_aside else text)


def for_each_request(requests: Sequence[Any], items: Sequence[RequestGroup], answers: Sequence[Sequence[T]]) -> list[T]:
    """Each request's answer, from each item's `answers`, which are in the order of its pairs."""
    located = {
        place: of_item[text.pairs.index(requests[place].args)]
        for (places, text), of_item in zip(items, answers, strict=True)
        for place in places
    }
    return [located[place] for place in range(len(requests))]
