"""A model as a method sees it."""

from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.backends.perturbation import Perturbation
from deconiep_lm_eval.harness.item_spans import Template
from deconiep_lm_eval.harness.item_text import RequestGroup, items_in
from deconiep_lm_eval.runtime.errors import DeconIEPError

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    """The model that a method answers with. `seed` is for the method's random choices."""

    model: Model
    seed: int = 0
    given_reference: "Checkpoint | None" = None
    helpers: dict[str, Any] = field(default_factory=dict)
    counts: Counter[str] = field(default_factory=Counter)
    """The `items` that a detector has scored, and those that it `flagged`."""

    @property
    def lm(self) -> CausalLM:
        """The harness's `hf` model, with its weights."""
        return self.model.lm

    @property
    def reference(self) -> "Checkpoint":
        """The less contaminated model. Loading either model frees the other."""
        if self.given_reference is None:
            raise DeconIEPError("This method needs a reference. Add reference=MODEL to --model_args.")
        return self.given_reference

    def helper(self, name: str, load: Callable[[], T]) -> T:
        """A further model, which stays in memory beside the checkpoint until the method is done."""
        if name not in self.helpers:
            self.helpers[name] = load()
        return self.helpers[name]

    def plain(self, requests: Sequence[Any]) -> list[Any]:
        """The unchanged model's responses. They may come from a store, so no hook may be in place."""
        return self.model.respond(requests[0].request_type, requests) if requests else []

    def answer(self, requests: Sequence[Any], perturbation: Perturbation | None = None) -> list[Any]:
        """The responses of the model as it is now, with any hooks on it, and this δ on each prompt."""
        return self.model.respond_under(perturbation, requests)

    def routed(
        self, requests: Sequence[Any], flagged: Collection[RequestGroup], respond: Callable[[list[Any]], Sequence[Any]]
    ) -> list[Any]:
        """`respond` answers the flagged items, and the plain model all others."""
        chosen = [place for item in flagged for place in item.places]
        others = sorted(set(range(len(requests))).difference(chosen))
        found = dict(zip(others, self.plain([requests[place] for place in others]), strict=True))
        found |= zip(chosen, respond([requests[place] for place in chosen]), strict=True)
        return [found[place] for place in range(len(requests))]

    def items(self, requests: Sequence[Any], templates: Sequence[Template] = ()) -> list[RequestGroup]:
        """The items behind these requests."""
        return items_in(requests[0].request_type, requests, self.model.locator(templates)) if requests else []
