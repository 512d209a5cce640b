"""One task of an audit, in a straight line: items, readings, evidence, correction."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from lm_eval.utils import set_torch_seed

from deconiep_lm_eval.auditing.statistics import Sample
from deconiep_lm_eval.data.items import Question, distinct
from deconiep_lm_eval.decontamination.tally import Decision
from deconiep_lm_eval.detection.gate import Gate
from deconiep_lm_eval.evaluation.benchmark import Benchmark, choose_items
from deconiep_lm_eval.evaluation.grading import Responses, item_scores, responses_to
from deconiep_lm_eval.evaluation.survey import (
    ITEMS_READ,
    Calibration,
    Surveyed,
    calibrated,
    copies_in,
    survey,
    templates_of,
)
from deconiep_lm_eval.models.model import Model
from deconiep_lm_eval.settings import MIN_ITEMS, AuditSettings


class Outcome(NamedTuple):
    score: float
    answer: str


@dataclass(frozen=True)
class Measurement:
    """Each list has an entry for each row of the benchmark, and `weights` has each row's share of the score."""

    metric: str
    gate: Gate
    surveyed: list[Surveyed]
    decisions: list[Decision]
    plain: list[Outcome]
    decontaminated: list[Outcome]
    reference: list[Outcome]
    weights: np.ndarray

    @cached_property
    def copies(self) -> list[list[int]]:
        return copies_in(self.surveyed)

    @cached_property
    def probabilities(self) -> list[float]:
        return [self.gate.probability(each.observation.evidence) for each in self.surveyed]

    @cached_property
    def sample(self) -> Sample:
        """An item that stands several times weighs as much in the score as they do, and is still one item."""
        rows, firsts = np.concatenate(self.copies), np.cumsum([0, *map(len, self.copies[:-1])])

        def summed(values: Any) -> np.ndarray:
            return np.add.reduceat((self.weights * values)[rows], firsts)

        shares = summed(1)
        scores = ([outcome.score for outcome in own] for own in (self.plain, self.decontaminated, self.reference))
        plain, decontaminated, reference, memorised = (summed(own) / shares for own in (*scores, self.probabilities))
        uncorrected = summed([not decision.reached for decision in self.decisions]) > 0
        return Sample(plain, decontaminated, reference, memorised, uncorrected, shares)


def measure(
    benchmark: Benchmark,
    checkpoint: Model,
    reference: Model,
    settings: AuditSettings,
    generator: Path,
    calibration: Calibration | None = None,
) -> Measurement:
    """With the generator in the folder `generator`, which is trained if it is not there. The gate is set on
    these items, unless a `calibration` has set it."""
    questions, chosen = benchmark.all_questions, benchmark.items
    if can_train := len(distinct(chosen)) >= MIN_ITEMS:
        chosen = choose_items(chosen, None, False, min(ITEMS_READ, len(distinct(chosen))), settings.seed)
    place = {item: place for place, item in enumerate(benchmark.items)}
    templates = calibration.gate.templates if calibration else templates_of([questions[place[item]] for item in chosen])
    set_torch_seed(settings.seed)
    surveyed = survey(questions, templates, checkpoint, reference, settings.confirm_run_unsafe_code)
    calibration = calibration or calibrated([surveyed[place[item]] for item in chosen], templates)
    gate, locate = calibration.gate, checkpoint.locator(calibration.gate)

    def plain_responses(model: Model) -> list[Responses]:
        set_torch_seed(settings.seed)
        return responses_to(questions, partial(model.respond, locate=locate))

    metric, plain = outcomes(questions, plain_responses(checkpoint), settings.metric or benchmark.default_metric())
    by_reference = outcomes(questions, plain_responses(reference), metric)[1]
    # Where δ cannot be applied, a flagged item stays as it is, and counts as uncorrected.
    openings = (gate.decide(each.text, each.observation.evidence) for each in surveyed)
    decontaminated, decisions = plain, [Decision(openness, not openness) for openness in openings]
    if can_train and checkpoint.engine.white_box and reference.engine.white_box:
        from deconiep_lm_eval.auditing.correction import corrected_responses

        if found := corrected_responses(benchmark, checkpoint, reference, calibration, questions, settings, generator):
            decontaminated, decisions = outcomes(questions, found[0], metric)[1], found[1]
    return Measurement(
        metric, gate, surveyed, decisions, plain, decontaminated, by_reference, benchmark.weights(metric)
    )


def outcomes(
    questions: Sequence[Question], responses: Sequence[Responses], metric: str | None
) -> tuple[str, list[Outcome]]:
    metric, scores = item_scores(questions, responses, metric)
    answers = (_answer(*each, metric.startswith("acc_norm,")) for each in zip(questions, responses, strict=True))
    return metric, list(map(Outcome, scores, answers))


def _answer(question: Question, responses: Responses, by_length: bool) -> str:
    first = responses[0][0]
    if isinstance(first, str):
        return first
    if len(choices := question.item.choices()[: len(responses)]) < 2:
        return f"log-likelihood {first[0]:.1f}"
    totals = [samples[0][0] / (len(text) or 1) ** by_length for samples, text in zip(responses, choices, strict=False)]
    return choices[int(np.argmax(totals))]
