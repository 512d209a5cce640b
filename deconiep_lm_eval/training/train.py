"""`deconiep train`: from settings to a saved generator (paper, Algorithm 1)."""

import dataclasses
import logging
from dataclasses import dataclass
from pathlib import Path

from deconiep_lm_eval.data.items import items_of
from deconiep_lm_eval.harness.catalogue import prepare_prompts, select_tasks
from deconiep_lm_eval.harness.loading import CausalLM, PromptEncoder, model_arguments
from deconiep_lm_eval.perturbation.fingerprint import weights_fingerprint
from deconiep_lm_eval.perturbation.saved import CONFIG, KIND, Provenance, save_generator
from deconiep_lm_eval.settings import TrainSettings
from deconiep_lm_eval.storage import OutputFolder, folder_stamp
from deconiep_lm_eval.training import processes
from deconiep_lm_eval.training.examples import build_examples, choose_items
from deconiep_lm_eval.training.fitting import Fitting
from deconiep_lm_eval.training.loop import resumable
from deconiep_lm_eval.training.next_command import scoring_command
from deconiep_lm_eval.training.recipe import Recipe, recipe_for
from deconiep_lm_eval.training.targets import reference_targets

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TrainResult:
    """What `train` made. The KL figures are means over the held-out items, in nats."""

    generator: Path
    zeta: float
    trained_items: int
    held_out_items: int
    kl_before: float
    kl_after: float
    command: str

    @property
    def learned(self) -> bool:
        """Whether held-out KL fell by a twentieth or more."""
        return self.kl_before - self.kl_after > max(0.05 * self.kl_before, 1e-5)


def train(settings: TrainSettings) -> TrainResult:
    """Train a generator that moves the checkpoint's answers towards the reference's, and save it.

    Both models stay frozen, and only one is in memory at a time. A killed run goes on from its last save
    when it is repeated. Raises `DeconIEPError` on bad input.
    """
    output = OutputFolder(Path(settings.out), CONFIG, KIND, settings.overwrite)
    recipe = recipe_for(settings)
    arguments = model_arguments(settings.model, settings.model_args, settings)
    reference_arguments = model_arguments(settings.reference, settings.reference_args, settings)
    encoder, reference_encoder = PromptEncoder(**arguments), PromptEncoder(**reference_arguments)
    selection = select_tasks(settings, arguments)
    prompt = prepare_prompts(selection.benchmarks, settings, encoder)
    splits = settings.splits or (arguments | selection.metadata).get("splits")
    pool = items_of(selection.benchmarks)
    items = choose_items(pool, splits and Path(splits), selection.names_a_split, recipe.aux_size, settings.seed)
    examples = build_examples(items, prompt, recipe.objective, encoder, reference_encoder)

    stamps = [
        folder_stamp(given.get(key)) for given in (arguments, reference_arguments) for key in ("pretrained", "peft")
    ]
    with resumable(output, [settings.affecting_result(), stamps, examples]):
        vocabulary = min(len(encoder.tokenizer), encoder.config.get_text_config().vocab_size)
        batch_size = settings.items_per_pass or 8
        targets = reference_targets(
            examples, reference_arguments, encoder.max_length, vocabulary, batch_size, output.partial
        )
        held_out = max(2, len(targets) // 10)
        lm = CausalLM(**arguments)
        fitting = Fitting(lm, recipe, settings, targets)
        before = fitting.mean_kl(targets[:held_out])
        log.info(f"Training on {len(targets) - held_out} items. KL on {held_out} held-out items: {before:.4f}.")
        epochs = fitting.fit(targets[held_out:], output.partial / "state.safetensors")
        result = TrainResult(
            generator=Path(settings.out),
            zeta=fitting.perturbation.zeta,
            trained_items=len(targets) - held_out,
            held_out_items=held_out,
            kl_before=before,
            kl_after=fitting.mean_kl(targets[:held_out]),
            command=scoring_command(settings, arguments, selection),
        )
        objective = "+".join(sorted({"choices" if example.over_choices else "tokens" for example in examples}))
        as_run = dataclasses.replace(recipe, epochs=epochs, objective=objective, zeta=result.zeta)
        if processes.is_main():
            trained = [target.item_id for target in targets[held_out:]]
            provenance = _provenance(settings, as_run, result, weights_fingerprint(lm.model), selection.names, trained)
            save_generator(output.result, fitting.perturbation.generator, provenance, result.command)
    return result


def _provenance(
    settings: TrainSettings,
    recipe: Recipe,
    result: TrainResult,
    fingerprint: str,
    tasks: list[str],
    trained: list[str],
) -> Provenance:
    given = settings.affecting_result()
    prompt = ("num_fewshot", "apply_chat_template", "fewshot_as_multiturn", "system_instruction")
    training = {
        **{name: given[name] for name in ("preset", "model_args", "reference_args", "items_per_step")},
        **{name: getattr(recipe, name) for name in ("epochs", "lr", "objective", "kl_direction", "ce_weight")},
        **{name: getattr(result, name) for name in ("held_out_items", "kl_before", "kl_after", "learned")},
    }
    return Provenance(
        zeta=result.zeta,
        checkpoint=settings.model,
        checkpoint_fingerprint=fingerprint,
        reference=settings.reference,
        tasks=tasks,
        prompt={name: given[name] for name in prompt},
        seed=settings.seed,
        training=training,
        trained_items=sorted(trained),
    )
