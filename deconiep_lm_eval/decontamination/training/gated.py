"""A generator for each fold, fitted on the flagged items of the other."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from deconiep_lm_eval.backends.causal_lm import vocabulary_conflict
from deconiep_lm_eval.backends.item_scoring import ScoredItem
from deconiep_lm_eval.config import FOLDS
from deconiep_lm_eval.decontamination.familiarity import Familiarity
from deconiep_lm_eval.decontamination.gate import Gate
from deconiep_lm_eval.decontamination.gating import Calibration
from deconiep_lm_eval.decontamination.guidance import choice_requests, opening_of, with_delta_on_item
from deconiep_lm_eval.decontamination.reference import reference_record
from deconiep_lm_eval.decontamination.refinement import is_met, scales_of
from deconiep_lm_eval.decontamination.training.fitting import Fitting
from deconiep_lm_eval.decontamination.training.run import GATED_EPOCHS, TrainingRun
from deconiep_lm_eval.decontamination.training.targets import Target, build_examples, reference_targets

log = logging.getLogger(__name__)

# The guide does most of the work, so more items buy little.
_FEWEST_PER_FOLD, _MOST_PER_FOLD = 24, 96
# So training costs about half of one plain run of the benchmark.
_ITEMS_PER_EXAMPLE, _EXAMPLES_PER_HELD_OUT = 16, 4
# Scoring rounds how far the gate opens, so that no answer depends on the batch. A training example need not.
_DIGITS = 20
# A score depends on which choice wins, so the target is nearly that one alone.
_SHARPNESS = 4


def fit_gated(run: TrainingRun, calibration: Calibration, work: Path) -> tuple[Fitting, dict[str, Any]]:
    """The trained generators, and the gate as their config stores it."""
    gate, scored = calibration
    flagged = [each for each in scored if gate.decide(Familiarity.observed(each.observation), _DIGITS)]
    log.info(f"Of {len(scored)} items, {len(flagged)} are flagged: {gate.finding}.")

    examples = [each for each in flagged if not _needs_no_delta(gate, each)]
    size = _fold_size(len(scored))
    folds = [[each for each in examples if each.text.fold == fold][:size] for fold in range(FOLDS)]
    targets = _targets(run, gate, [each for fold in folds for each in fold], work)
    by_fold = [[targets[each.item.id] for each in fold if each.item.id in targets] for fold in folds]

    fitting = Fitting(run, list(targets.values()))
    for fold, held_out in enumerate(by_fold):
        others = [target for other, some in enumerate(by_fold) if other != fold for target in some]
        fitting.add_fold(others, held_out[: size // _EXAMPLES_PER_HELD_OUT], work / f"state-{fold}.safetensors")
    counts = {"items_read": len(scored), "items_flagged": len(flagged), "trained_by_fold": fitting.trained}
    return fitting, gate.record() | counts | reference_record(run.reference.arguments)


def _fold_size(items: int) -> int:
    return min(max(_FEWEST_PER_FOLD, items // _ITEMS_PER_EXAMPLE), _MOST_PER_FOLD)


def most_examples(items: int) -> int:
    """The most training examples over all folds and epochs, by default."""
    return FOLDS * GATED_EPOCHS * _fold_size(items)


def _totals(gate: Gate, each: ScoredItem) -> list[float]:
    seen = each.observation
    return gate.target(gate.decide(Familiarity.observed(seen), _DIGITS), seen.checkpoint.totals, seen.baseline.totals)


def _needs_no_delta(gate: Gate, each: ScoredItem) -> bool:
    totals = each.observation.checkpoint.totals
    return len(each.text.pairs) > 1 and is_met(totals, _totals(gate, each), each.text.answers)


def _targets(run: TrainingRun, gate: Gate, chosen: Sequence[ScoredItem], work: Path) -> dict[str, Target]:
    """Each item's training target, by its id: the goal of refinement, or else the reference's token distributions."""
    targets = {}
    if run.recipe.objective != "tokens":
        targets = {each.item.id: _choice_target(run, gate, each) for each in chosen if len(each.text.pairs) > 1}
        targets |= _text_targets(run, [each for each in chosen if each.text.is_written])
    others = [each for each in chosen if each.item.id not in targets]
    return targets | (_token_targets(run, others, work) if others else {})


def _choice_target(run: TrainingRun, gate: Gate, each: ScoredItem) -> Target:
    totals, scales = _totals(gate, each), scales_of(each.text.answers)
    log_probs = (_SHARPNESS * torch.tensor(totals) * scales).log_softmax(1)
    return Target(each.item.id, choice_requests(run.checkpoint.encoder, each.text, totals), log_probs, None, scales)


def _text_targets(run: TrainingRun, written: Sequence[ScoredItem]) -> dict[str, Target]:
    asked = [each.question.requests[0].args[:2] for each in written]
    targets = {}
    for each, draft in zip(written, run.reference.drafts(asked), strict=True):
        requests = opening_of(run.checkpoint.encoder, each.text, each.question.requests[0].args[1], draft).requests
        tokens = torch.tensor(requests[0].targets)[:, None]
        targets[each.item.id] = Target(each.item.id, requests, torch.zeros(tokens.shape), tokens)
    return targets


def _token_targets(run: TrainingRun, flagged: Sequence[ScoredItem], work: Path) -> dict[str, Target]:
    conflict: str | None = "the reference's engine gives no figures over the vocabulary"
    if run.reference.engine.white_box:
        conflict = vocabulary_conflict(run.checkpoint.encoder, run.reference.encoder, {0})
    if conflict:
        log.warning(f"No generator is trained on items without choices, because {conflict}. Their δ starts from zero.")
        return {}
    examples = build_examples(run, [each.item for each in flagged], "tokens")
    targets = {}
    for each, example, target in zip(flagged, examples, reference_targets(run, examples, work), strict=True):
        if not example.rolling:
            requests = with_delta_on_item(run.checkpoint.encoder, each.text, target.requests)
            target = dataclasses.replace(target, requests=requests)
        targets[each.item.id] = target
    return targets
