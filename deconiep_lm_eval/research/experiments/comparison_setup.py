"""One simulation as a comparison sees it. Nothing is loaded for this."""

from dataclasses import dataclass
from pathlib import Path

from deconiep_lm_eval.config import TrainSettings
from deconiep_lm_eval.runtime.keys import content_of, digest

SPLITS = ("exact", "semantic", "domain")
BENIGN, SIMILARITY = "benign", "similarity"
DEFAULT_BENIGN = "piqa"


@dataclass(frozen=True)
class Setup:
    """`training` names the checkpoint, its reference, the benchmark and the splits. Its `out` is the work folder."""

    training: TrainSettings
    twin: str
    benign: str
    paraphrases: Path | None
    limit: int | None
    unsafe: bool

    def result_file(self, folder: Path, name: str) -> Path:
        """Of one set, in a method's folder. New paraphrases, or another benign benchmark, redo only their own set."""
        source = {"semantic": self.paraphrases, SIMILARITY: self.paraphrases, BENIGN: self.benign}.get(name)
        return folder / f"{name}-{digest([self.limit, source and content_of(source)])[:8]}.json"
