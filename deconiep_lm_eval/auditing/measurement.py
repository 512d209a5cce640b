"""One task of an audit, in a straight line: items, readings, evidence, correction."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from lm_eval.utils import set_torch_seed

from deconiep_lm_eval.auditing.statistics import Sample
from deconiep_lm_eval.data.items import Question, distinct
from deconiep_lm_eval.decontamination.tally import Decision
from deconiep_lm_eval.detection.gate import Gate
from deconiep_lm_eval.evaluation.benchmark import Benchmark, choose_items
from deconiep_lm_eval.evaluation.grading import Responses, item_scores, responses_to
from deconiep_lm_eval.evaluation.survey import ITEMS_READ, Calibration, Surveyed, set_gate, survey
from deconiep_lm_eval.models.model import Model
from deconiep_lm_eval.settings import MIN_ITEMS, AuditSettings

_TOO_FEW = Gate("too few items to look for memorisation")


class Outcome(NamedTuple):
    score: float
    answer: str


@dataclass(frozen=True)
class Measurement:
    """Each list has an entry for each item."""

    metric: str
    gate: Gate
    surveyed: list[Surveyed]
    decisions: list[Decision]
    plain: list[Outcome]
    decontaminated: list[Outcome]
    reference: list[Outcome]

    @property
    def sample(self) -> Sample:
        scores = ([outcome.score for outcome in own] for own in (self.plain, self.decontaminated, self.reference))
        probability = [self.gate.probability(each.observation.evidence) for each in self.surveyed]
        return Sample(*map(np.array, (*scores, probability, [not decision.reached for decision in self.decisions])))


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
    questions = benchmark.questions()
    if not calibration and (size := min(ITEMS_READ, len(distinct(benchmark.items)))) >= MIN_ITEMS:
        by_item = {question.item: question for question in questions}
        chosen = choose_items(benchmark.items, None, False, size, settings.seed)
        calibration = set_gate([by_item[item] for item in chosen], checkpoint, reference)
    gate = calibration.gate if calibration else _TOO_FEW
    locate = checkpoint.locator(gate.templates)
    surveyed = survey(questions, locate, checkpoint, reference)

    def plain_responses(model: Model) -> list[Responses]:
        set_torch_seed(settings.seed)
        return responses_to(questions, partial(model.respond, locate=locate))

    metric, plain = outcomes(questions, plain_responses(checkpoint), settings.metric)
    by_reference = outcomes(questions, plain_responses(reference), metric)[1]
    # Where δ cannot be applied, a flagged item stays as it is, and counts as uncorrected.
    openings = (gate.decide(each.text, each.observation.evidence) for each in surveyed)
    decontaminated, decisions = plain, [Decision(openness, not openness) for openness in openings]
    if calibration and checkpoint.engine.white_box and reference.engine.white_box:
        from deconiep_lm_eval.auditing.correction import corrected_responses

        if found := corrected_responses(benchmark, checkpoint, reference, calibration, questions, settings, generator):
            decontaminated, decisions = outcomes(questions, found[0], metric)[1], found[1]
    return Measurement(metric, gate, surveyed, decisions, plain, decontaminated, by_reference)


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
