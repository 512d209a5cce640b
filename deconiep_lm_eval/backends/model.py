"""A model's plain view of items. Its weights are loaded only for what its store lacks."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import TYPE_CHECKING, Any, TypeVar

from lm_eval.utils import set_torch_seed

from deconiep_lm_eval.backends.engine import Engine
from deconiep_lm_eval.backends.score_store import ScoreStore
from deconiep_lm_eval.harness.item_spans import Locator
from deconiep_lm_eval.harness.item_text import Draft, Generative, ItemText, for_each_request, items_in
from deconiep_lm_eval.harness.option_order import Reordered, Rotation, rotations
from deconiep_lm_eval.runtime import progress
from deconiep_lm_eval.runtime.errors import DeconIEPError, UnsupportedError
from deconiep_lm_eval.runtime.keys import digest, undated
from deconiep_lm_eval.stats.gate import Gate
from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods

if TYPE_CHECKING:
    from deconiep_lm_eval.backends.causal_lm import CausalLM

T = TypeVar("T")


@dataclass(eq=False)
class Model:
    """`arguments` would load it again. Unless both fit, it takes turns in memory with its `others`."""

    label: str
    arguments: dict[str, Any]
    engine: Engine
    store: ScoreStore | None = None
    others: Sequence["Model"] = ()
    seed: int | None = None
    """With it, what is sampled does not depend on where an earlier run was killed."""
    logged: dict[str, str] = field(default_factory=dict)
    """Answers from someone else's run, by their `request_keys`. They are used, and never stored."""

    def loaded(self, alone: bool = False) -> Engine:
        """`alone` leaves the memory to a backward pass."""
        for other in self.others:
            if alone or not self.engine.fits_beside(other.engine):
                other.engine.unload()
        self.engine.load()
        return self.engine

    @property
    def encoder(self) -> "CausalLM":
        """Its tokenizer and config, with or without the weights."""
        if self.engine.encoder is None:
            raise UnsupportedError(f"{self.label} runs on an engine that does not show its tokens. Use hf.")
        return self.engine.encoder

    @property
    def lm(self) -> "CausalLM":
        """With the weights, for δ and gradients."""
        if self.engine.white_box is None:
            raise UnsupportedError(f"{self.label} runs on an engine that takes no δ and gives no gradients. Use hf.")
        self.loaded(alone=True)
        return self.engine.white_box

    def locator(self, gate: Gate | None = None) -> Locator:
        """It finds an item's own text as this gate was set to."""
        return Locator(gate.templates if gate else (), self.engine.markers(), not gate or gate.reads_documents)

    def score(self, texts: Sequence[ItemText]) -> list[ItemLikelihoods]:
        # In the order of their text, items that share shots are in the same pass.
        found = self._stored({text.key: text for text in sorted(texts)}, self._read, "reads")
        return [ItemLikelihoods.from_record(found[text.key]) for text in texts]

    def reordered(self, rotations: Sequence[Rotation | None]) -> list[Reordered | None]:
        readings = iter(self.score([each.text for each in rotations if each]))
        return [each and Reordered(each.shift, next(readings).totals) for each in rotations]

    def reordered_for(self, gate: Gate, texts: Sequence[ItemText]) -> list[Reordered | None]:
        """Nothing is read unless this gate weighs it."""
        return self.reordered(rotations(texts, gate.shared_options) if gate.signal == "order" else [None] * len(texts))

    def is_tuned_from(self, reference: "Model | None") -> bool:
        """As far as their shapes tell."""
        own = self.engine.architecture()
        return bool(own and reference and own == reference.engine.architecture())

    def drafts(self, requests: Sequence[Generative]) -> list[Draft]:
        keys = draft_keys(requests)
        found = self._stored(dict(zip(keys, requests, strict=True)), self.engine.draft, "drafts")
        return [Draft(*found[key]) for key in keys]

    def draft_and_score(self, items: Sequence[tuple[Generative, ItemText]]) -> list[Draft]:
        """As `drafts`. The store also keeps any readings that come with them."""

        def compute(some: list[tuple[Generative, ItemText]]) -> list[Draft]:
            drafts, readings = self.engine.draft_and_score(*zip(*some, strict=True))
            self._check_numbers(readings.values())
            if self.store:
                self.store.keep({text.key: reading for text, reading in readings.items()})
            return drafts

        keys = draft_keys(request for request, _ in items)
        found = self._stored(dict(zip(keys, items, strict=True)), compute, "drafts")
        return [Draft(*found[key]) for key in keys]

    def respond(self, kind: str, requests: Sequence[Any], locate: Locator | None = None) -> list[Any]:
        """The harness's responses. Log-likelihoods come from the readings of the items as `locate` finds them."""
        if kind == "loglikelihood":
            items = items_in(kind, requests, locate or self.locator())
            answers = [reading.answers for reading in self.score([item.text for item in items])]
            return [(answer.total, answer.greedy) for answer in for_each_request(requests, items, answers)]
        keys = request_keys(kind, requests)
        work = {key: request for key, request in zip(keys, requests, strict=True) if key not in self.logged}
        found = self._stored(work, partial(self.engine.respond, kind), "answers") | self.logged
        return [found[key] for key in keys]

    def lacking(self, keys: Iterable[str]) -> list[str]:
        """Those that would have to be computed."""
        wanted = list(dict.fromkeys(keys))
        held = self.store.held(wanted) if self.store else set()
        return [key for key in wanted if key not in held and key not in self.logged]

    def _read(self, texts: Sequence[ItemText]) -> list[ItemLikelihoods]:
        self._check_numbers(readings := self.engine.score(texts))
        return readings

    def _check_numbers(self, readings: Iterable[ItemLikelihoods]) -> None:
        if any(math.isnan(each.total) for reading in readings for part in reading for each in part):
            raise DeconIEPError(f"{self.label}'s scores are NaN. Check its weights, or use dtype=float32.")

    def _stored(self, work: dict[str, T], compute: Callable[[list[T]], Sequence[Any]], verb: str) -> dict[str, Any]:
        found = self.store.find(list(work)) if self.store else {}
        missing = [key for key in work if key not in found]
        with progress.step(f"{self.label} {verb}", len(missing)) as advance:
            for start in range(0, len(missing), self.engine.items_per_call):
                self.loaded()
                keys = missing[start : start + self.engine.items_per_call]
                if self.seed is not None:
                    set_torch_seed(int(digest([self.seed, keys[0]])[:8], 16))
                new = dict(zip(keys, compute([work[key] for key in keys]), strict=True))
                if self.store:
                    self.store.keep(new)
                found |= new
                advance(len(keys))
        return found


def take_turns(*models: Model) -> None:
    """From now on, loading one of them frees those that it does not fit beside."""
    for model in models:
        model.others = [other for other in models if other is not model]


def draft_keys(requests: Iterable[Generative]) -> list[str]:
    return [digest(["draft", undated(prompt), options]) for prompt, options in requests]


def request_keys(kind: str, requests: Iterable[Any]) -> list[str]:
    """The harness asks for several samples by repeating one request, so each repeat has a key of its own."""
    runs = (enumerate(same) for _, same in groupby(requests, id))
    return [digest([kind, *map(undated, request.args), repeat]) for run in runs for repeat, request in run]
