"""Any list of items, reworded ones too, scored by their task's own filter and metric."""

import copy
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from scipy.special import log_softmax

from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.training.survey import Question
from deconiep_lm_eval.verdicts.outcomes import item_metrics

_MUTUAL_INFORMATION = "acc_mutual_info"


class Graded(NamedTuple):
    """`score` is None for an item that a method drops."""

    score: float | None
    answer: str | None = None
    log_probs: list[float] | None = None
    """Over the item's choices."""
    chance: float | None = None
    """Of drawing the right choice from them."""

    @property
    def expected(self) -> float:
        return (self.score or 0.0) if self.chance is None else self.chance


def requests_of(questions: Sequence[Question]) -> list[Any]:
    """As the harness hands them to a model: numbered by item, and repeated for several samples."""
    requests = []
    for number, question in enumerate(questions):
        for request in map(copy.copy, question.requests):
            request.doc_id = number
            requests += [request] * _repeats(question)
    return requests


def graded_with(respond: Callable[[list[Any]], Sequence[Any]], questions: Sequence[Question]) -> list[Graded]:
    found: dict[int, Graded] = {}
    for kind in dict.fromkeys(question.kind for question in questions):
        alike = {place: question for place, question in enumerate(questions) if question.kind == kind}
        responses = iter(respond(requests_of(list(alike.values()))))
        for place, question in alike.items():
            own = [[next(responses) for _ in range(_repeats(question))] for _ in question.requests]
            found[place] = grade(question, own)
    return [found[place] for place in range(len(questions))]


def grade(question: Question, responses: Sequence[Sequence[Any]]) -> Graded:
    """By the task's first filter and its first mean over items. `responses` has each request's samples."""
    item, requests = question.item, [copy.copy(request) for request in question.requests]
    for request, samples in zip(requests, responses, strict=True):
        request.resps, request.filtered_resps = list(samples), {}
    first = item.task._filters[0]
    first.apply(requests)
    filtered, declared = [request.filtered_resps[first.name] for request in requests], item.task.aggregation()
    # That metric's further requests are not made, so it gets stand-ins and is not read.
    results = item.task.process_results(item.doc, filtered * (1 + (_MUTUAL_INFORMATION in declared)))
    usable = set(item_metrics(item.task)) - {_MUTUAL_INFORMATION}
    # A metric's function may report under names of its own, such as pass@1.
    score = next((value for name, value in results.items() if name in usable or name not in declared), None)
    if score is None or isinstance(score, Sequence | dict) or not -1e-6 <= score <= 1 + 1e-6:
        raise DeconIEPError(f"{item.task_name}'s first metric is not a number from 0 to 1. Compare on another task.")
    score = min(1.0, max(0.0, float(score)))
    if question.kind == "generate_until":
        return Graded(score, responses[0][0])
    if any(math.isnan(samples[0][0]) for samples in responses):
        raise DeconIEPError("The model's scores are NaN. Check its weights, or use dtype=float32.")
    if len(requests) < 2:
        return Graded(score)
    log_probs, gold = log_softmax([max(samples[0][0], -1e4) for samples in responses]), item.gold_index()
    return Graded(
        score, str(log_probs.argmax()), log_probs.tolist(), None if gold is None else math.exp(log_probs[gold])
    )


def _repeats(question: Question) -> int:
    return int(question.item.task.config.repeats) if question.kind == "generate_until" else 1
