"""The interface that DeconIEP and each of its rivals fit."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

from deconiep_lm_eval.backends.perturbation import Perturbation
from deconiep_lm_eval.decontamination.saved_generator import SavedGenerator
from deconiep_lm_eval.harness.grading import Graded, graded_with
from deconiep_lm_eval.harness.items import Question
from deconiep_lm_eval.methods.base.checkpoint import Checkpoint
from deconiep_lm_eval.methods.base.tuning import Tuning
from deconiep_lm_eval.runtime.credentials import without_secrets
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.validation import UserWritten


@dataclass(frozen=True, kw_only=True)
class Method(UserWritten):
    """A subclass's fields are its settings, and None is one that `tuned` chooses. It overrides `respond` if it
    changes a model's answers, or `scores` if it changes how they count."""

    name: ClassVar[str]
    access: ClassVar[str] = "white-box"
    position: ClassVar[int] = 100
    """In a table."""
    needs_reference: ClassVar[bool] = False

    def tuned(self, tuning: Tuning) -> Self:
        """With every setting chosen, on the auxiliary items."""
        return self

    def beside(self, generator: SavedGenerator | None) -> Self:
        """Ready for `lm_eval`, where nothing is tuned: the gaps are filled from a generator, or refused."""
        return self

    def check_helpers(self, device: str | None) -> None:
        """Raise if a further model that it needs does not work. This comes before any other work."""

    def check(self, checkpoint: Checkpoint) -> None:
        """Raise `UnsupportedError` if this cannot run on the model."""

    def respond(self, checkpoint: Checkpoint, requests: Sequence[Any]) -> list[Any]:
        """Answer the harness's requests, which are all of one type."""
        return checkpoint.plain(requests)

    def scores(self, checkpoint: Checkpoint, questions: Sequence[Question]) -> list[Graded]:
        return graded_with(lambda requests: self.respond(checkpoint, requests), questions)

    def perturbation(self, checkpoint: Checkpoint) -> Perturbation | None:
        """The δ that it adds to every prompt, if it has one."""
        return None

    @property
    def summary(self) -> dict[str, Any]:
        """The settings that are single values, less any credentials."""
        return {name: without_secrets(v) for name, v in vars(self).items() if isinstance(v, str | int | float)}

    def _require(self, *names: str) -> Self:
        if missing := [name for name in names if getattr(self, name) is None]:
            raise DeconIEPError(
                f"method={self.name} has no {' or '.join(missing)}. Run `deconiep compare --methods {self.name} "
                "--simulation SIM --out DIR`, and add tuned=DIR to --model_args."
            )
        return self
