"""`deconiep train`: from settings to a saved generator."""

from dataclasses import dataclass
from functools import partial
from pathlib import Path

from deconiep_lm_eval.perturbation.saved import CONFIG, KIND, Provenance, save_generator
from deconiep_lm_eval.settings import TrainSettings
from deconiep_lm_eval.storage import OutputFolder
from deconiep_lm_eval.training import processes
from deconiep_lm_eval.training.examples import build_examples
from deconiep_lm_eval.training.gated import check_objective, fit_gated
from deconiep_lm_eval.training.job import Fitted, Job
from deconiep_lm_eval.training.loop import resumable
from deconiep_lm_eval.training.next_command import scoring_command
from deconiep_lm_eval.training.survey import questions_of
from deconiep_lm_eval.training.ungated import fit_ungated


@dataclass(frozen=True)
class TrainResult:
    """What `train` made. The KL figures are means over the held-out items, in nats.

    `finding` says what the gate found in the items that it read. It is None under `gate="off"`.
    """

    generator: Path
    zeta: float
    trained_items: int
    held_out_items: int
    kl_before: float
    kl_after: float
    command: str
    finding: str | None = None
    items_read: int = 0
    items_flagged: int = 0

    @property
    def learned(self) -> bool:
        """Whether held-out KL fell by a twentieth or more."""
        return self.kl_before - self.kl_after > max(0.05 * self.kl_before, 1e-5)


def train(settings: TrainSettings) -> TrainResult:
    """Set a gate that knows memorised items, train a generator that undoes their gain, and save both.

    Both models stay frozen, and only one is in memory at a time. A killed run goes on from its last save
    when it is repeated. Raises `DeconIEPError` on bad input.
    """
    output = OutputFolder(Path(settings.out), CONFIG, KIND, settings.overwrite)
    return run_job(Job.of(settings), output, output.partial)


def run_job(job: Job, output: OutputFolder, scores: Path) -> TrainResult:
    """`scores` is the folder for the checkpoint's readings."""
    items = job.chosen_items()
    data: object
    if job.recipe.gated:
        questions = questions_of(job, items)
        check_objective(job, questions)
        data = [question.content for question in questions]
        fit = partial(fit_gated, job, questions, output.partial, scores)
    else:
        data = examples = build_examples(items, job.prompt, job.recipe.objective, job.encoder, job.reference_encoder)
        fit = partial(fit_ungated, job, examples, output.partial)
    with resumable(output, job.identity(data)):
        fitted = fit()
        result = TrainResult(
            generator=Path(job.settings.out),
            zeta=fitted.as_run.zeta or 0.0,
            trained_items=len(fitted.trained_items),
            held_out_items=fitted.held_out_items,
            kl_before=fitted.kl_before,
            kl_after=fitted.kl_after,
            command=scoring_command(job.settings, job.arguments, job.selection),
            **{name: fitted.gate[name] for name in ("finding", "items_read", "items_flagged") if fitted.gate},
        )
        if processes.is_main():
            save_generator(output.result, fitted.generator, _provenance(job, fitted, result), result.command)
    return result


def _provenance(job: Job, fitted: Fitted, result: TrainResult) -> Provenance:
    given = job.settings.affecting_result()
    prompt = ("num_fewshot", "apply_chat_template", "fewshot_as_multiturn", "system_instruction")
    training = {
        **{name: given[name] for name in ("preset", "model_args", "reference_args", "items_per_step")},
        **{name: getattr(fitted.as_run, name) for name in ("epochs", "lr", "objective", "kl_direction", "ce_weight")},
        **{name: getattr(result, name) for name in ("held_out_items", "kl_before", "kl_after", "learned")},
    }
    return Provenance(
        zeta=result.zeta,
        checkpoint=job.settings.model,
        checkpoint_fingerprint=fitted.checkpoint_fingerprint,
        reference=job.settings.reference,
        tasks=job.selection.names,
        prompt={name: given[name] for name in prompt},
        seed=job.settings.seed,
        training=training,
        trained_items=sorted(fitted.trained_items),
        gate=fitted.gate,
    )
