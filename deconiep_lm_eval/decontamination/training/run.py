"""What `train` works from: its models and tasks, and the recipe that a preset and the flags beside it come to."""

from dataclasses import dataclass, fields, replace
from pathlib import Path

from deconiep_lm_eval.backends.arguments import named_models
from deconiep_lm_eval.backends.engines import open_checkpoint, open_reference
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.config import REFINE_STEPS, TrainSettings
from deconiep_lm_eval.decontamination.gating import GATE_ITEMS
from deconiep_lm_eval.harness.benchmark import Benchmark, choose_items
from deconiep_lm_eval.harness.controls import Controls, controls_for
from deconiep_lm_eval.harness.items import Item, distinct
from deconiep_lm_eval.harness.task_spec import TaskSpec

# ζ as a multiple of the RMS of the model's embeddings. docs/results.md has the measurements behind this preset.
RELATIVE_ZETA = 0.6
# Behind a gate, the guide does most of the work, so more passes buy little.
GATED_EPOCHS = 2


@dataclass(frozen=True)
class Recipe:
    """How a generator is trained, by default as in the preset `default`. None depends on the model or the items."""

    gate: str = "auto"
    aux_size: int = 400
    epochs: int | None = None
    lr: float = 1e-3
    zeta: float | None = None
    objective: str | None = None
    kl_direction: str = "forward"
    ce_weight: float = 0
    layers: int = 2
    width: int | None = 192
    dropout: float = 0

    @property
    def gated(self) -> bool:
        return self.gate == "auto"


PRESETS = {
    "default": Recipe(),
    # The paper gives neither its number of steps nor the weights of its two terms.
    "paper": Recipe(
        gate="off",
        epochs=4,
        lr=1e-5,
        zeta=1e-3,
        objective="tokens",
        kl_direction="reverse",
        ce_weight=1,
        layers=4,
        width=None,
        dropout=0.2,
    ),
}


@dataclass(frozen=True)
class TrainingRun:
    """Settings, with the models and the tasks that they name. No weights are loaded for it."""

    settings: TrainSettings
    checkpoint: Model
    reference: Model
    benchmark: Benchmark
    refine_steps: int = REFINE_STEPS
    """Those of the scoring that the generator is calibrated for."""

    @classmethod
    def of(cls, settings: TrainSettings, scores: Path | None) -> "TrainingRun":
        """Open the models and load the tasks. The checkpoint's scores are cached in the folder `scores`."""
        checkpoint_spec, reference_spec = named_models(settings)
        checkpoint = open_checkpoint(checkpoint_spec, scores)
        reference = open_reference(reference_spec, checkpoint)
        return cls(settings, checkpoint, reference, Benchmark.of(TaskSpec.of(settings), checkpoint))

    @property
    def recipe(self) -> Recipe:
        """The preset, with the flags that are given in place of its values."""
        settings = self.settings
        flags = {field.name: getattr(settings, field.name) for field in fields(Recipe)}
        recipe = replace(PRESETS[settings.preset], **{k: v for k, v in flags.items() if v is not None})
        if not recipe.gated:
            return recipe
        return replace(recipe, aux_size=settings.aux_size or GATE_ITEMS, epochs=recipe.epochs or GATED_EPOCHS)

    def controls(self, items: int) -> Controls:
        """The controls for a gate that is set on so many items."""
        return controls_for(self.benchmark, self.checkpoint, items)

    def chosen_items(self) -> list[Item]:
        items, selection = self.benchmark.items, self.benchmark.selection
        splits = self.settings.splits or (self.checkpoint.arguments | selection.metadata).get("splits")
        size = self.recipe.aux_size
        if self.recipe.gated and self.settings.aux_size is None:  # A ceiling, so fewer are no cause for a warning.
            size = min(size, len(distinct(items)))
        return choose_items(items, splits and Path(splits), selection.names_a_split, size, self.settings.seed)
