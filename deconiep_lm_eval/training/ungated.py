"""One generator for every prompt (paper, Algorithm 1)."""

import dataclasses
import logging
from collections.abc import Sequence
from pathlib import Path

from deconiep_lm_eval.harness.loading import CausalLM
from deconiep_lm_eval.perturbation.fingerprint import weights_fingerprint
from deconiep_lm_eval.training.examples import Example
from deconiep_lm_eval.training.fitting import Fitting
from deconiep_lm_eval.training.job import Fitted, Job
from deconiep_lm_eval.training.targets import Target, objective_of, reference_targets

log = logging.getLogger(__name__)


def targets_for(job: Job, examples: Sequence[Example], work: Path) -> list[Target]:
    batch_size = job.settings.items_per_pass or 8
    return reference_targets(
        examples, job.reference_arguments, job.encoder.max_length, job.vocabulary, batch_size, work
    )


def fit_ungated(job: Job, examples: Sequence[Example], work: Path) -> Fitted:
    targets = targets_for(job, examples, work)
    held_out = max(2, len(targets) // 10)
    lm = CausalLM(**job.arguments)
    fitting = Fitting(lm, job.recipe, job.settings, targets)
    before = fitting.mean_kl(targets[:held_out])
    log.info(f"Training on {len(targets) - held_out} items. KL on {held_out} held-out items: {before:.4f}.")
    epochs = fitting.fit(targets[held_out:], work / "state.safetensors")
    zeta = fitting.perturbation.zeta
    return Fitted(
        generator=fitting.perturbation.generator,
        as_run=dataclasses.replace(job.recipe, epochs=epochs, objective=objective_of(targets), zeta=zeta),
        checkpoint_fingerprint=weights_fingerprint(lm.model),
        trained_items=[target.item_id for target in targets[held_out:]],
        held_out_items=held_out,
        kl_before=before,
        kl_after=fitting.mean_kl(targets[:held_out]),
    )
