"""Training new generators in front of the frozen checkpoint."""

import dataclasses
import math
import random
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn

from deconiep_lm_eval.backends import processes
from deconiep_lm_eval.backends.perturbation import Perturbation, embedding_size, sample_embeddings
from deconiep_lm_eval.backends.scoring.scorer import Scorer
from deconiep_lm_eval.decontamination.generator import Architecture, Generator
from deconiep_lm_eval.decontamination.training.loop import DivergedError, Optimisation, fit
from deconiep_lm_eval.decontamination.training.memory import checkpoint_layers, in_passes, pass_budget
from deconiep_lm_eval.decontamination.training.objective import summed_terms
from deconiep_lm_eval.decontamination.training.run import RELATIVE_ZETA, TrainingRun
from deconiep_lm_eval.decontamination.training.targets import Target

TRAINING = "Training the generator"


class Fitting:
    """Trains a generator for each of `folds`. `trained` has each one's item ids, and `recipe` what was really run."""

    def __init__(self, run: TrainingRun, targets: Sequence[Target]) -> None:
        self._settings = run.settings
        self.folds: list[Generator] = []
        self.trained: list[list[str]] = []
        self.held_out, self._kl = 0, torch.zeros(2, dtype=torch.float64)
        lm, recipe = run.checkpoint.lm, run.recipe
        zeta = float(f"{RELATIVE_ZETA * embedding_size(lm.model):.3g}") if recipe.zeta is None else recipe.zeta
        objectives = {"choices" if target.top_ids is None else "tokens" for target in targets}
        self.recipe = dataclasses.replace(recipe, zeta=zeta, objective="+".join(sorted(objectives)))
        embeddings = sample_embeddings(lm.model)
        width, self._device = embeddings.shape[-1], embeddings.device
        self._shape = Architecture.sized(width, recipe.width or width, recipe.layers, recipe.dropout, recipe.gated)
        self._perturbation = Perturbation(nn.Identity(), zeta)  # Each fold puts its generator in.
        if run.settings.gradient_checkpointing:
            checkpoint_layers(lm.model)
        self._scorer = Scorer(lm.model, autocast=lm.mixed_precision_dtype)
        if targets:  # With nothing flagged, nothing is trained.
            self._scorer.require_gradients()
        self._scorer.verify([request for target in targets for request in target.requests], pass_budget(self._scorer))

    def add_fold(self, training: Sequence[Target], held_out: Sequence[Target], state: Path) -> None:
        """Train one more generator from scratch on `training`, saving its progress to the file `state`."""
        torch.manual_seed(self._settings.seed)
        self._perturbation.generator = generator = Generator(self._shape).to(self._device).eval()
        self._scorer.perturbation = None
        before = self._mean_kl(held_out)
        self._scorer.perturbation = self._perturbation
        if training:
            self._fit(generator, training, state)
        self._kl += len(held_out) * torch.tensor([before, self._mean_kl(held_out)], dtype=torch.float64)
        self.held_out += len(held_out)
        self.folds.append(generator)
        self.trained.append(sorted(target.item_id for target in training))

    @property
    def kl(self) -> list[float]:
        """The mean KL over all held-out items, before and after training."""
        return (self._kl / max(1, self.held_out)).tolist()

    def _terms(self, targets: Sequence[Target]) -> Iterator[Tensor]:
        """This process's parts of the mean KL and cross-entropy."""
        mine = processes.my_share(targets)
        for group in in_passes(mine, lambda target: target.requests, self._scorer, self._settings.items_per_pass):
            yield summed_terms(self._scorer, group, self.recipe.kl_direction) / len(targets)

    @torch.no_grad()
    def _mean_kl(self, targets: Sequence[Target]) -> float:
        total = sum(self._terms(targets), torch.zeros(2, device=self._scorer.forward.device))
        kl = float(processes.sum_in_place(total)[0])
        if not math.isfinite(kl):
            raise DivergedError(
                "The loss on held-out items is NaN or infinite, so nothing was saved. Check the checkpoint's "
                "weights, lower --lr, or use dtype=bfloat16 or float32 in place of float16."
            )
        return max(kl, 0.0)

    def _fit(self, generator: Generator, targets: Sequence[Target], state: Path) -> None:
        settings = self._settings
        size, shuffler = settings.items_per_step, random.Random(settings.seed)
        starts = range(0, len(targets), size)
        # By default, enough for about 90 steps, from 2 to 12: a small pool would learn nothing in few.
        epochs = self.recipe.epochs or max(2, min(12, math.ceil(90 / len(starts))))
        orders = [shuffler.sample(targets, len(targets)) for _ in range(epochs)]
        generator.train()
        fit(
            dict(generator.named_parameters()),
            [order[start : start + size] for order in orders for start in starts],
            lambda step: (kl + self.recipe.ce_weight * ce for kl, ce in self._terms(step)),
            Optimisation(TRAINING, self.recipe.lr, settings.seed, state, settings.save_every),
        )
        generator.eval()
        self.recipe = dataclasses.replace(self.recipe, epochs=epochs)
