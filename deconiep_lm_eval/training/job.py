"""What `train` works from and what it makes, gated or not."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn

from deconiep_lm_eval.data.items import Item, PromptFormat, items_of
from deconiep_lm_eval.harness.catalogue import Selection, prepare_prompts, reseed_shots, select_tasks
from deconiep_lm_eval.harness.loading import PromptEncoder, model_arguments
from deconiep_lm_eval.harness.reader import described_weights
from deconiep_lm_eval.settings import TrainSettings
from deconiep_lm_eval.training.examples import choose_items
from deconiep_lm_eval.training.recipe import Recipe, recipe_for


@dataclass(frozen=True)
class Job:
    """Settings, checked against the models and tasks that they name. No weights are loaded for it."""

    settings: TrainSettings
    recipe: Recipe
    arguments: dict[str, Any]
    reference_arguments: dict[str, Any]
    encoder: PromptEncoder
    reference_encoder: PromptEncoder
    selection: Selection
    prompt: PromptFormat
    pool: list[Item]

    @classmethod
    def of(cls, settings: TrainSettings) -> "Job":
        arguments = model_arguments(settings.model, settings.model_args, settings)
        theirs = model_arguments(settings.reference, settings.reference_args, settings)
        encoders = PromptEncoder(**arguments), PromptEncoder(**theirs)
        selection = select_tasks(settings, arguments)
        prompt = prepare_prompts(selection.benchmarks, settings, encoders[0])
        pool = items_of(selection.benchmarks)
        return cls(settings, recipe_for(settings), arguments, theirs, *encoders, selection, prompt, pool)

    def chosen_items(self) -> list[Item]:
        splits = self.settings.splits or (self.arguments | self.selection.metadata).get("splits")
        size = self.recipe.aux_size
        if self.recipe.gated and self.settings.aux_size is None:  # A ceiling, so fewer are no cause for a warning.
            size = min(size, len({item.id for item in self.pool}))
        return choose_items(self.pool, splits and Path(splits), self.selection.names_a_split, size, self.settings.seed)

    def reseed_shots(self) -> None:
        reseed_shots(self.selection.benchmarks)

    def identity(self, data: Any) -> list[Any]:
        """What a resumed run must repeat."""
        weights = [described_weights(given) for given in (self.arguments, self.reference_arguments)]
        return [self.settings.affecting_result(), weights, data]

    @property
    def vocabulary(self) -> int:
        return int(min(len(self.encoder.tokenizer), self.encoder.config.get_text_config().vocab_size))


@dataclass(frozen=True)
class Fitted:
    """`generator` is a list of them, one for each fold, when there is a `gate`."""

    generator: nn.Module
    as_run: Recipe
    checkpoint_fingerprint: str
    trained_items: list[str]
    held_out_items: int
    kl_before: float
    kl_after: float
    gate: dict[str, Any] | None = None
