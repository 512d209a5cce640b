"""DeconIEP: with our defaults, and with the paper's settings."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveInt

from deconiep_lm_eval import Checkpoint, Method, SavedGenerator, Tuning, UnsupportedError
from deconiep_lm_eval.backends.perturbation import Perturbation
from deconiep_lm_eval.config import MIN_ITEMS, REFINE_STEPS
from deconiep_lm_eval.decontamination.corrector import Corrector
from deconiep_lm_eval.decontamination.training.train import train_unless_saved


@dataclass(frozen=True, kw_only=True)
class DeconIEP(Method):
    """DeconIEP, with the settings of `train`. It is tuned by training, which sees neither the leak nor the twin."""

    name = "deconiep"
    position = 1
    needs_reference = True
    preset: ClassVar[Literal["default", "paper"]] = "default"

    gate: Literal["auto", "off"] | None = None
    zeta: NonNegativeFloat | None = None
    aux_size: Annotated[int, Field(ge=MIN_ITEMS)] | None = None
    epochs: PositiveInt | None = None
    lr: NonNegativeFloat | None = None
    refine_steps: NonNegativeInt = REFINE_STEPS
    generator: str | None = None

    def tuned(self, tuning: Tuning) -> Self:
        out, available = tuning.folder / "generator", len(tuning.questions)
        if self.aux_size and self.aux_size > available:
            raise UnsupportedError(
                f"aux_size is {self.aux_size}, but there are {available} auxiliary items. Lower it, or raise the "
                "limit and the simulation's aux_size."
            )
        if self.generator is None:
            given: dict[str, Any] = {name: getattr(self, name) for name in ("gate", "zeta", "epochs", "lr", "preset")}
            settings = dataclasses.replace(tuning.run.settings, out=out, aux_size=self.aux_size or available, **given)
            train_unless_saved(dataclasses.replace(tuning.run, settings=settings))
        source = self.generator or str(out.resolve())
        trained = SavedGenerator.from_pretrained(source).provenance
        zeta = trained.zeta if self.zeta is None else self.zeta
        return dataclasses.replace(self, generator=source, zeta=zeta, gate="auto" if trained.gate else "off")

    def respond(self, checkpoint: Checkpoint, requests: Sequence[Any]) -> list[Any]:
        return [response for response, _ in self._corrector(checkpoint).respond(requests[0].request_type, requests)]

    def perturbation(self, checkpoint: Checkpoint) -> Perturbation | None:
        return self._corrector(checkpoint).perturbation

    def _corrector(self, checkpoint: Checkpoint) -> Corrector:
        checkpoint.model.loaded(alone=True)  # The twin is not needed here, and leaves the memory.
        saved = SavedGenerator.from_pretrained(str(self.generator))
        return Corrector(saved, checkpoint.model, lambda: checkpoint.reference.model, self.zeta, self.refine_steps)


@dataclass(frozen=True, kw_only=True)
class PaperDeconIEP(DeconIEP):
    name = "deconiep-paper"
    position = 2
    preset = "paper"
