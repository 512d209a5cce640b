"""How far δ is applied to an item, from the evidence that it is memorised."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field, FiniteFloat, TypeAdapter

from deconiep_lm_eval.harness.item_spans import Template
from deconiep_lm_eval.harness.item_text import ItemText
from deconiep_lm_eval.stats.familiarity import Familiarity
from deconiep_lm_eval.stats.findings import Signal
from deconiep_lm_eval.stats.mixture import Mixture

# The gate begins to open at the first probability, and is wide open at the second.
OPENING = (0.2, 0.5)
_REWORDED_RAMP = 0.05
_STORED_AS = {"mixture": "groups"}


def _ramp(value: float, closed: float, wide: float) -> float:
    return min(1.0, max(0.0, (value - closed) / (wide - closed)))


@dataclass(frozen=True)
class Gate:
    """With no `mixture`, nothing was found memorised and the gate never opens."""

    finding: str
    signal: Signal = "prompt"
    mixture: Mixture | None = None
    reworded_above: FiniteFloat | None = None
    """A paraphrase of a memorised item shows in its answer alone: a disputed choice above this opens the gate."""
    strength: Annotated[float, Field(ge=0, le=1)] = 1.0
    """The share of the checkpoint's departure from the reference that an open gate takes away."""
    templates: Sequence[Template] = ()
    reads_documents: bool = True
    """False for a gate that was set on what the prompt alone shows of an item, as in generator format 2."""
    shared_options: Sequence[str] = ()
    """For a gate that weighs the order, the hashes of options that many items share, which it leaves alone."""

    def probability(self, familiarity: Familiarity) -> float:
        """That this very item is memorised."""
        value = getattr(familiarity, self.signal)
        return 0.0 if self.mixture is None or value is None else float(self.mixture.probability(value))

    def openness(self, familiarity: Familiarity) -> float:
        """From 0 for no δ to 1 for all of it. Calibration shapes this curve; all else asks `decide`."""
        reworded = 0.0
        if self.reworded_above is not None and familiarity.disputed:
            reworded = _ramp(familiarity.answer, self.reworded_above - _REWORDED_RAMP, self.reworded_above)
        return max(reworded, _ramp(self.probability(familiarity), *OPENING))

    def decide(self, text: ItemText, familiarity: Familiarity, digits: int = 2) -> float:
        """How far the gate opens on an item. Rounded, since refinement would magnify the noise of batching."""
        return round(self.openness(familiarity), digits) if text.questions else 0.0

    def target(self, openness: float, checkpoint: Sequence[float], reference: Sequence[float]) -> list[float]:
        """The log-likelihoods that the checkpoint would probably give without the leak."""
        reach = openness * self.strength
        return [
            (1 - reach) * max(leaked, -1e4) + reach * max(clean, -1e4)
            for leaked, clean in zip(checkpoint, reference, strict=True)
        ]

    def record(self) -> dict[str, Any]:
        own = {_STORED_AS.get(name, name): value for name, value in dataclasses.asdict(self).items()}
        return {name: value for name, value in own.items() if name != "shared_options" or self.signal == "order"}

    @classmethod
    def from_record(cls, record: dict[str, Any]) -> "Gate":
        """Raises ValueError, KeyError or TypeError for a damaged one."""
        record = {"reads_documents": False, "shared_options": (), **record}
        given = {field.name: record[_STORED_AS.get(field.name, field.name)] for field in dataclasses.fields(cls)}
        return TypeAdapter(cls).validate_python(given)
