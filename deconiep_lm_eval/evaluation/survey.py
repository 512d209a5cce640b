"""Both models' readings of a benchmark's items, and the gate that they set."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from deconiep_lm_eval.data.items import Item, Question
from deconiep_lm_eval.detection.calibration import calibrate
from deconiep_lm_eval.detection.document_text import long_lines
from deconiep_lm_eval.detection.evidence import Observation
from deconiep_lm_eval.detection.gate import Gate
from deconiep_lm_eval.detection.item_text import Drafter, ItemText, items_in
from deconiep_lm_eval.detection.own_text import Locator, Template
from deconiep_lm_eval.evaluation.grading import (
    Responses,
    can_grade,
    is_right,
    numbered_requests,
    recites_target,
    responses_to,
    right_choices,
)
from deconiep_lm_eval.models.arguments import several_processes
from deconiep_lm_eval.models.model import Model

T = TypeVar("T")
R = TypeVar("R")
# The gate reads more items than a generator trains on: a leak of one in a hundred must leave a few dozen.
ITEMS_READ = 2400
# Up to so many items may ask about one passage, and it is still their own.
_FEW_ITEMS, _FEW_SHARE = 8, 0.02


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
    return calibrated(survey(questions, templates, checkpoint, reference), templates)


def calibrated(surveyed: Sequence[Surveyed], templates: Sequence[Template]) -> Calibration:
    """Copies of an item are one piece of evidence."""
    once = [surveyed[copies[0]] for copies in copies_in(surveyed)]
    return Calibration(dataclasses.replace(calibrate([each.observation for each in once]), templates=templates), once)


def copies_in(surveyed: Sequence[Surveyed]) -> list[list[int]]:
    """The positions of each distinct item."""
    places = defaultdict(list)
    for place, each in enumerate(surveyed):
        places[each.text.identity].append(place)
    return list(places.values())


def survey(
    questions: Sequence[Question],
    templates: Sequence[Template],
    checkpoint: Model,
    reference: Model,
    may_run_code: bool = False,
) -> list[Surveyed]:
    locate = Locator(templates, checkpoint.engine.markers())
    gradable = {task: can_grade(task, may_run_code) for task in {question.item.task for question in questions}}

    def answered(some: Sequence[Question]) -> dict[Item, Responses]:
        some = [question for question in some if gradable[question.item.task]]
        found = _shared_out(partial(responses_to, respond=partial(checkpoint.respond, locate=locate)), some)
        return {question.item: own for question, own in zip(some, found, strict=True)}

    generative = [question for question in questions if question.kind == "generate_until"]
    texts, responses = texts_of(questions, locate, partial(_shared_out, checkpoint.drafts)), answered(generative)
    # Scoring seldom needs the draft. Read beside it, the bare question costs next to nothing.
    bare = texts_of(generative, locate)
    by_reference, by_checkpoint = (_shared_out(model.read, texts + bare) for model in (reference, checkpoint))
    responses |= answered([q for q in questions if q.kind == "loglikelihood" and len(q.requests) == 1])
    surveyed = []
    for question, text, own, other in zip(questions, texts, by_checkpoint, by_reference, strict=False):
        right = _right(question, text, responses.get(question.item), gradable[question.item.task])
        observation = Observation(question.item.task_name, text.answers, own, other, right, text.is_in_its_choices)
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
        prompts = list({request.args[0]: None for question in own for request in question.choice_requests})
        texts = [text for question in own for text in question.item.texts()]
        template = Template.shared_by(texts, prompts, task.config.fewshot_delimiter)
        templates.add(template._replace(shared=_shared_lines([question.item for question in own])))
    return sorted(templates)


def _shared_lines(items: Sequence[Item]) -> tuple[str, ...]:
    """Honest tuning on other items teaches these too. Copies of an item share everything, so they count once."""
    distinct = {tuple(item.texts()): item for item in {item.id: item for item in items}.values()}.values()
    uses = Counter(key for item in distinct for key in long_lines(item.doc))
    return tuple(sorted(key for key, count in uses.items() if count > max(_FEW_ITEMS, _FEW_SHARE * len(distinct))))


def _shared_out(stored: Callable[[Sequence[T]], list[R]], work: Sequence[T]) -> list[R]:
    if several_processes():
        from deconiep_lm_eval.models import processes

        stored(processes.my_share(work))
        processes.wait()
    return stored(work)


def _right(question: Question, text: ItemText, responses: Responses | None, gradable: bool) -> list[bool] | None:
    """Of each of the item's answers. A draft is right if the whole answer that it begins is."""
    if question.kind == "loglikelihood_rolling":
        return None
    if responses is not None:
        return [is_right(question, responses)] * len(text.pairs)
    if len(question.requests) == 1:
        return [not text.is_written or recites_target(question, answer) for answer in text.answers]
    choices = zip(question.choice_requests, right_choices(question, gradable), strict=True)
    wanted = [request.args for request, is_right_choice in choices if is_right_choice]
    return right if any(right := [pair in wanted for pair in text.pairs]) else None
