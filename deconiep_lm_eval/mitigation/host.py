"""The checkpoint as a method sees it."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from deconiep_lm_eval.detection.own_text import Locator, Template
from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.harness.loading import CausalLM
from deconiep_lm_eval.harness.probes import Probe, sibling_groups
from deconiep_lm_eval.harness.reader import Reader
from deconiep_lm_eval.harness.sharing import SharingLM
from deconiep_lm_eval.perturbation.embedding import Perturbation
from deconiep_lm_eval.verdicts.outcomes import StoredLM

T = TypeVar("T")


class Asked(NamedTuple):
    """One item, and the positions of its requests."""

    places: list[int]
    probe: Probe


@dataclass(frozen=True)
class Host:
    """`reader` loads a `SharingLM`. `encoder` is its tokenizer, and `arguments` would load it again."""

    reader: Reader
    encoder: CausalLM
    arguments: dict[str, Any]
    seed: int = 0
    reference_host: "Host | None" = None
    helpers: dict[str, Any] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    """The `items` that a detector has read, and those that it `flagged`."""

    @property
    def lm(self) -> SharingLM:
        lm = self.reader.loaded()[0]
        assert isinstance(lm, SharingLM)
        return lm

    @property
    def reference(self) -> "Host":
        """Loading either model frees the other."""
        if self.reference_host is None:
            raise DeconIEPError("This method needs a reference. Add reference=MODEL to --model_args.")
        return self.reference_host

    def helper(self, name: str, load: Callable[[], T]) -> T:
        """A further model, which stays in memory beside the checkpoint until the method is done."""
        if name not in self.helpers:
            self.helpers[name] = load()
        return self.helpers[name]

    def plain(self, requests: Sequence[Any]) -> list[Any]:
        """The unchanged model's responses. They may come from a store, so no hook may be in place."""
        stored = StoredLM(self.reader, Locator([], self.encoder.markers), self.encoder)
        return getattr(stored, requests[0].request_type)(list(requests)) if requests else []

    def answer(self, requests: Sequence[Any], perturbation: Perturbation | None = None) -> list[Any]:
        """The responses of the model as it is now, with any hooks on it, and this δ on each prompt."""
        if not requests:
            return []
        lm, scorer = self.lm, self.reader.loaded()[1]
        scorer.perturbation = perturbation
        lm.score_with(scorer)
        try:
            return self.reader.fresh_responses(requests[0].request_type, requests)
        finally:
            scorer.perturbation = None
            lm.score_with(scorer)

    def routed(
        self, requests: Sequence[Any], flagged: Collection[Asked], respond: Callable[[list[Any]], Sequence[Any]]
    ) -> list[Any]:
        """`respond` answers the flagged items, and the plain model all others."""
        chosen = [place for item in flagged for place in item.places]
        others = sorted(set(range(len(requests))).difference(chosen))
        found = dict(zip(others, self.plain([requests[place] for place in others]), strict=True))
        found |= zip(chosen, respond([requests[place] for place in chosen]), strict=True)
        return [found[place] for place in range(len(requests))]

    def asked(self, requests: Sequence[Any], templates: Sequence[Template] = (), drafts: bool = False) -> list[Asked]:
        """The items of these requests. With `drafts`, a generative item holds the start of its answer."""
        locate = Locator(templates, self.encoder.markers)
        kind = requests[0].request_type if requests else "loglikelihood"
        if kind == "loglikelihood":
            groups = sibling_groups(requests)
            return [Asked(group, Probe.of([requests[place].args for place in group], locate)) for group in groups]
        if kind == "loglikelihood_rolling":
            return [Asked([place], Probe.of_text(request.args[0])) for place, request in enumerate(requests)]
        repeats: dict[int, list[int]] = {}
        for place, request in enumerate(requests):
            repeats.setdefault(id(request), []).append(place)
        prompts = [requests[places[0]].args[:2] for places in repeats.values()]
        written = self.reader.drafts(prompts) if drafts else [""] * len(prompts)
        return [
            Asked(places, Probe.of_draft(prompt, draft, locate))
            for places, (prompt, _), draft in zip(repeats.values(), prompts, written, strict=True)
        ]
