"""What `lm_eval --model deconiep` does when `method=` names a rival."""

import dataclasses
import logging
from collections.abc import Callable, Mapping
from typing import Any

from deconiep_lm_eval.backends.identity import model_key, weights_fingerprint
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.decontamination.saved_generator import SavedGenerator
from deconiep_lm_eval.methods import make_method, method_class
from deconiep_lm_eval.methods.base.checkpoint import Checkpoint
from deconiep_lm_eval.runtime.errors import DeconIEPError

log = logging.getLogger(__name__)
_ITEMS_PER_SAVE = 256


class RivalScoring:
    """A rival on one checkpoint. `record` is what `compare` tuned; it or a generator says where the reference is."""

    def __init__(
        self,
        model: Model,
        name: str,
        settings: dict[str, Any],
        record: Mapping[str, Any],
        saved: SavedGenerator | None,
        find_reference: Callable[[Mapping[str, Any]], Model],
        seed: int,
    ) -> None:
        fields = {field.name for field in dataclasses.fields(method_class(name))}
        if unused := sorted(settings.keys() & {"zeta", "refine_steps"} - fields):
            raise DeconIEPError(f"method={name} has no {unused[0]}. Remove it from --model_args.")
        self.method = method = make_method(name, settings).beside(saved)
        tuned_for = record.get("checkpoint_fingerprint", saved and saved.provenance.checkpoint_fingerprint)
        if "reference_arguments" not in record:
            named = {"reference_arguments": {"pretrained": saved and saved.provenance.reference}}
            record = (saved and saved.provenance.gate) or named
        reference = find_reference(record) if method.needs_reference else None
        method.check_helpers(model.arguments.get("device"))
        self.checkpoint = Checkpoint(model, seed, Checkpoint(reference) if reference else None)
        self.settings = [name, dataclasses.asdict(method), seed, reference and model_key(reference.arguments)]
        self._cache: Any = None
        model.encoder.load_weights().perturb_with(None)
        if tuned_for not in (None, weights_fingerprint(model.encoder.model)):
            log.warning(
                f"{name} was tuned for other weights than these, or they are quantised or offloaded otherwise. Its "
                "settings may mean nothing here. Tune it for this checkpoint."
            )
        method.check(self.checkpoint)

    def use_cache(self, cache_hook: Any) -> None:
        """Cache the method's answers. The model's hook would cache the plain ones that it only starts from."""
        self._cache = cache_hook

    def may_use_cached(self, requests: list[Any]) -> bool:
        return True

    def respond(self, kind: str, requests: list[Any], disable_tqdm: bool) -> list[Any]:
        items, counts = self.checkpoint.items(requests), self.checkpoint.counts
        found: dict[int, Any] = {}
        before, size = counts.copy(), _ITEMS_PER_SAVE if self._cache else max(1, len(items))
        for start in range(0, len(items), size):
            places = [place for item in items[start : start + size] for place in item.places]
            found |= zip(places, self.method.respond(self.checkpoint, [requests[at] for at in places]), strict=True)
            for place in places if self._cache else ():
                self._cache.add_partial(kind, requests[place].args, found[place])
        if counts["items"] > before["items"] and counts["flagged"] == before["flagged"]:
            log.warning(f"{self.method.name} flagged none of these {len(items)} items, so their scores are plain.")
        return [found[place] for place in range(len(requests))]

    def info(self) -> dict[str, Any]:
        return {"method": self.method.name, "settings": self.method.summary, **self.checkpoint.counts}
