"""One task of an audit: train if need be, and score it plainly, with the reference, and behind the gate."""

import dataclasses
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from deconiep_lm_eval.data.items import distinct
from deconiep_lm_eval.detection.gate import Gate
from deconiep_lm_eval.detection.own_text import Locator
from deconiep_lm_eval.harness.gated import read_gate
from deconiep_lm_eval.harness.loading import release_memory
from deconiep_lm_eval.harness.model import DeconIEPLM
from deconiep_lm_eval.harness.score_store import ScoreStore
from deconiep_lm_eval.harness.tally import Decision
from deconiep_lm_eval.perturbation.saved import CONFIG, KIND, load_generator
from deconiep_lm_eval.settings import MIN_ITEMS, REFINE_STEPS
from deconiep_lm_eval.storage import OutputFolder
from deconiep_lm_eval.training.job import Job
from deconiep_lm_eval.training.survey import Surveyed, questions_of, readers, survey
from deconiep_lm_eval.training.train import run_job
from deconiep_lm_eval.verdicts.outcomes import Outcome, StoredLM, outcomes
from deconiep_lm_eval.verdicts.statistics import Sample


@dataclass(frozen=True)
class Scoring:
    """`scores` is the folder that keeps the checkpoint's finished work."""

    scores: Path
    limit: int | None = None
    metric: str | None = None
    unsafe: bool = False
    refine_steps: int = REFINE_STEPS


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


def limited(job: Job, limit: int | None) -> Job:
    """With the first `limit` items of each task, as `lm_eval --limit` takes them."""
    rows = _row_numbers(job)
    return dataclasses.replace(job, pool=[i for i, row in zip(job.pool, rows, strict=True) if row < (limit or row + 1)])


def _row_numbers(job: Job) -> list[int]:
    seen, rows = Counter[str](), []
    for item in job.pool:
        rows.append(seen[item.task_name])
        seen[item.task_name] += 1
    return rows


def measure(job: Job, scoring: Scoring) -> Measurement:
    """With the generator at the job's `out`, which is trained first if it is not there."""
    gate, generator = Gate("too few items to look for memorisation"), Path(job.settings.out)
    if len(distinct(job.pool)) >= MIN_ITEMS:
        if not (generator / CONFIG).exists():
            run_job(job, OutputFolder(generator, CONFIG, KIND, overwrite=True), scoring.scores)
            release_memory()
        gate = read_gate(load_generator(str(generator)), str(generator)) or gate

    locate, (checkpoint, reference) = Locator(gate.templates, job.encoder.markers), readers(job, scoring.scores)
    surveyed = survey(questions_of(job, job.pool), locate, checkpoint, reference)
    metric, plain = outcomes(
        StoredLM(checkpoint, locate, job.encoder), job, scoring.limit, scoring.metric, scoring.unsafe
    )
    theirs = outcomes(StoredLM(reference, locate, job.encoder), job, scoring.limit, metric, scoring.unsafe)[1]
    checkpoint.release()
    reference.release()

    decontaminated, decisions = plain, [Decision()] * len(plain)
    if gate.groups and checkpoint.store:
        decontaminated, decisions = _behind_gate(job, scoring, metric, checkpoint.store)
        release_memory()
    return Measurement(metric, gate, surveyed, decisions, plain, decontaminated, theirs)


def _behind_gate(job: Job, scoring: Scoring, metric: str, readings: ScoreStore) -> tuple[list[Outcome], list[Decision]]:
    arguments: dict[str, Any] = {"batch_size": job.settings.items_per_pass or "auto", **job.arguments}
    lm = DeconIEPLM(
        generator=job.settings.out,
        reference=job.settings.reference,
        reference_args=job.reference_arguments,
        refine_steps=scoring.refine_steps,
        **arguments,
    )
    lm._keep_scores(readings)
    found = outcomes(lm, job, scoring.limit, metric, scoring.unsafe)[1]
    keys = zip((item.task_name for item in job.pool), _row_numbers(job), strict=True)
    return found, [lm._tally.decisions[key] for key in keys]
