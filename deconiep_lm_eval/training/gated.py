"""Setting the gate, and fitting a generator for each fold on the flagged items of the other."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from deconiep_lm_eval.detection.calibration import calibrate
from deconiep_lm_eval.detection.gate import Gate
from deconiep_lm_eval.detection.own_text import Locator
from deconiep_lm_eval.harness.probes import own_tokens, steered_requests
from deconiep_lm_eval.harness.reference import reference_record
from deconiep_lm_eval.perturbation.fingerprint import weights_fingerprint
from deconiep_lm_eval.perturbation.saved import FOLDS
from deconiep_lm_eval.scoring.steering import with_own_tokens
from deconiep_lm_eval.training.examples import build_examples, vocabulary_conflict
from deconiep_lm_eval.training.fitting import Fitting
from deconiep_lm_eval.training.job import Fitted, Job
from deconiep_lm_eval.training.survey import Question, Surveyed, readers, survey, templates_of
from deconiep_lm_eval.training.targets import Target, objective_of
from deconiep_lm_eval.training.ungated import targets_for

log = logging.getLogger(__name__)

# The generator only gives refinement its start, so more items and passes buy little.
_ITEMS_PER_FOLD, _HELD_OUT_PER_FOLD, _EPOCHS = 96, 16, 2


def check_objective(job: Job, questions: Sequence[Question]) -> None:
    """Refuse now, not after both models have read every item, an objective that a task cannot have."""
    if job.recipe.objective:
        samples = list({question.item.task_name: question.item for question in questions}.values())
        build_examples(samples, job.prompt, job.recipe.objective, job.encoder, job.reference_encoder)


def fit_gated(job: Job, questions: Sequence[Question], work: Path, scores: Path) -> Fitted:
    templates = templates_of(questions)
    checkpoint, reference = readers(job, scores)
    surveyed = survey(questions, Locator(templates, job.encoder.markers), checkpoint, reference)
    gate = dataclasses.replace(calibrate([each.observation for each in surveyed]), templates=templates)
    flagged = [each for each in surveyed if gate.openness(each.observation.evidence) > 0]
    log.info(f"Of {len(surveyed)} items, {len(flagged)} are flagged: {gate.finding}.")

    folds = [[each for each in flagged if each.probe.fold == fold][:_ITEMS_PER_FOLD] for fold in range(FOLDS)]
    chosen = [each for fold in folds for each in fold]
    targets = {each.item.id: _choice_target(job, gate, each) for each in chosen if _over_choices(job, each)}
    if others := [each for each in chosen if each.item.id not in targets]:
        checkpoint.release()
        reference.release()
        targets |= _token_targets(job, others, work)
    by_fold = [[targets[each.item.id] for each in fold if each.item.id in targets] for fold in folds]

    lm = checkpoint.loaded()[0]
    recipe = dataclasses.replace(job.recipe, epochs=job.recipe.epochs or _EPOCHS)
    fitting = Fitting(lm, recipe, job.settings, list(targets.values()))
    generators, trained, kl, held_out = nn.ModuleList(), [], torch.zeros(2), 0
    for fold, own in enumerate(by_fold):
        lessons = [target for other, some in enumerate(by_fold) if other != fold for target in some]
        trial = own[:_HELD_OUT_PER_FOLD]
        fitting.restart()
        before = fitting.mean_kl(trial)
        if lessons:
            fitting.fit(lessons, work / f"state-{fold}.safetensors")
        kl += len(trial) * torch.tensor([before, fitting.mean_kl(trial)])
        held_out += len(trial)
        generators.append(fitting.perturbation.generator)
        trained.append(sorted(target.item_id for target in lessons))

    objective = objective_of(list(targets.values()))
    counts = {"items_read": len(surveyed), "items_flagged": len(flagged), "trained_by_fold": trained}
    return Fitted(
        generator=generators,
        as_run=dataclasses.replace(recipe, objective=objective, zeta=fitting.perturbation.zeta),
        checkpoint_fingerprint=weights_fingerprint(lm.model),
        trained_items=sorted({id_ for ids in trained for id_ in ids}),
        held_out_items=held_out,
        kl_before=float(kl[0]) / max(1, held_out),
        kl_after=float(kl[1]) / max(1, held_out),
        gate=gate.record() | counts | reference_record(job.reference_arguments),
    )


def _over_choices(job: Job, each: Surveyed) -> bool:
    return len(each.probe.pairs) > 1 and job.recipe.objective != "tokens"


def _choice_target(job: Job, gate: Gate, each: Surveyed) -> Target:
    seen = each.observation
    totals = gate.target(gate.openness(seen.evidence), seen.checkpoint.totals, seen.reference.totals)
    return Target(each.item.id, steered_requests(job.encoder, each.probe), torch.tensor(totals).log_softmax(0), None)


def _token_targets(job: Job, flagged: Sequence[Surveyed], work: Path) -> dict[str, Target]:
    if conflict := vocabulary_conflict(job.encoder, job.reference_encoder, {0}):
        log.warning(f"No generator is trained on items without choices, because {conflict}. Their δ starts from zero.")
        return {}
    job.reseed_shots()
    examples = build_examples([each.item for each in flagged], job.prompt, "tokens", job.encoder, job.reference_encoder)
    targets = {}
    for each, example, target in zip(flagged, examples, targets_for(job, examples, work), strict=True):
        if not example.rolling:
            own = own_tokens(job.encoder, each.probe, job.encoder.tok_encode(each.probe.prompt))
            target = dataclasses.replace(target, requests=with_own_tokens(target.requests, own))
        targets[each.item.id] = target
    return targets
