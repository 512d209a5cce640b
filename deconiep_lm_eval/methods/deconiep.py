"""DeconIEP: with our defaults, and with the paper's settings."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self

from deconiep_lm_eval.errors import UnsupportedError
from deconiep_lm_eval.harness.loading import release_memory
from deconiep_lm_eval.harness.model import DeconIEPLM
from deconiep_lm_eval.mitigation.host import Host
from deconiep_lm_eval.mitigation.method import Method
from deconiep_lm_eval.mitigation.tuning import Tuning
from deconiep_lm_eval.perturbation.embedding import Perturbation, input_device
from deconiep_lm_eval.perturbation.saved import CONFIG, KIND, load_generator
from deconiep_lm_eval.settings import MIN_ITEMS, REFINE_STEPS
from deconiep_lm_eval.storage import OutputFolder
from deconiep_lm_eval.training.recipe import recipe_for
from deconiep_lm_eval.training.train import run_job

# For generation, the harness's own `auto` would probe with the model's whole context at every call.
_BATCH_SIZE = 16


@dataclass(frozen=True, kw_only=True)
class DeconIEP(Method):
    """The settings are `train`'s. Tuning is training, which is not told what leaked and never sees the twin."""

    name = "deconiep"
    position = 1
    needs_reference = True
    preset: ClassVar[Literal["default", "paper"]] = "default"

    gate: Literal["auto", "off"] | None = None
    zeta: float | None = None
    aux_size: int | None = None
    epochs: int | None = None
    lr: float | None = None
    refine_steps: int = REFINE_STEPS
    generator: str | None = None

    def __post_init__(self) -> None:
        self._at_least(0, "zeta", "lr", "refine_steps")
        self._at_least(1, "epochs")
        self._at_least(MIN_ITEMS, "aux_size")

    def tuned(self, tuning: Tuning) -> Self:
        out, available = tuning.folder / "generator", len(tuning.questions)
        if self.aux_size and self.aux_size > available:
            raise UnsupportedError(
                f"aux_size is {self.aux_size}, but there are {available} auxiliary items. Lower it, or raise the "
                "limit and the simulation's aux_size."
            )
        if self.generator is None and not (out / CONFIG).exists():
            given: dict[str, Any] = {name: getattr(self, name) for name in ("gate", "zeta", "epochs", "lr", "preset")}
            settings = dataclasses.replace(tuning.job.settings, out=out, aux_size=self.aux_size or available, **given)
            job = dataclasses.replace(tuning.job, settings=settings, recipe=recipe_for(settings))
            _make_room(tuning.host)
            job.reseed_shots()
            store = tuning.host.reader.store
            run_job(job, OutputFolder(out, CONFIG, KIND, overwrite=True), store.path.parent if store else tuning.folder)
            release_memory()
        source = self.generator or str(out.resolve())
        trained = load_generator(source).provenance
        zeta = trained.zeta if self.zeta is None else self.zeta
        return dataclasses.replace(self, generator=source, zeta=zeta, gate="auto" if trained.gate else "off")

    def respond(self, host: Host, requests: Sequence[Any]) -> list[Any]:
        if (perturbation := self.perturbation(host)) is not None:
            return host.answer(requests, perturbation)
        _make_room(host)
        theirs = host.reference.arguments
        usual = _BATCH_SIZE if requests[0].request_type == "generate_until" else "auto"
        own: dict[str, Any] = {"batch_size": host.reader.batch_size or usual} | host.arguments
        lm = DeconIEPLM(
            generator=self.generator,
            zeta=self.zeta,
            reference=theirs["pretrained"],
            reference_args=theirs,
            refine_steps=self.refine_steps,
            **own,
        )
        lm._read_from(host.reader.store, host.reference.reader.store)
        responses = list(getattr(lm, requests[0].request_type)(list(requests)))
        del lm
        release_memory()
        return responses

    def perturbation(self, host: Host) -> Perturbation | None:
        saved = load_generator(str(self.generator))
        if saved.provenance.gate:
            return None
        zeta = saved.provenance.zeta if self.zeta is None else self.zeta
        return Perturbation(saved.generator.to(input_device(host.lm.model)), zeta)


@dataclass(frozen=True, kw_only=True)
class PaperDeconIEP(DeconIEP):
    name = "deconiep-paper"
    position = 2
    preset = "paper"


def _make_room(host: Host) -> None:
    host.reader.release()
    host.reference.reader.release()
