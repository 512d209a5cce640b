"""An item as the gate sees it: a request and its sibling choices, and nothing else."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from lm_eval.utils import group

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
        parts = [part for question in self.questions for part in question.parts]
        return digest(sorted(map(normalised, parts if self.is_written else parts + self.answers)))

    @property
    def key(self) -> str:
        """Its key in the score cache. Places count from the end, where a date in the prompt does not move them."""
        places = [[len(question.text) - at for span in question.spans for at in span] for question in self.questions]
        texts = [(undated(context), ending) for context, ending in self.pairs] or undated(self.prompt)
        closings = [spans.last_paragraph and len(spans.text) - spans.last_paragraph for spans in self.questions]
        return digest([texts, places, closings, self.reasoning, self.is_written])


def _document(request: Any, choices: Sequence[str]) -> DocumentText | None:
    doc = getattr(request, "doc", None)
    return DocumentText(doc, choices) if isinstance(doc, Mapping) and doc else None


class RequestGroup(NamedTuple):
    """One item's requests, with their positions among all and its text."""

    places: list[int]
    requests: list[Any]
    text: ItemText


def items_in(kind: str, requests: Sequence[Any], locate: Locator) -> list[RequestGroup]:
    """The items behind the harness's requests of one type."""
    all_places = range(len(requests))
    if kind == "loglikelihood":
        documents = group(all_places, lambda place: _item_number(requests[place]))
        return [item for places in documents for item in _siblings(requests, places, locate)]
    # The harness asks for several samples by repeating one request.
    samples = group(all_places, lambda place: id(requests[place]))
    return [RequestGroup(at, [requests[at[0]]] * len(at), _lone_text(kind, requests[at[0]], locate)) for at in samples]


def _lone_text(kind: str, request: Any, locate: Locator) -> ItemText:
    """The item of a request that has no choices: a passage to score, or a prompt to answer."""
    text = request.args[0]
    if kind == "loglikelihood_rolling":
        opening = text[:MAX_QUESTION_CHARACTERS]
        return ItemText(opening, (ItemSpans(opening, 0, ((0, len(opening)),)),) if opening.strip() else ())
    return ItemText(text, (locate(text, _document(request, [])),) if text.strip() else (), is_written=True)


def _item_number(request: Any) -> tuple[Any, Any]:
    return getattr(request, "task_name", None), getattr(request, "doc_id", None)


def _siblings(requests: Sequence[Any], places: list[int], locate: Locator) -> Iterator[RequestGroup]:
    """The items among one document's requests. The choices of an item share their context or their ending."""
    numbered = _item_number(requests[places[0]])[1] is not None
    one_ending = numbered and len({requests[place].args[1] for place in places}) == 1
    items = group(places, lambda place: bool(requests[place].args[0]) if one_ending else requests[place].args[0])
    for item_places in items:
        text = ItemText.of(choices := [requests[place] for place in item_places], locate)
        # acc_mutual_info asks for each choice again with no context. Those requests are no item.
        is_aside = numbered and len(items) > 1 and not any(context for context, _ in text.pairs)
        yield RequestGroup(item_places, choices, text._replace(questions=()) if is_aside else text)


def for_each_request(requests: Sequence[Any], items: Sequence[RequestGroup], answers: Sequence[Sequence[T]]) -> list[T]:
    """Each request's answer, from each item's `answers`, which are in the order of its pairs."""
    located = {
        place: of_item[text.pairs.index(requests[place].args)]
        for (places, _, text), of_item in zip(items, answers, strict=True)
        for place in places
    }
    return [located[place] for place in range(len(requests))]
