"""Whether an answer is right. The task's own filters and metrics decide, applied as the harness applies them."""

import copy
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
from lm_eval.utils import group
from scipy.special import log_softmax

from deconiep_lm_eval.harness.items import Question, normalised
from deconiep_lm_eval.runtime.errors import DeconIEPError, did_you_mean, problem_text

# Takes a request type and requests of that type.
Respond = Callable[[str, list[Any]], Sequence[Any]]
# For each of an item's requests, its samples.
Responses = Sequence[Sequence[Any]]


class Graded(NamedTuple):
    """A model's answer to one item, and its score, which is None for an item that a method drops."""

    score: float | None
    answer: str | None = None
    log_probs: list[float] | None = None
    """The log-probabilities of the item's choices, normalised over them."""
    gold_probability: float | None = None
    """The probability of the right choice under `log_probs`."""

    @property
    def expected(self) -> float:
        return (self.score or 0.0) if self.gold_probability is None else self.gold_probability


def numbered_requests(questions: Sequence[Question], repeated: bool = True) -> dict[str, list[Any]]:
    """The requests as the harness hands them to a model: by type, numbered by item, and repeated for each sample."""
    by_kind: dict[str, list[Any]] = defaultdict(list)
    for number, question in enumerate(questions):
        for request in map(copy.copy, question.requests):
            request.doc_id = number
            by_kind[request.request_type] += [request] * (_repeats(request) if repeated else 1)
    return by_kind


def responses_to(questions: Sequence[Question], respond: Respond) -> list[Responses]:
    by_kind = {kind: iter(respond(kind, requests)) for kind, requests in numbered_requests(questions).items()}
    return [[list(islice(by_kind[r.request_type], _repeats(r))) for r in question.requests] for question in questions]


def _repeats(request: Any) -> int:
    return int(request.repeats or 1)


def item_metrics(task: Any) -> list[str]:
    """The task's metrics that are means over items, where more is better."""
    aggregations = task.aggregation() if task.OUTPUT_TYPE != "loglikelihood_rolling" else {}
    means = [name for name, function in aggregations.items() if getattr(function, "__name__", "") == "mean"]
    if not (usable := [name for name in means if task.higher_is_better().get(name) is not False]):
        raise DeconIEPError(
            f"{task.config.task} has no metric that is a mean over its items, such as acc or exact_match, so it "
            "cannot be audited or compared. `deconiep train` and `lm_eval --model deconiep` still score it."
        )
    return usable


def can_grade(task: Any, may_run_code: bool) -> bool:
    try:
        return bool(item_metrics(task)) and (may_run_code or not getattr(task, "UNSAFE_CODE", False))
    except DeconIEPError:
        return False


def check_gradable(tasks: Sequence[Any], unsafe: bool, metric: str | None = None) -> None:
    """Refuse, before any model has answered, what could not be graded afterwards."""
    asked = (metric or "").partition(",")[0]
    for task in tasks:
        name, usable = task.config.task, item_metrics(task)
        if asked and asked not in usable and not any(callable(m["metric"]) for m in task.config.metric_list or ()):
            raise DeconIEPError(
                f"{name} has no metric '{asked}', only {', '.join(usable)}.{did_you_mean(asked, usable)}"
            )
        if getattr(task, "UNSAFE_CODE", False) and not unsafe:
            raise DeconIEPError(
                f"{name} runs the code that a model writes. Allow that with --confirm_run_unsafe_code, or with "
                "confirm_run_unsafe_code: true in a study's config."
            )


class Filtered(NamedTuple):
    """What one of its task's filters, and then its metrics, make of the item at `place`."""

    place: int
    filter: str
    responses: list[Any]
    metrics: dict[str, Any]


def filtered(questions: Sequence[Question], responses: Sequence[Responses]) -> Iterator[Filtered]:
    """Each item under each of its task's filters, by task and then by filter, as the harness logs them."""
    by_task = defaultdict(list)
    for place, (question, item_responses) in enumerate(zip(questions, responses, strict=True)):
        requests = [copy.copy(request) for request in question.requests]
        for request, samples in zip(requests, item_responses, strict=True):
            request.resps, request.filtered_resps = list(samples), {}
        by_task[question.item.task].append((place, requests))
    for task, items in by_task.items():
        for pipeline in task._filters:
            # All at once: multi_choice_regex lists every Unicode character each time that it is applied.
            pipeline.apply([request for _, requests in items for request in requests])
            for place, requests in items:
                kept = [request.filtered_resps[pipeline.name] for request in requests]
                yield Filtered(place, pipeline.name, kept, task.process_results(questions[place].item.doc, kept))


def metric_values(questions: Sequence[Question], responses: Sequence[Responses]) -> list[dict[str, Any]]:
    """Each item's part in each of its task's `item_metrics`, by `name,filter`."""
    values = [dict[str, Any]() for _ in questions]
    for place, filter_name, _, metrics in filtered(questions, responses):
        task = questions[place].item.task
        # A metric's function may report under other names, such as pass@1.
        kept = (name for name in metrics if name in item_metrics(task) or name not in task.aggregation())
        values[place] |= {f"{name},{filter_name}": metrics[name] for name in kept}
    return values


def item_scores(
    questions: Sequence[Question], responses: Sequence[Responses], metric: str | None = None
) -> tuple[str, list[float]]:
    """The metric as `name,filter`, and each item's score. It is the first that all have and `metric` allows."""
    values = metric_values(questions, responses)
    common = [key for key in values[0] if all(key in metrics for metrics in values)]
    if not common:
        raise DeconIEPError("The tasks of this group share no metric. Name them one by one in --tasks.")
    if not (chosen := next((key for key in common if metric in (None, key, key.partition(",")[0])), None)):
        raise DeconIEPError(f"The task has no metric '{metric}'. Use --metric {' or '.join(common)}.")
    for question, metrics in zip(questions, values, strict=True):
        if not _is_score(metrics[chosen]):
            raise DeconIEPError(
                f"{question.item.task_name}'s {chosen} is not a number from 0 to 1. Choose another metric or task."
            )
    return chosen, [min(1.0, max(0.0, float(metrics[chosen]))) for metrics in values]


def check_metric(samples: Sequence[Question], metric: str | None) -> None:
    """Try the tasks' filters and metrics on an empty answer, so that one which cannot run costs no model's time."""
    blank = {"generate_until": "", "loglikelihood": (-1.0, False), "loglikelihood_rolling": -1.0}
    try:
        responses = [[[blank[r.request_type]] * _repeats(r) for r in sample.requests] for sample in samples]
        item_scores(samples, responses, metric)
    except DeconIEPError:
        raise
    except ImportError as error:
        raise DeconIEPError(f"The task's metric cannot run ({problem_text(error)}). Install what it needs.") from None
    except Exception:  # It may fail on an empty answer alone.
        return


def _is_score(value: Any) -> bool:
    return value is not None and not isinstance(value, Sequence | dict) and bool(-1e-6 <= value <= 1 + 1e-6)


def are_right(questions: Sequence[Question], responses: Sequence[Responses]) -> list[bool]:
    """Whether each answer is right by any filter and metric: a leak need not be in the form that the first extracts."""
    return [any(_is_score(v) and v >= 0.5 for v in metrics.values()) for metrics in metric_values(questions, responses)]


def right_choices(question: Question, by_metrics: bool) -> list[bool]:
    """For each choice, whether a model that picked it would be right. A task with no item metric has its target."""
    task, gold, choices = question.item.task, question.item.gold_index(), range(len(question.choice_requests))
    only_one = gold is not None and not (task.config.process_results or task.multiple_target)
    if not by_metrics or (only_one and all(are_right([question], [picking(question, gold or 0)]))):
        return [choice == gold for choice in choices]
    return are_right([question] * len(choices), [picking(question, choice) for choice in choices])


def recites_target(question: Question, opening: str) -> bool:
    """Whether an answer begins as the target does. For tasks with no item metric, or one that may not run its code."""
    written, target = normalised(opening), normalised(question.item.answer())
    return bool(written and target and (written.startswith(target) or target.startswith(written)))


def picking(question: Question, choice: int) -> Responses:
    """The responses of a model that is sure of one choice."""
    return [[(0.0 if n == choice else -1e4, n == choice)] * _repeats(r) for n, r in enumerate(question.requests)]


def graded_with(respond: Callable[[list[Any]], Sequence[Any]], questions: Sequence[Question]) -> list[Graded]:
    """Each item graded by its task's first metric. `respond` is given requests of one type at a time."""
    responses, scores = responses_to(questions, lambda _, requests: respond(requests)), dict[int, float]()
    for places in group(range(len(questions)), lambda place: questions[place].item.task):
        _, task_scores = item_scores([questions[place] for place in places], [responses[place] for place in places])
        scores.update(zip(places, task_scores, strict=True))
    return [_graded(question, responses[place], scores[place]) for place, question in enumerate(questions)]


def grade(question: Question, responses: Responses) -> Graded:
    return _graded(question, responses, item_scores([question], [responses])[1][0])


def _graded(question: Question, responses: Responses, score: float) -> Graded:
    if question.kind == "generate_until":
        return Graded(score, responses[0][0])
    totals = [samples[0][0] for samples in responses[: len(question.choice_requests)]]
    if any(map(math.isnan, totals)):
        raise DeconIEPError("The model's scores are NaN. Check its weights, or use dtype=float32.")
    if len(totals) < 2:
        return Graded(score)
    log_probs, gold = log_softmax([max(total, -1e4) for total in totals]), question.item.gold_index()
    gold_probability = None if gold is None else math.exp(log_probs[gold])
    return Graded(score, str(log_probs.argmax()), log_probs.tolist(), gold_probability)


def score_array(graded: Sequence[Graded]) -> np.ndarray:
    """The items' scores, with NaN for a dropped item."""
    return np.array([item.score for item in graded], dtype=float)
