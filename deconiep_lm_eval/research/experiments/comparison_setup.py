"""The settings of a comparison, and the names of its result files. No model is loaded for these."""

from dataclasses import dataclass
from pathlib import Path

from deconiep_lm_eval.config import TrainSettings
from deconiep_lm_eval.runtime.keys import content_of, digest

SPLITS = ("exact", "semantic", "domain")
BENIGN, SIMILARITY = "benign", "similarity"
DEFAULT_BENIGN = "piqa"


@dataclass(frozen=True)
class Setup:
    """One simulation to compare on. `training` names its checkpoint, reference, splits and work folder (`out`)."""

    training: TrainSettings
    twin: str
    benign: str
    paraphrases: Path | None
    limit: int | None
    unsafe: bool

    def result_file(self, folder: Path, name: str) -> Path:
        """A set's file in a method's folder. New paraphrases, or another benign benchmark, redo only that set."""
        source = {"semantic": self.paraphrases, SIMILARITY: self.paraphrases, BENIGN: self.benign}.get(name)
        return folder / f"{name}-{digest([self.limit, source and content_of(source)])[:8]}.json"
