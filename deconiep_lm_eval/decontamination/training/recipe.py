"""The presets, and the settings that a preset and the flags beside it come to."""

import dataclasses
import math
from dataclasses import dataclass

from deconiep_lm_eval.backends.item_scoring import ITEMS_READ
from deconiep_lm_eval.config import TrainSettings

# ζ as a multiple of the RMS of the model's embeddings. docs/results.md has the measurements behind this preset.
RELATIVE_ZETA = 0.6


@dataclass(frozen=True)
class Recipe:
    """None stands for a value that depends on the model or on the items."""

    gate: str
    aux_size: int
    epochs: int | None
    lr: float
    zeta: float | None
    objective: str | None
    kl_direction: str
    ce_weight: float
    layers: int
    width: int | None
    dropout: float

    @property
    def gated(self) -> bool:
        return self.gate == "auto"

    def epochs_for(self, steps_per_epoch: int) -> int:
        """A small pool gets more passes, or there would be too few steps to learn anything."""
        return self.epochs or max(2, min(12, math.ceil(90 / steps_per_epoch)))


PRESETS = {
    "default": Recipe(
        gate="auto",
        aux_size=400,
        epochs=None,
        lr=1e-3,
        zeta=None,
        objective=None,
        kl_direction="forward",
        ce_weight=0,
        layers=2,
        width=192,
        dropout=0,
    ),
    # The paper gives neither its number of steps nor the weights of its two terms.
    "paper": Recipe(
        gate="off",
        aux_size=400,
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


def recipe_for(settings: TrainSettings) -> Recipe:
    given = {field.name: getattr(settings, field.name) for field in dataclasses.fields(Recipe)}
    recipe = dataclasses.replace(PRESETS[settings.preset], **{k: v for k, v in given.items() if v is not None})
    return dataclasses.replace(recipe, aux_size=settings.aux_size or ITEMS_READ) if recipe.gated else recipe
