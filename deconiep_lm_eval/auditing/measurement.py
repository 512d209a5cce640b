"""One task of an audit, in a straight line: items, readings, evidence, estimates, correction."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lm_eval.utils import set_torch_seed

from deconiep_lm_eval.backends.item_scoring import (
    ITEMS_READ,
    Asked,
    Calibration,
    ScoredItem,
    copies_in,
    once_each,
    survey,
    templates_of,
)
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.config import MIN_ITEMS, AuditSettings
from deconiep_lm_eval.decontamination.tally import Decision
from deconiep_lm_eval.harness.benchmark import Benchmark, choose_items
from deconiep_lm_eval.harness.controls import Controls
from deconiep_lm_eval.harness.grading import Responses, item_metrics, item_scores, responses_to
from deconiep_lm_eval.harness.item_spans import Template
from deconiep_lm_eval.harness.items import Item, Question, distinct
from deconiep_lm_eval.stats.gate import Gate
from deconiep_lm_eval.stats.inflation import InflationEstimator
from deconiep_lm_eval.stats.memorisation import MemorisationTests
from deconiep_lm_eval.stats.scores import Scores


class GradedAnswer(NamedTuple):
    score: float
    answer: str


@dataclass(frozen=True)
class Measurement:
    """Each list has an entry for each row of the benchmark, and `weights` has each row's share of the score."""

    metric: str
    tests: MemorisationTests
    gate: Gate
    surveyed: list[ScoredItem]
    plain: list[GradedAnswer]
    reference: list[GradedAnswer] | None
    weights: np.ndarray
    controls: str | None
    control_scores: Scores
    decisions: list[Decision]
    responses: list[Responses]
    """The checkpoint's plain ones."""
    decontaminated: list[GradedAnswer] | None = None
    """None where δ cannot be applied."""

    @cached_property
    def copies(self) -> list[list[int]]:
        return copies_in(self.surveyed)

    @cached_property
    def doc_ids(self) -> list[int]:
        """Each row's place in its task, as the harness numbers it."""
        numbers: dict[Any, Iterator[int]] = defaultdict(count)
        return [next(numbers[each.item.task]) for each in self.surveyed]

    def of_each_item(self, outcomes: Sequence[GradedAnswer] | None) -> np.ndarray:
        """An item that stands several times weighs as much in the score as they do, and is still one item."""
        return self._summed([outcome.score for outcome in outcomes] if outcomes else 0) / self._summed(1)

    def assessed(self, trust_reference: bool = False) -> InflationEstimator:
        scores = Scores(self.of_each_item(self.plain), self.of_each_item(self.reference), self._summed(1))
        return InflationEstimator(self.tests, self.gate, scores, self.control_scores, trust_reference)

    def _summed(self, values: Any) -> np.ndarray:
        rows, firsts = np.concatenate(self.copies), np.cumsum([0, *map(len, self.copies[:-1])])
        return np.add.reduceat((self.weights * values)[rows], firsts)


def _training_items(benchmark: Benchmark, seed: int) -> list[Item]:
    """Those that `train` would read, or none if they are too few."""
    size = min(ITEMS_READ, len(distinct(benchmark.items)))
    return choose_items(benchmark.items, None, False, size, seed) if size >= MIN_ITEMS else []


def templates_for(benchmark: Benchmark, controls: Controls, seed: int) -> list[Template]:
    asked = {question.item: question for question in benchmark.all_questions}
    chosen = [asked[item] for item in _training_items(benchmark, seed)] or benchmark.all_questions
    return templates_of(chosen, controls.questions)


def draft_targets(measured: Measurement, reference: Model) -> None:
    """Put into the reference's store what δ will aim at, before the checkpoint takes its place."""
    flagged = (each for each, decision in zip(measured.surveyed, measured.decisions, strict=True) if decision.openness)
    reference.drafts([(each.text.prompt, each.options) for each in flagged if each.text.is_written])


def measure(
    benchmark: Benchmark,
    controls: Controls,
    checkpoint: Model,
    reference: Model | None,
    settings: AuditSettings,
    audited: int = 1,
    gate: Gate | None = None,
    asked: Asked | None = None,
) -> Measurement:
    """From plain readings alone. The gate is set on these items, unless one is given."""
    questions = benchmark.all_questions
    if not asked:
        templates = gate.templates if gate else templates_for(benchmark, controls, settings.seed)
        asked = Asked.of(questions, controls.questions, templates, checkpoint)
    set_torch_seed(settings.seed)
    found = survey(asked, checkpoint, reference, settings.confirm_run_unsafe_code)
    tests = found.tests(audited)
    gate = gate or found.gate(tests)
    of_item = {question.item: question for question in controls.questions}
    unscored, locate = [of_item[each.item] for each in found.controls], checkpoint.locator(gate)

    def responses(model: Model, some: Sequence[Question]) -> list[Responses]:
        return responses_to(some, partial(model.respond, locate=locate))

    own = responses(checkpoint, questions)
    metric, plain = outcomes(questions, own, settings.metric or benchmark.default_metric())
    of_controls = _control_scores(unscored, responses(checkpoint, unscored), metric, benchmark)
    by_reference, references_controls = None, 0 * of_controls
    if reference:
        by_reference = outcomes(questions, responses(reference, questions), metric)[1]
        references_controls = _control_scores(unscored, responses(reference, unscored), metric, benchmark)
    return Measurement(
        metric,
        tests,
        gate,
        found.rows,
        plain,
        by_reference,
        benchmark.weights(metric),
        controls.source,
        Scores.alike(of_controls, references_controls),
        [Decision(gate.decide(each.text, each.observation.familiarity)) for each in found.rows],
        own,
    )


def _control_scores(
    controls: Sequence[Question], responses: Sequence[Responses], metric: str, benchmark: Benchmark
) -> np.ndarray:
    """Those of another task have filters of their own, and may lack the metric."""
    if not controls:
        return np.zeros(0)
    task, name = controls[0].item.task, metric.partition(",")[0]
    own = metric if task in benchmark.tasks else name if name in item_metrics(task) else None
    return np.array(item_scores(controls, responses, own)[1])


def corrected(
    measured: Measurement,
    benchmark: Benchmark,
    checkpoint: Model,
    reference: Model | None,
    settings: AuditSettings,
    generator: Path,
) -> Measurement:
    """With the generator in the folder `generator`, which is trained if it is not there."""
    if not (reference and checkpoint.engine.white_box):
        return measured
    if chosen := _training_items(benchmark, settings.seed):
        from deconiep_lm_eval.auditing.correction import corrected_responses

        surveyed, questions = {each.item: each for each in measured.surveyed}, benchmark.all_questions
        calibration = Calibration(measured.gate, once_each([surveyed[item] for item in chosen]))
        if found := corrected_responses(benchmark, checkpoint, reference, calibration, questions, settings, generator):
            answers = outcomes(questions, found[0], measured.metric)[1]
            return dataclasses.replace(measured, decontaminated=answers, decisions=found[1])
    return dataclasses.replace(measured, decontaminated=measured.plain)


def outcomes(
    questions: Sequence[Question], responses: Sequence[Responses], metric: str | None
) -> tuple[str, list[GradedAnswer]]:
    metric, scores = item_scores(questions, responses, metric)
    answers = (_answer(*each, metric.startswith("acc_norm,")) for each in zip(questions, responses, strict=True))
    return metric, list(map(GradedAnswer, scores, answers))


def _answer(question: Question, responses: Responses, by_length: bool) -> str:
    first = responses[0][0]
    if isinstance(first, str):
        return first
    if len(choices := question.item.choices()[: len(responses)]) < 2:
        return f"log-likelihood {first[0]:.1f}"
    totals = [samples[0][0] / (len(text) or 1) ** by_length for samples, text in zip(responses, choices, strict=False)]
    return choices[int(np.argmax(totals))]
