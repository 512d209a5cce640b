"""Reference substitution: the reference answers wherever DeconIEP's gate opens."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

from deconiep_lm_eval import Checkpoint, DeconIEPError, Method, SavedGenerator, Tuning
from deconiep_lm_eval.decontamination.gating import SavedGate, gated_items, set_gate
from deconiep_lm_eval.harness.item_text import for_each_request


@dataclass(frozen=True, kw_only=True)
class Substitute(Method):
    name = "substitute"
    access = "black-box"
    position = 10
    needs_reference = True

    gate: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        try:
            if self.gate is not None:
                SavedGate.from_record(self.gate)
        except (ValueError, KeyError, TypeError):
            raise DeconIEPError("gate is damaged. Leave it out, or tune the method again.") from None

    def tuned(self, tuning: Tuning) -> Self:
        if self.gate is not None:
            return self
        models = tuning.checkpoint.model, tuning.checkpoint.reference.model
        gate = set_gate(tuning.questions, tuning.run.controls(len(tuning.questions)), *models).gate
        return dataclasses.replace(self, gate=gate.record())

    def beside(self, generator: SavedGenerator | None) -> Self:
        if self.gate is None and not (generator and generator.provenance.gate):
            raise DeconIEPError(
                "method=substitute needs a gate. Add generator=DIR, from `deconiep train` with its gate on, or "
                "tuned=DIR, from `deconiep compare`."
            )
        return dataclasses.replace(self, gate=self.gate or (generator and generator.provenance.gate) or None)

    def respond(self, checkpoint: Checkpoint, requests: Sequence[Any]) -> list[Any]:
        gate = SavedGate.from_record(self.gate or {})
        items = checkpoint.items(requests, gate.templates)
        gated = gated_items(gate, checkpoint.model, checkpoint.reference.model, items)
        opened = [item.openness > 0 for item in gated]
        checkpoint.counts.update(items=len(items), flagged=sum(opened))
        if requests[0].request_type != "loglikelihood":
            return checkpoint.routed(requests, list(compress(items, opened)), checkpoint.reference.plain)
        answers = [(item.reference if item.openness else item.checkpoint).answers for item in gated]
        return [(answer.total, answer.greedy) for answer in for_each_request(requests, items, answers)]
