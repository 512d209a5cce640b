"""Fitting a generator to one checkpoint (paper, Algorithm 1)."""

import dataclasses
import logging
import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from deconiep_lm_eval.data.items import items_of
from deconiep_lm_eval.harness.catalogue import prepare_prompts, select_tasks
from deconiep_lm_eval.harness.loading import CausalLM, PromptEncoder, model_arguments
from deconiep_lm_eval.perturbation.embedding import Perturbation, sample_embeddings
from deconiep_lm_eval.perturbation.fingerprint import weights_fingerprint
from deconiep_lm_eval.perturbation.generator import Architecture, Generator
from deconiep_lm_eval.perturbation.saved import CONFIG, KIND, Provenance, save_generator
from deconiep_lm_eval.scoring.scorer import Scorer
from deconiep_lm_eval.settings import TrainSettings
from deconiep_lm_eval.storage import OutputFolder, folder_stamp
from deconiep_lm_eval.training import processes
from deconiep_lm_eval.training.examples import build_examples, choose_items
from deconiep_lm_eval.training.loop import DivergedError, Run, fit, resumable
from deconiep_lm_eval.training.memory import checkpoint_layers, in_passes, pass_budget
from deconiep_lm_eval.training.next_command import scoring_command
from deconiep_lm_eval.training.objective import summed_terms
from deconiep_lm_eval.training.recipe import RELATIVE_ZETA, Recipe, recipe_for
from deconiep_lm_eval.training.targets import Target, reference_targets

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
        fitting = _Fitting(lm, recipe, settings, targets)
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


class _Fitting:
    """A new generator in front of the frozen checkpoint."""

    def __init__(self, lm: CausalLM, recipe: Recipe, settings: TrainSettings, targets: Sequence[Target]) -> None:
        self._recipe, self._settings = recipe, settings
        model = lm.model.requires_grad_(False)
        embeddings = sample_embeddings(model)
        width = embeddings.shape[-1]
        zeta = recipe.zeta
        if zeta is None:
            zeta = float(f"{RELATIVE_ZETA * embeddings.square().mean().sqrt():.3g}")
        torch.manual_seed(settings.seed)
        generator = Generator(Architecture.sized(width, recipe.width or width, recipe.layers, recipe.dropout))
        self.perturbation = Perturbation(generator.to(embeddings.device).eval(), zeta)
        if settings.gradient_checkpointing:
            checkpoint_layers(model)
        self._scorer = Scorer(model, self.perturbation, lm.mixed_precision_dtype)
        self._scorer.verify([request for target in targets for request in target.requests], pass_budget(self._scorer))

    def _terms(self, targets: Sequence[Target]) -> Iterator[Tensor]:
        """This process's parts of the mean KL and cross-entropy."""
        mine = processes.my_share(targets)
        for group in in_passes(mine, lambda target: target.requests, self._scorer, self._settings.items_per_pass):
            yield summed_terms(self._scorer, group, self._recipe.kl_direction) / len(targets)

    @torch.no_grad()
    def mean_kl(self, targets: Sequence[Target]) -> float:
        total = sum(self._terms(targets), torch.zeros(2, device=self._scorer.forward.device))
        kl = float(processes.sum_in_place(total)[0])
        if not math.isfinite(kl):
            raise DivergedError(
                "The loss on held-out items is NaN or infinite, so nothing was saved. Check the checkpoint's "
                "weights, lower --lr, or use dtype=bfloat16 or float32 in place of float16."
            )
        return max(kl, 0.0)

    def fit(self, targets: Sequence[Target], state: Path) -> int:
        """Returns the number of epochs."""
        settings, generator = self._settings, self.perturbation.generator
        size, shuffler = settings.items_per_step, random.Random(settings.seed)
        epochs = self._recipe.epochs_for(math.ceil(len(targets) / size))
        orders = [shuffler.sample(targets, len(targets)) for _ in range(epochs)]
        generator.train()
        fit(
            dict(generator.named_parameters()),
            [order[start : start + size] for order in orders for start in range(0, len(order), size)],
            lambda step: (kl + self._recipe.ce_weight * ce for kl, ce in self._terms(step)),
            Run("Training the generator", self._recipe.lr, settings.seed, state, settings.save_every),
        )
        generator.eval()
        return epochs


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
