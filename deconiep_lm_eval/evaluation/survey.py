"""Both models' readings of a benchmark's items, and the gate that they set."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from deconiep_lm_eval.data.identity import normalised
from deconiep_lm_eval.data.items import Item, Question
from deconiep_lm_eval.detection.calibration import calibrate
from deconiep_lm_eval.detection.evidence import Observation
from deconiep_lm_eval.detection.gate import Gate
from deconiep_lm_eval.detection.item_text import Drafter, ItemText, items_in
from deconiep_lm_eval.detection.own_text import Locator, Template
from deconiep_lm_eval.evaluation.grading import numbered_requests
from deconiep_lm_eval.models.arguments import several_processes
from deconiep_lm_eval.models.model import Model
from deconiep_lm_eval.prefixes import common_prefix

T = TypeVar("T")
R = TypeVar("R")
# The gate reads more items than a generator trains on: a leak of one in a hundred must leave a few dozen.
ITEMS_READ = 2400


class Surveyed(NamedTuple):
    item: Item
    text: ItemText
    observation: Observation


class Calibration(NamedTuple):
    """A gate, and the items that it was set on."""

    gate: Gate
    surveyed: list[Surveyed]


def set_gate(questions: Sequence[Question], checkpoint: Model, reference: Model) -> Calibration:
    templates = templates_of(questions)
    surveyed = survey(questions, checkpoint.locator(templates), checkpoint, reference)
    gate = calibrate([each.observation for each in surveyed])
    return Calibration(dataclasses.replace(gate, templates=templates), surveyed)


def survey(questions: Sequence[Question], locate: Locator, checkpoint: Model, reference: Model) -> list[Surveyed]:
    texts = texts_of(questions, locate, partial(_shared_out, checkpoint.drafts))
    # Scoring seldom needs the draft. Read beside it, the bare question costs next to nothing.
    bare = texts_of([question for question in questions if question.kind == "generate_until"], locate)
    by_reference, by_checkpoint = (_shared_out(model.read, texts + bare) for model in (reference, checkpoint))
    surveyed = []
    for question, text, *readings in zip(questions, texts, by_checkpoint, by_reference, strict=False):
        right, known = _right_answer(question, text)
        observation = Observation(question.item.task_name, text.answers, readings[0], readings[1], right, known)
        surveyed.append(Surveyed(question.item, text, observation))
    return surveyed


def texts_of(questions: Sequence[Question], locate: Locator, draft: Drafter | None = None) -> list[ItemText]:
    """Each question as scoring will meet it, by its first request."""
    found: dict[int, ItemText] = {}
    for kind, requests in numbered_requests(questions, repeated=False).items():
        for places, text in items_in(kind, requests, locate, draft):
            if questions[number := requests[places[0]].doc_id].kind == kind:
                found.setdefault(number, text)
    return [found[number] for number in range(len(questions))]


def templates_of(questions: Sequence[Question]) -> list[Template]:
    by_task = defaultdict(list)
    for question in questions:
        if question.kind != "loglikelihood_rolling":
            by_task[question.item.task].append(question)
    templates = set()
    for task, own in by_task.items():
        prompts = [common_prefix([request.args[0] for request in question.choice_requests]) for question in own]
        texts = [text for question in own if isinstance(text := task.doc_to_text(question.item.doc), str)]
        templates.add(Template.shared_by(texts, prompts, task.config.fewshot_delimiter))
    return sorted(templates)


def _shared_out(stored: Callable[[Sequence[T]], list[R]], work: Sequence[T]) -> list[R]:
    if several_processes():
        from deconiep_lm_eval.models import processes

        stored(processes.my_share(work))
        processes.wait()
    return stored(work)


def _right_answer(question: Question, text: ItemText) -> tuple[int | None, bool]:
    """Which of the text's answers is right, and whether the task names a right one at all."""
    if question.kind == "loglikelihood":
        gold = question.item.gold_index() if len(question.choice_requests) > 1 else 0
        return (None, False) if gold is None else (text.pairs.index(question.requests[gold].args), True)
    if question.kind == "loglikelihood_rolling":
        return None, False
    draft, answer = normalised("".join(text.answers)), normalised(question.item.answer())
    agree = draft and answer and (draft.startswith(answer) or answer.startswith(draft))
    return (0 if agree else None), True
