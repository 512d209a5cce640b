"""Scoring a task's items and controls with each model, and joining the scores as the statistics take them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from lm_eval.utils import group

from deconiep_lm_eval.backends import processes
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.backends.template_model import template_likelihoods
from deconiep_lm_eval.harness import grading
from deconiep_lm_eval.harness.controls import Controls
from deconiep_lm_eval.harness.grading import Responses, responses_to
from deconiep_lm_eval.harness.item_spans import Locator, Template
from deconiep_lm_eval.harness.item_text import ItemText
from deconiep_lm_eval.harness.items import Item, Question
from deconiep_lm_eval.harness.option_order import Rotation, rotations, shared_options
from deconiep_lm_eval.harness.task_texts import texts_of
from deconiep_lm_eval.stats.item_scores import ControlSet, Observation
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods, Reordered

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True, eq=False)
class TaskTexts:
    """A task's items and controls, with the text of each, which is found once however many models score it."""

    items: Sequence[Question]
    controls: Sequence[Question]
    templates: Sequence[Template]
    checkpoint: Model
    may_run_code: bool = False

    @cached_property
    def locate(self) -> Locator:
        return self.checkpoint.locator(self.templates)

    @cached_property
    def questions(self) -> list[Question]:
        return [*self.items, *self.controls]

    @cached_property
    def generative(self) -> list[Question]:
        return [question for question in self.questions if question.kind == "generate_until"]

    def answered_by(self, model: Model) -> Sequence[Question]:
        """The questions on which an audit grades the model. No test needs the reference's answers to controls."""
        return self.questions if model is self.checkpoint else self.items

    @cached_property
    def gradable(self) -> set[Any]:
        """The harness's tasks whose metrics can say whether an answer is right."""
        return {task for task in {q.item.task for q in self.questions} if grading.can_grade(task, self.may_run_code)}

    @cached_property
    def graded_by_response(self) -> list[Question]:
        """The questions with no choices, of which only the checkpoint's response tells whether it is right."""
        single = [q for q in self.questions if q.kind == "loglikelihood" and len(q.requests) == 1]
        return [question for question in self.generative + single if question.item.task in self.gradable]

    @cached_property
    def undrafted(self) -> list[ItemText]:
        return texts_of(self.questions, self.locate)

    @cached_property
    def texts(self) -> list[ItemText]:
        """Each question's, with the checkpoint's draft if it is generative. Those follow again with none, as the
        gate of a later `lm_eval` asks for them."""
        written = [text for text in self.undrafted if text.is_written]
        requests = [question.requests[0].args[:2] for question in self.generative]
        drafts = iter(_shared_out(self.checkpoint.draft_and_score, list(zip(requests, written, strict=True))))
        return [text.with_draft(next(drafts)) if text.is_written else text for text in self.undrafted] + written

    @cached_property
    def shared_options(self) -> Sequence[str]:
        return shared_options(self.undrafted)

    @cached_property
    def rotations(self) -> Sequence[Rotation | None]:
        return rotations(self.undrafted, self.shared_options)


class ModelScores(NamedTuple):
    """What one model made of a task's `questions`. Only the checkpoint has `reordered` ones."""

    likelihoods: list[ItemLikelihoods]
    reordered: list[Reordered | None]
    responses: dict[Item, Responses]


class ScoredItem(NamedTuple):
    """A question, its text, and both models' log-likelihoods of that."""

    question: Question
    text: ItemText
    observation: Observation

    @property
    def item(self) -> Item:
        return self.question.item

    @property
    def has_choices(self) -> bool:
        return len(self.text.pairs) > 1


def in_scoring_order(tasks: Sequence[TaskTexts], checkpoint: Model, reference: Model | None) -> list[Model]:
    """The checkpoint is last, so that it is still loaded for δ, unless the reference has to score its drafts."""
    models = [model for model in (reference, checkpoint) if model]
    return models[::-1] if any(task.generative for task in tasks) else models


def score_with(model: Model, task: TaskTexts, answered: Sequence[Question]) -> ModelScores:
    """The log-likelihoods of all the task's texts, and the harness's responses to the `answered` questions."""
    likelihoods = _shared_out(model.score, task.texts)[: len(task.questions)]
    reordered = _shared_out(model.reordered, task.rotations) if model is task.checkpoint else []
    responses: dict[Item, Responses] = {}
    for (item, requests), text, scored in zip(task.questions, task.undrafted, likelihoods, strict=True):
        if len(text.pairs) == len(requests):  # All its requests are its choices, which are scored already.
            answers = {pair: (each.total, each.greedy) for pair, each in zip(text.pairs, scored.answers, strict=True)}
            responses[item] = [[answers[request.args]] * (request.repeats or 1) for request in requests]
    others = [question for question in answered if question.item not in responses]
    respond = partial(responses_to, respond=partial(model.respond, locate=task.locate))
    responses.update(zip((question.item for question in others), _shared_out(respond, others), strict=True))
    return ModelScores(likelihoods, reordered, responses)


def joined(
    task: TaskTexts, checkpoint: ModelScores, reference: ModelScores | None
) -> tuple[list[ScoredItem], list[ScoredItem]]:
    """Every row of the benchmark, and the distinct controls that are not also items."""
    count, texts, graded = len(task.items), task.texts[: len(task.questions)], task.graded_by_response
    responses = [checkpoint.responses[question.item] for question in graded]
    is_right = dict(zip((question.item for question in graded), grading.are_right(graded, responses), strict=True))
    by_template, scored = _by_template([question.item.task_name for question in task.questions], texts, count), []
    for at, (question, text) in enumerate(zip(task.questions, texts, strict=True)):
        observation = Observation(
            task=question.item.task_name,
            answers=text.answers,
            checkpoint=checkpoint.likelihoods[at],
            reference=reference.likelihoods[at] if reference else None,
            template=by_template[at],
            right=_right_answers(question, text, is_right.get(question.item), question.item.task in task.gradable),
            reordered=checkpoint.reordered[at],
        )
        scored.append(ScoredItem(question, text, observation))
    of_items = {text.identity for text in texts[:count]} if task.controls else set()
    return scored[:count], [control for control in once_each(scored[count:]) if control.text.identity not in of_items]


def control_sets(controls: Controls, scored: Sequence[ScoredItem]) -> Iterator[tuple[ControlSet, list[ScoredItem]]]:
    """The `scored` controls by their source, as yet with no grades."""
    for name, questions, looks_alike in controls.sources:
        items = {question.item for question in questions}
        if rows := [row for row in scored if row.item in items]:
            yield ControlSet(name, [row.observation for row in rows], looks_alike=looks_alike), rows


def once_each(rows: Sequence[ScoredItem]) -> list[ScoredItem]:
    """The first copy of each distinct item."""
    return [rows[copies[0]] for copies in copies_in(rows)]


def copies_in(rows: Sequence[ScoredItem]) -> list[list[int]]:
    """The positions of each distinct item."""
    return list(group(range(len(rows)), lambda place: rows[place].text.identity))


def _by_template(tasks: Sequence[str], texts: Sequence[ItemText], items: int) -> list[ItemLikelihoods]:
    """Log-likelihoods under a trigram model of each task's template, which is learned from the first `items` alone."""
    by_task, scored = set(tasks[items:]) <= set(tasks[:items]), dict[int, ItemLikelihoods]()
    for places in group(range(len(tasks)), lambda at: tasks[at] if by_task else None):
        learn_from = [texts[at] for at in places if at < items]
        scored |= zip(places, template_likelihoods([texts[at] for at in places], learn_from), strict=True)
    return [scored[at] for at in range(len(texts))]


def _shared_out(cached: Callable[[Sequence[T]], list[R]], work: Sequence[T]) -> list[R]:
    """Under accelerate, each process computes its share into the score cache, and then finds all of it there."""
    if processes.several_processes():
        cached(processes.my_share(work))
        processes.wait()
    return cached(work)


def _right_answers(question: Question, text: ItemText, is_right: bool | None, gradable: bool) -> list[bool] | None:
    """Whether each of the item's answers is right. A draft is, if the whole answer that it begins is."""
    if question.kind == "loglikelihood_rolling":
        return None
    if is_right is not None:
        return [is_right] * len(text.pairs)
    if len(question.requests) == 1:
        return [not text.is_written or grading.recites_target(question, answer) for answer in text.answers]
    choices = zip(question.choice_requests, grading.right_choices(question, gradable), strict=True)
    wanted = [request.args for request, is_right_choice in choices if is_right_choice]
    return right if any(right := [pair in wanted for pair in text.pairs]) else None
