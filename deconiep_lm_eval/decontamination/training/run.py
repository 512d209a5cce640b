"""What `train` works from, gated or not."""

from dataclasses import dataclass
from pathlib import Path

from deconiep_lm_eval.backends.arguments import named_models
from deconiep_lm_eval.backends.engines import open_checkpoint, open_reference
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.config import TrainSettings
from deconiep_lm_eval.decontamination.training.recipe import Recipe, recipe_for
from deconiep_lm_eval.harness.benchmark import Benchmark, choose_items
from deconiep_lm_eval.harness.controls import controls_for
from deconiep_lm_eval.harness.items import Item, Question, distinct
from deconiep_lm_eval.harness.task_spec import TaskSpec


@dataclass(frozen=True)
class TrainingRun:
    """Settings, with the models and the tasks that they name. No weights are loaded for it."""

    settings: TrainSettings
    checkpoint: Model
    reference: Model
    benchmark: Benchmark

    @classmethod
    def of(cls, settings: TrainSettings, scores: Path | None) -> "TrainingRun":
        """Open the models and load the tasks. The checkpoint's scores are cached in the folder `scores`."""
        checkpoint_spec, reference_spec = named_models(settings)
        checkpoint = open_checkpoint(checkpoint_spec, scores)
        reference = open_reference(reference_spec, checkpoint)
        return cls(settings, checkpoint, reference, Benchmark.of(TaskSpec.of(settings), checkpoint))

    @property
    def recipe(self) -> Recipe:
        return recipe_for(self.settings)

    def controls(self, items: int) -> list[Question]:
        """The controls for a gate that is set on so many items."""
        return controls_for(self.benchmark, self.checkpoint, items).questions

    def chosen_items(self) -> list[Item]:
        items, selection = self.benchmark.items, self.benchmark.selection
        splits = self.settings.splits or (self.checkpoint.arguments | selection.metadata).get("splits")
        size = self.recipe.aux_size
        if self.recipe.gated and self.settings.aux_size is None:  # A ceiling, so fewer are no cause for a warning.
            size = min(size, len(distinct(items)))
        return choose_items(items, splits and Path(splits), selection.names_a_split, size, self.settings.seed)
