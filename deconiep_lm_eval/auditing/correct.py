"""The `correct` step: train a generator for each task, and answer its flagged items under δ."""

import dataclasses
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.utils import set_torch_seed

from deconiep_lm_eval.auditing.collect import Collected, GradedAnswer, GradedRows, graded_answers
from deconiep_lm_eval.auditing.placebo import Placebo, placebo_rows
from deconiep_lm_eval.auditing.plan import AuditPlan, AuditTask
from deconiep_lm_eval.auditing.workload import expect_correction
from deconiep_lm_eval.backends.identity import model_key
from deconiep_lm_eval.backends.item_scoring import ScoredItem, once_each
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.backends.score_store import ScoreStore
from deconiep_lm_eval.decontamination.calibration import calibrate
from deconiep_lm_eval.decontamination.corrector import Corrector
from deconiep_lm_eval.decontamination.familiarity import Familiarity
from deconiep_lm_eval.decontamination.gating import Calibration, GatedItem, SavedGate
from deconiep_lm_eval.decontamination.tally import Decision
from deconiep_lm_eval.decontamination.training.run import TrainingRun
from deconiep_lm_eval.decontamination.training.train import train_unless_saved
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.runtime.progress import RunProgress
from deconiep_lm_eval.runtime.storage import file_name
from deconiep_lm_eval.stats.evidence import Evidence


class Correction(NamedTuple):
    """What the gate and δ did with each row of a task. `answers` are None where the checkpoint can take no δ."""

    decisions: list[Decision]
    answers: list[GradedAnswer] | None = None
    generator: str | None = None
    """Its folder in the plan's `work`."""
    placebo: Placebo | None = None


def correct(
    plan: AuditPlan, collected: Sequence[Collected], evidence: Sequence[Evidence], progress: RunProgress
) -> Iterator[Correction]:
    """Each task's correction, as soon as it is finished."""
    is_a_copy = any(not found.tests.has_reference for found in evidence)  # δ towards a near-copy would change nothing.
    if not (plan.reference and plan.checkpoint.engine.white_box) or is_a_copy:
        yield from (Correction([Decision()] * len(scored.rows)) for scored in collected)
        return
    gates, placebos = [calibrate(found.tests) for found in evidence], []
    # The reference drafts the targets of all tasks first, so that it need not load again between them.
    for task, scored, found, gate in zip(plan.in_turn(progress), collected, evidence, gates, strict=True):
        openings = [gate.decide(Familiarity.observed(row.observation)) for row in scored.rows]
        placebos.append(unseen := placebo_rows(scored, found, openings) if found.judgement.is_measured_leak else None)
        rows = [*compress(scored.rows, openings), *(unseen.rows if unseen else ())]
        plan.reference.drafts([row.question.requests[0].args[:2] for row in rows if row.text.is_written])
        expect_correction(task, len(rows), progress)
    steps = zip(plan.in_turn(progress), collected, evidence, gates, placebos, strict=True)
    for task, scored, found, gate, unseen in steps:
        if not task.training_items:
            yield Correction([Decision()] * len(scored.rows), scored.plain)
            continue
        saved = SavedGate.of(gate, found.tests.findings, len(scored.scores.items), task.texts)
        folder, corrector = _trained(task, scored, saved, plan.reference, plan.work)
        correction, placebo = corrected_by(corrector, scored.graded), None
        if unseen and (forced := corrected_by(corrector, unseen, is_forced=True).answers):
            opened_share = scored.copies.weights @ [decision.openness for decision in correction.decisions]
            placebo = Placebo.of(unseen, forced, float(opened_share))
        yield correction._replace(generator=folder, placebo=placebo)


def _trained(
    task: AuditTask, collected: Collected, gate: SavedGate, reference: Model, work: Path
) -> tuple[str, Corrector]:
    """The folder of the task's generator, and its corrector. One that changes nothing is saved too, for `lm_eval`."""
    settings, checkpoint = task.settings, task.checkpoint
    models = [model_key(model.arguments) for model in (checkpoint, reference)]
    numbers = dataclasses.replace(gate, finding="").record()  # A reworded sentence must not mean training again.
    # The name holds all that decides the generator, so that a changed model or task never meets a stale one.
    key = digest([models, settings.for_training(work).affecting_result(), task.benchmark.key, numbers])
    folder = f"generators/{file_name(Path(settings.tasks).stem)}-{key[:8]}"
    by_item = {row.item: row for row in collected.rows}
    run = TrainingRun(settings.for_training(work / folder), checkpoint, reference, task.benchmark)
    saved = train_unless_saved(run, Calibration(gate, once_each([by_item[item] for item in task.training_items])))
    corrector = Corrector(saved, checkpoint, lambda: reference, refine_steps=settings.refine_steps)
    if checkpoint.store:  # So that a killed run goes on.
        key = digest([models, saved.fingerprint, numbers, settings.refine_steps])
        corrector.memo = ScoreStore(checkpoint.store.path.parent, key)
    set_torch_seed(settings.seed)
    return folder, corrector


def corrected_by(corrector: Corrector, graded: GradedRows, is_forced: bool = False) -> Correction:
    """The answers under δ. A row that the gate does not open on keeps its plain one, unless δ `is_forced` on all."""
    rows, decisions = graded.rows, [Decision()] * len(graded.rows)
    if not corrector.opens:
        return Correction(decisions, graded.plain)
    samples = defaultdict(list)

    def note(row: int, request: Any, response: Any, decision: Decision) -> None:
        samples[id(request)].append(response)
        decisions[row] = max(decisions[row], decision)

    flagged, further = {}, defaultdict(list)
    familiarities = [Familiarity.observed(row.observation) for row in rows]
    openings = [float(each.has_text) for each in familiarities] if is_forced else corrector.gate.openings(familiarities)
    for at, openness in enumerate(openings):
        requests, others = _requests_of(rows[at])
        if openness:
            observation = rows[at].observation
            flagged[at] = GatedItem(requests, rows[at].text, openness, observation.checkpoint, observation.baseline)
        for request in others:
            further[request.request_type].append((at, request))
    for (at, item), (responses, decision) in zip(flagged.items(), corrector.correct([*flagged.values()]), strict=True):
        for request, response in zip(item.requests, responses, strict=True):
            note(at, request, response, decision)
    for kind, asked in further.items():
        for (at, request), answered in zip(asked, corrector.respond(kind, [each for _, each in asked]), strict=True):
            note(at, request, *answered)
    corrected = [
        [samples.get(id(request), plain) for request, plain in zip(row.question.requests, responses, strict=True)]
        for row, responses in zip(rows, graded.responses, strict=True)
    ]
    return Correction(decisions, graded_answers([row.question for row in rows], corrected, graded.metric)[1])


def _requests_of(row: ScoredItem) -> tuple[list[Any], list[Any]]:
    """The requests that the row's text stands for, and any others with a prompt, each repeated for its samples.

    A task that is a class may ask in two ways, as SQuAD 2 does. The gate has not seen those others yet.
    """
    requests = [request for request in row.question.requests for _ in range(request.repeats or 1)]
    choices = () if row.text.is_written else row.text.pairs
    scored = [request for request in requests if request is requests[0] or request.args in choices]
    return scored, [request for request in requests if request.args[0] and all(request is not s for s in scored)]
