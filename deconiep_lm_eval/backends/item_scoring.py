"""Both models' readings of a benchmark's items, and the gate that they set."""

import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple, TypeVar

from deconiep_lm_eval.backends.arguments import several_processes
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.backends.template_model import template_readings
from deconiep_lm_eval.harness.document_text import long_lines
from deconiep_lm_eval.harness.grading import (
    are_right,
    can_grade,
    numbered_requests,
    recites_target,
    responses_to,
    right_choices,
)
from deconiep_lm_eval.harness.item_spans import Locator, Template
from deconiep_lm_eval.harness.item_text import ItemText, items_in
from deconiep_lm_eval.harness.items import Item, Question
from deconiep_lm_eval.harness.option_order import Rotation, rotations, shared_options
from deconiep_lm_eval.stats.calibration import calibrate
from deconiep_lm_eval.stats.gate import Gate
from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.observation import Observation

T = TypeVar("T")
R = TypeVar("R")
# The gate reads more items than a generator trains on: a leak of one in a hundred must leave a few dozen.
ITEMS_READ = 2400
# Up to so many items may ask about one passage, and it is still their own.
_FEW_ITEMS, _FEW_SHARE = 8, 0.02


class ScoredItem(NamedTuple):
    item: Item
    text: ItemText
    observation: Observation
    options: dict[str, Any]
    """Those of its generation, if it is written."""


class Calibration(NamedTuple):
    """A gate, and the items that it was set on."""

    gate: Gate
    surveyed: list[ScoredItem]


class Survey(NamedTuple):
    """`rows` has an entry for each question. `controls` are distinct, and none is also an item."""

    rows: list[ScoredItem]
    controls: list[ScoredItem]
    templates: Sequence[Template]
    shared_options: Sequence[str]
    own_base: bool

    def tests(self, audited: int = 1) -> MemorisationTests:
        """Copies of an item are one piece of evidence."""
        items, controls = ([each.observation for each in side] for side in (once_each(self.rows), self.controls))
        return MemorisationTests(items, controls, self.own_base, audited)

    def gate(self, tests: MemorisationTests) -> Gate:
        gate = dataclasses.replace(calibrate(tests), templates=self.templates)
        return dataclasses.replace(gate, shared_options=self.shared_options) if gate.signal == "order" else gate


@dataclasses.dataclass(frozen=True, eq=False)
class Asked:
    """Items and controls, with the text of each, which is found once however many models read it."""

    items: Sequence[Question]
    controls: Sequence[Question]
    templates: Sequence[Template]
    locate: Locator

    @classmethod
    def of(
        cls, items: Sequence[Question], controls: Sequence[Question], templates: Sequence[Template], checkpoint: Model
    ) -> "Asked":
        return cls(items, controls, templates, Locator(templates, checkpoint.engine.markers()))

    @cached_property
    def questions(self) -> list[Question]:
        return [*self.items, *self.controls]

    @cached_property
    def generative(self) -> list[Question]:
        return [question for question in self.questions if question.kind == "generate_until"]

    @cached_property
    def undrafted(self) -> list[ItemText]:
        return texts_of(self.questions, self.locate)

    @cached_property
    def shared_options(self) -> Sequence[str]:
        return shared_options(self.undrafted)

    @cached_property
    def rotations(self) -> Sequence[Rotation | None]:
        return rotations(self.undrafted, self.shared_options)

    def texts(self, checkpoint: Model) -> list[ItemText]:
        """Each question's, with its draft. Then the generative ones again with none, which scoring seldom needs."""
        written = [text for text in self.undrafted if text.is_written]
        requests = [question.requests[0].args[:2] for question in self.generative]
        drafts = iter(_shared_out(checkpoint.draft_and_score, list(zip(requests, written, strict=True))))
        return [text.with_draft(next(drafts)) if text.is_written else text for text in self.undrafted] + written


def set_gate(
    questions: Sequence[Question], controls: Sequence[Question], checkpoint: Model, reference: Model
) -> Calibration:
    surveyed = survey(
        Asked.of(questions, controls, templates_of(questions, controls), checkpoint), checkpoint, reference
    )
    return Calibration(surveyed.gate(surveyed.tests()), once_each(surveyed.rows))


def once_each(surveyed: Sequence[ScoredItem]) -> list[ScoredItem]:
    return [surveyed[copies[0]] for copies in copies_in(surveyed)]


def copies_in(surveyed: Sequence[ScoredItem]) -> list[list[int]]:
    """The positions of each distinct item."""
    places = defaultdict(list)
    for place, each in enumerate(surveyed):
        places[each.text.identity].append(place)
    return list(places.values())


def survey(asked: Asked, checkpoint: Model, reference: Model | None, may_run_code: bool = False) -> Survey:
    items, controls, questions, locate = asked.items, asked.controls, asked.questions, asked.locate
    gradable = {task: can_grade(task, may_run_code) for task in {question.item.task for question in questions}}

    def graded(some: Sequence[Question]) -> dict[Item, bool]:
        some = [question for question in some if gradable[question.item.task]]
        found = _shared_out(partial(responses_to, respond=partial(checkpoint.respond, locate=locate)), some)
        return {question.item: own for question, own in zip(some, are_right(some, found), strict=True)}

    to_read, is_right = asked.texts(checkpoint), graded(asked.generative)
    texts = to_read[: len(questions)]
    by_reference = _shared_out(reference.score, to_read) if reference else [None] * len(texts)
    by_checkpoint, reordered = (
        _shared_out(checkpoint.score, to_read),
        _shared_out(checkpoint.reordered, asked.rotations),
    )
    is_right |= graded([q for q in questions if q.kind == "loglikelihood" and len(q.requests) == 1])
    by_template, surveyed = _by_template([q.item.task_name for q in questions], texts, len(items)), []
    for at, (question, text) in enumerate(zip(questions, texts, strict=True)):
        item, readings = question.item, (by_checkpoint[at], by_reference[at], by_template[at])
        right = _right(question, text, is_right.get(item), gradable[item.task])
        seen = Observation(item.task_name, text.answers, *readings, right, text.is_in_its_choices, reordered[at])
        surveyed.append(ScoredItem(item, text, seen, question.requests[0].args[1] if text.is_written else {}))
    scored = {text.identity for text in texts[: len(items)]} if controls else set()
    unscored = [each for each in once_each(surveyed[len(items) :]) if each.text.identity not in scored]
    own_base = checkpoint.is_tuned_from(reference)
    return Survey(surveyed[: len(items)], unscored, asked.templates, asked.shared_options, own_base)


def read_ahead(asked: Asked, checkpoint: Model, model: Model) -> None:
    """Put into `model`'s store what a survey and its plain scores will ask of it."""
    model.score(asked.texts(checkpoint))
    if model is checkpoint:
        model.reordered(asked.rotations)
    # The readings hold the scores of an item whose requests are all its choices.
    pairs = zip(asked.questions, asked.undrafted, strict=True)
    others = [question for question, text in pairs if text.is_written or len(text.pairs) != len(question.requests)]
    responses_to(others, partial(model.respond, locate=asked.locate))


def _by_template(tasks: Sequence[str], texts: Sequence[ItemText], items: int) -> list[ItemLikelihoods]:
    """Each task has a template of its own, learned from the first `items` alone. Controls of other tasks must be read
    as those are, so then all have one."""
    places, found = defaultdict(list), dict[int, ItemLikelihoods]()
    by_task = set(tasks[items:]) <= set(tasks[:items])
    for at, task in enumerate(tasks):
        places[task if by_task else None].append(at)
    for own in places.values():
        learn_from = [texts[at] for at in own if at < items]
        found |= dict(zip(own, template_readings([texts[at] for at in own], learn_from), strict=True))
    return [found[at] for at in range(len(texts))]


def texts_of(questions: Sequence[Question], locate: Locator) -> list[ItemText]:
    """Each question as scoring will meet it, by its first request."""
    found: dict[int, ItemText] = {}
    for kind, requests in numbered_requests(questions, repeated=False).items():
        for places, text in items_in(kind, requests, locate):
            if questions[number := requests[places[0]].doc_id].kind == kind:
                found.setdefault(number, text)
    return [found[number] for number in range(len(questions))]


def templates_of(questions: Sequence[Question], controls: Sequence[Question] = ()) -> list[Template]:
    """Controls add one only if they are of another task."""
    by_task, tasks = defaultdict(list), {question.item.task for question in questions}
    for question in [*questions, *(each for each in controls if each.item.task not in tasks)]:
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
        from deconiep_lm_eval.backends import processes

        stored(processes.my_share(work))
        processes.wait()
    return stored(work)


def _right(question: Question, text: ItemText, is_right: bool | None, gradable: bool) -> list[bool] | None:
    """Of each of the item's answers. A draft is right if the whole answer that it begins is."""
    if question.kind == "loglikelihood_rolling":
        return None
    if is_right is not None:
        return [is_right] * len(text.pairs)
    if len(question.requests) == 1:
        return [not text.is_written or recites_target(question, answer) for answer in text.answers]
    choices = zip(question.choice_requests, right_choices(question, gradable), strict=True)
    wanted = [request.args for request, is_right_choice in choices if is_right_choice]
    return right if any(right := [pair in wanted for pair in text.pairs]) else None
