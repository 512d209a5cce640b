"""How far δ is applied to an item, from the evidence that it is memorised."""

import dataclasses
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from deconiep_lm_eval.detection.evidence import Evidence
from deconiep_lm_eval.detection.groups import Groups
from deconiep_lm_eval.detection.own_text import Template

SIGNALS = ("prompt", "choice", "draft")
# The gate begins to open at the first probability, and is wide open at the second.
_OPENING = (0.2, 0.5)
_REWORDED_RAMP = 0.05


def _ramp(value: float, closed: float, wide: float) -> float:
    return min(1.0, max(0.0, (value - closed) / (wide - closed)))


@dataclass(frozen=True)
class Gate:
    """With no `groups`, nothing was found memorised and the gate never opens."""

    finding: str
    signal: str = "prompt"
    groups: Groups | None = None
    reworded_above: float | None = None
    """A paraphrase of a memorised item shows in its answer alone: a disputed choice above this opens the gate."""
    strength: float = 1.0
    """The share of the checkpoint's departure from the reference that an open gate takes away."""
    templates: Sequence[Template] = ()

    def probability(self, evidence: Evidence) -> float:
        """That this very item is memorised."""
        value = getattr(evidence, self.signal)
        return 0.0 if self.groups is None or value is None else float(self.groups.probability(value))

    def openness(self, evidence: Evidence) -> float:
        """From 0 for no δ to 1 for all of it."""
        reworded = 0.0
        if self.reworded_above is not None and evidence.disputed:
            reworded = _ramp(evidence.answer, self.reworded_above - _REWORDED_RAMP, self.reworded_above)
        return max(reworded, _ramp(self.probability(evidence), *_OPENING))

    def target(self, openness: float, checkpoint: Sequence[float], reference: Sequence[float]) -> list[float]:
        """The log-likelihoods that the checkpoint would probably give without the leak."""
        reach = openness * self.strength
        return [
            (1 - reach) * max(own, -1e4) + reach * max(theirs, -1e4)
            for own, theirs in zip(checkpoint, reference, strict=True)
        ]

    def record(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Gate":
        """Raises ValueError, KeyError or TypeError for a damaged one."""
        given = {field.name: record[field.name] for field in dataclasses.fields(cls)}
        groups = given["groups"] = given["groups"] and Groups(**given["groups"])
        given["templates"] = [Template(*map(str, template)) for template in given["templates"]]
        gate = cls(**given)
        numbers = [gate.reworded_above or 0, *(dataclasses.astuple(groups) if groups else ())]
        possible = not groups or (0 < groups.share < 1 and min(groups.low_spread, groups.high_spread) > 0)
        if not (possible and gate.signal in SIGNALS and 0 <= gate.strength <= 1 and all(map(math.isfinite, numbers))):
            raise ValueError("impossible gate")
        return gate
