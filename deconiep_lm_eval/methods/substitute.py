"""Reference substitution: the reference answers wherever DeconIEP's gate opens."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

from deconiep_lm_eval import Checkpoint, DeconIEPError, Method, SavedGenerator, Tuning
from deconiep_lm_eval.backends.item_scoring import set_gate
from deconiep_lm_eval.harness.item_text import for_each_request
from deconiep_lm_eval.stats.familiarity import Familiarity
from deconiep_lm_eval.stats.gate import Gate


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
                Gate.from_record(self.gate)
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
        gate = Gate.from_record(self.gate or {})
        items = checkpoint.items(requests, gate)
        texts = [item.text for item in items]
        plain, reordered = checkpoint.model.score(texts), checkpoint.model.reordered_for(gate, texts)
        pairs = list(zip(plain, checkpoint.reference.model.score(texts) if gate.mixture else plain, strict=True))
        familiarity = (Familiarity.of(*pair, moved) for pair, moved in zip(pairs, reordered, strict=True))
        opened = list(map(bool, map(gate.decide, texts, familiarity)))
        checkpoint.counts.update(items=len(items), flagged=sum(opened))
        if requests[0].request_type != "loglikelihood":
            return checkpoint.routed(requests, list(compress(items, opened)), checkpoint.reference.plain)
        answers = [pair[is_open].answers for pair, is_open in zip(pairs, opened, strict=True)]
        return [(answer.total, answer.greedy) for answer in for_each_request(requests, items, answers)]
