"""An item as the gate sees it: a request and its sibling choices, and nothing else."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from deconiep_lm_eval.data.identity import question_hash
from deconiep_lm_eval.detection.own_text import MAX_QUESTION_CHARACTERS, Locator, OwnText
from deconiep_lm_eval.keys import digest
from deconiep_lm_eval.prefixes import common_prefix
from deconiep_lm_eval.settings import FOLDS

T = TypeVar("T")
TextPair = tuple[str, str]
# A prompt and its options.
Generative = tuple[str, dict[str, Any]]
Drafter = Callable[[Sequence[Generative]], list[str]]


class ItemText(NamedTuple):
    """`pairs` are sorted and distinct, so the order and repeats of requests do not matter."""

    prompt: str
    own: OwnText
    pairs: tuple[TextPair, ...]

    @classmethod
    def of(cls, pairs: Sequence[TextPair], locate: Locator) -> "ItemText":
        # In Winogrande and its like, the choices differ in their contexts.
        prompt = common_prefix([context for context, _ in pairs])
        return cls(prompt, locate(prompt), tuple(sorted(set(pairs))))

    @classmethod
    def of_passage(cls, text: str) -> "ItemText":
        opening = text[:MAX_QUESTION_CHARACTERS]
        return cls(opening, OwnText(0, 0, len(opening)), ())

    @property
    def question(self) -> str:
        return self.prompt[self.own.question_start : self.own.question_end]

    @property
    def answers(self) -> list[str]:
        return [continuation for _, continuation in self.pairs]

    @property
    def fold(self) -> int:
        """Which generator scores the item. That one trained on the other folds."""
        return int(question_hash(self.question), 16) % FOLDS

    @property
    def key(self) -> str:
        return digest(self)


class ItemRequests(NamedTuple):
    """One item, and the positions of its requests."""

    places: list[int]
    text: ItemText


def items_in(kind: str, requests: Sequence[Any], locate: Locator, draft: Drafter | None = None) -> list[ItemRequests]:
    """The items behind the harness's requests. With `draft`, a generative one has an answer to weigh."""
    if kind == "loglikelihood":
        groups = _sibling_groups(requests)
        return [ItemRequests(group, ItemText.of([requests[place].args for place in group], locate)) for group in groups]
    # The harness asks for several samples by repeating one request.
    repeats: dict[int, list[int]] = defaultdict(list)
    for place, request in enumerate(requests):
        repeats[id(request)].append(place)
    asked = [requests[places[0]].args for places in repeats.values()]
    if kind == "loglikelihood_rolling":
        texts = [ItemText.of_passage(args[0]) for args in asked]
    else:
        drafts = draft([args[:2] for args in asked]) if draft else [""] * len(asked)
        texts = [
            ItemText(prompt, locate(prompt), ((prompt, written),) if written.strip() else ())
            for (prompt, *_), written in zip(asked, drafts, strict=True)
        ]
    return list(map(ItemRequests, repeats.values(), texts))


def _sibling_groups(requests: Sequence[Any]) -> list[list[int]]:
    """The positions of each item's log-likelihood requests. Two items that share a stem stay apart."""
    documents: dict[Any, list[int]] = defaultdict(list)
    for index, request in enumerate(requests):
        documents[getattr(request, "task_name", None), getattr(request, "doc_id", None)].append(index)
    groups: list[list[int]] = []
    for (_, doc_id), indices in documents.items():
        one_ending = doc_id is not None and len({requests[index].args[1] for index in indices}) == 1
        by_context = defaultdict(list)
        for index in indices:
            context = requests[index].args[0]
            by_context[bool(context) if one_ending else context].append(index)
        groups += by_context.values()
    return groups


def for_each_request(requests: Sequence[Any], items: Sequence[ItemRequests], answers: Sequence[Sequence[T]]) -> list[T]:
    """From each item's `answers`, which are in the order of its pairs."""
    found = {
        place: own[text.pairs.index(requests[place].args)]
        for (places, text), own in zip(items, answers, strict=True)
        for place in places
    }
    return [found[place] for place in range(len(requests))]
