"""Reference substitution: the reference answers wherever DeconIEP's gate opens."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any, Self

from deconiep_lm_eval.detection.calibration import calibrate
from deconiep_lm_eval.detection.evidence import Evidence
from deconiep_lm_eval.detection.gate import Gate
from deconiep_lm_eval.detection.own_text import Locator
from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.mitigation.host import Host
from deconiep_lm_eval.mitigation.method import Method
from deconiep_lm_eval.mitigation.tuning import Tuning
from deconiep_lm_eval.perturbation.saved import SavedGenerator
from deconiep_lm_eval.training.survey import survey, templates_of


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
        host, templates = tuning.host, templates_of(tuning.questions)
        seen = survey(tuning.questions, Locator(templates, host.encoder.markers), host.reader, host.reference.reader)
        gate = dataclasses.replace(calibrate([each.observation for each in seen]), templates=templates)
        return dataclasses.replace(self, gate=gate.record())

    def beside(self, generator: SavedGenerator | None) -> Self:
        if self.gate is None and not (generator and generator.provenance.gate):
            raise DeconIEPError(
                "method=substitute needs a gate. Add generator=DIR, from `deconiep train` with its gate on, or "
                "tuned=DIR, from `deconiep compare`."
            )
        return dataclasses.replace(self, gate=self.gate or (generator and generator.provenance.gate) or None)

    def respond(self, host: Host, requests: Sequence[Any]) -> list[Any]:
        gate = Gate.from_record(self.gate or {})
        items = host.asked(requests, gate.templates, drafts=gate.signal == "draft")
        probes = [item.probe for item in items]
        own = host.reader.read(probes)
        theirs = host.reference.reader.read(probes) if gate.groups else own
        opened = [bool(round(gate.openness(Evidence.of(*both)), 2)) for both in zip(own, theirs, strict=True)]
        host.counts.update(items=len(items), flagged=sum(opened))
        if requests[0].request_type != "loglikelihood":
            return host.routed(requests, list(compress(items, opened)), host.reference.plain)
        found = {
            place: both[is_open].answers[item.probe.pairs.index(requests[place].args)]
            for item, is_open, *both in zip(items, opened, own, theirs, strict=True)
            for place in item.places
        }
        return [(found[place].total, found[place].greedy) for place in range(len(requests))]
