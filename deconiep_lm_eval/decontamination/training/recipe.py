"""The presets, and the settings that a preset and the flags beside it come to."""

import dataclasses
import math
from dataclasses import dataclass

from deconiep_lm_eval.config import TrainSettings
from deconiep_lm_eval.decontamination.gating import GATE_ITEMS

# ζ as a multiple of the RMS of the model's embeddings. docs/results.md has the measurements behind this preset.
RELATIVE_ZETA = 0.6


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

    def epochs_for(self, steps_per_epoch: int) -> int:
        """`epochs` if set, or else enough for about 90 steps, from 2 to 12: a small pool would learn nothing in few."""
        return self.epochs or max(2, min(12, math.ceil(90 / steps_per_epoch)))


PRESETS = {
    "default": Recipe(),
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
    flags = {field.name: getattr(settings, field.name) for field in dataclasses.fields(Recipe)}
    recipe = dataclasses.replace(PRESETS[settings.preset], **{k: v for k, v in flags.items() if v is not None})
    return dataclasses.replace(recipe, aux_size=settings.aux_size or GATE_ITEMS) if recipe.gated else recipe
