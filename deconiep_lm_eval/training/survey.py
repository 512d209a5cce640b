"""Both models' readings of a benchmark's items, with one model in memory at a time."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from deconiep_lm_eval.data.identity import normalised
from deconiep_lm_eval.data.items import Item
from deconiep_lm_eval.detection.calibration import Observation
from deconiep_lm_eval.detection.own_text import Locator, Template
from deconiep_lm_eval.harness.probes import Probe
from deconiep_lm_eval.harness.reader import Reader
from deconiep_lm_eval.harness.score_store import shared_cache
from deconiep_lm_eval.scoring.request import common_prefix
from deconiep_lm_eval.training import processes
from deconiep_lm_eval.training.job import Job

T = TypeVar("T")
R = TypeVar("R")


class Question(NamedTuple):
    item: Item
    requests: list[Any]

    @property
    def kind(self) -> str:
        return str(self.requests[0].request_type)

    @property
    def content(self) -> list[Any]:
        """All that a gate is set from. The document holds the right answer."""
        return [self.item.doc, [request.args for request in self.requests]]


class Surveyed(NamedTuple):
    item: Item
    probe: Probe
    observation: Observation


def questions_of(job: Job, items: Sequence[Item]) -> list[Question]:
    """Shots are drawn in the harness's order, so that scoring finds the reference's readings in the cache."""
    wanted, built = set(items), {}
    job.reseed_shots()
    for item in job.pool:
        if item in wanted:
            built[item] = item.instances(job.prompt)
        elif item.task.config.num_fewshot and len(built) < len(wanted):
            item.instances(job.prompt)
    return [Question(item, built[item]) for item in items]


def templates_of(questions: Sequence[Question]) -> list[Template]:
    by_task = defaultdict(list)
    for question in questions:
        if question.kind != "loglikelihood_rolling":
            by_task[question.item.task].append(question)
    templates = set()
    for task, own in by_task.items():
        prompts = [common_prefix([request.args[0] for request in question.requests]) for question in own]
        texts = [text for question in own if isinstance(text := task.doc_to_text(question.item.doc), str)]
        templates.add(Template.shared_by(texts, prompts, task.config.fewshot_delimiter))
    return sorted(templates)


def readers(job: Job, scores: Path) -> tuple[Reader, Reader]:
    """The checkpoint, whose scores are kept in `scores`, and the reference. Loading either frees the other."""
    batch_size = job.settings.items_per_pass
    checkpoint = Reader.of("The checkpoint", job.arguments, scores, batch_size, lambda: reference.release())
    reference: Reader = Reader.of(
        "The reference", job.reference_arguments, shared_cache(), batch_size, checkpoint.release
    )
    return checkpoint, reference


def survey(questions: Sequence[Question], locate: Locator, checkpoint: Reader, reference: Reader) -> list[Surveyed]:
    generative = [question for question in questions if question.kind == "generate_until"]
    written = _shared_out(checkpoint.drafts, [question.requests[0].args[:2] for question in generative])
    drafts = {question.item: draft for question, draft in zip(generative, written, strict=True)}
    probes = [_probe(question, drafts.get(question.item, ""), locate) for question in questions]
    # Scoring seldom needs the draft. Read beside it, the bare question costs next to nothing.
    bare = [_probe(question, "", locate) for question in generative]
    theirs, own = (_shared_out(reader.read, probes + bare) for reader in (reference, checkpoint))
    surveyed = []
    for question, probe, *readings in zip(questions, probes, own, theirs, strict=False):
        right, known = _right_answer(question, probe)
        observation = Observation(question.item.task_name, probe.answers, readings[0], readings[1], right, known)
        surveyed.append(Surveyed(question.item, probe, observation))
    return surveyed


def _shared_out(stored: Callable[[Sequence[T]], list[R]], work: Sequence[T]) -> list[R]:
    if len(mine := processes.my_share(work)) < len(work):
        stored(mine)
    processes.wait()
    return stored(work)


def _probe(question: Question, draft: str, locate: Locator) -> Probe:
    if question.kind == "loglikelihood":
        return Probe.of([request.args for request in question.requests], locate)
    text = question.requests[0].args[0]
    return Probe.of_draft(text, draft, locate) if question.kind == "generate_until" else Probe.of_text(text)


def _right_answer(question: Question, probe: Probe) -> tuple[int | None, bool]:
    """Which of the probe's answers is right, and whether the task names a right one at all."""
    if question.kind == "loglikelihood":
        gold = question.item.gold_index() if len(question.requests) > 1 else 0
        return (None, False) if gold is None else (probe.pairs.index(question.requests[gold].args), True)
    if question.kind == "loglikelihood_rolling":
        return None, False
    draft, answer = normalised("".join(probe.answers)), normalised(question.item.answer())
    agree = draft and answer and (draft.startswith(answer) or answer.startswith(draft))
    return (0 if agree else None), True
