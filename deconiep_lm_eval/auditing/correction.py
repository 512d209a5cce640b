"""The one step of an audit that needs δ and gradients: train a generator, and answer behind the gate."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lm_eval.utils import set_torch_seed

from deconiep_lm_eval.backends.identity import model_key
from deconiep_lm_eval.backends.item_scoring import Calibration
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.backends.score_store import ScoreStore
from deconiep_lm_eval.config import AuditSettings
from deconiep_lm_eval.decontamination.correction import Correction
from deconiep_lm_eval.decontamination.gated import GatedScoring
from deconiep_lm_eval.decontamination.tally import Decision
from deconiep_lm_eval.decontamination.training.run import TrainingRun
from deconiep_lm_eval.decontamination.training.train import train_unless_saved
from deconiep_lm_eval.harness.benchmark import Benchmark
from deconiep_lm_eval.harness.grading import Responses, responses_to
from deconiep_lm_eval.harness.items import Question
from deconiep_lm_eval.runtime.keys import digest


def corrected_responses(
    benchmark: Benchmark,
    checkpoint: Model,
    reference: Model,
    calibration: Calibration,
    questions: Sequence[Question],
    settings: AuditSettings,
    generator: Path,
) -> tuple[list[Responses], list[Decision]] | None:
    """None if the gate never opens. The generator is saved all the same, for `lm_eval --model deconiep`."""
    run = TrainingRun(settings.for_training(generator), checkpoint, reference, benchmark)
    saved, gate = train_unless_saved(run, calibration), calibration.gate
    if not gate.mixture:
        return None
    set_torch_seed(settings.seed)
    correction = Correction(checkpoint.lm, saved.folds, saved.provenance.zeta, settings.refine_steps)
    scoring, decisions = GatedScoring(gate, checkpoint, reference, correction), [Decision()] * len(questions)
    if store := checkpoint.store:
        models = [model_key(model.arguments) for model in (checkpoint, reference)]
        scoring.memo = ScoreStore(
            store.path.parent, digest([models, saved.fingerprint, gate.record(), settings.refine_steps])
        )

    def respond(kind: str, requests: list[Any]) -> list[Any]:
        answered = scoring.respond(kind, requests)
        for request, (_, decision) in zip(requests, answered, strict=True):
            decisions[request.doc_id] = max(decisions[request.doc_id], decision)
        return [answer for answer, _ in answered]

    return responses_to(questions, respond), decisions
