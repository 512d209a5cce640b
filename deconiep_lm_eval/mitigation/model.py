"""A rival method as a model of the harness."""

import dataclasses
import logging
from importlib.metadata import version
from typing import Any

from deconiep_lm_eval.harness.reader import Reader, model_identity
from deconiep_lm_eval.harness.reference import take_turns
from deconiep_lm_eval.harness.results import affecting_scores, mark_results_files, scope_response_cache
from deconiep_lm_eval.harness.sharing import SharingLM
from deconiep_lm_eval.mitigation.host import Host
from deconiep_lm_eval.mitigation.method import Method
from deconiep_lm_eval.perturbation.fingerprint import weights_fingerprint
from deconiep_lm_eval.scoring.scorer import Scorer
from deconiep_lm_eval.storage import digest

log = logging.getLogger(__name__)

_ITEMS_PER_SAVE = 256


class MethodLM(SharingLM):
    """`theirs` would load the reference, for a method that needs one."""

    def __init__(
        self,
        method: Method,
        theirs: dict[str, Any] | None,
        pretrained: Any,
        share_prefixes: bool = True,
        seed: int = 0,
        **arguments: Any,
    ) -> None:
        super().__init__(pretrained, **arguments)
        self.score_with(Scorer(self.model, None, self.mixed_precision_dtype, share_prefixes))
        batch_size = None if self.batch_size == "auto" else self.batch_size
        reader, reference = Reader("The checkpoint", lambda: (self, self._scorer), None, batch_size), None
        if theirs:
            reader, other = take_turns(self, self._scorer, arguments, theirs)
            reference = Host(other, self, theirs)
        own = {"pretrained": pretrained, **arguments}
        self._method, self._host = method, Host(reader, self, own, seed, reference)
        self.weights = weights_fingerprint(self.model)
        model = [self.weights, self.model.dtype, self.tokenizer_name, affecting_scores(arguments)]
        self._cache: Any = None
        self._scope = digest([method.name, dataclasses.asdict(method), seed, theirs and model_identity(theirs), *model])
        method.check(self._host)
        mark_results_files()

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        items, counts = self._host.asked(requests), self._host.counts
        found: dict[int, Any] = {}
        before, size = counts.copy(), _ITEMS_PER_SAVE if self._cache else max(1, len(items))
        try:
            for start in range(0, len(items), size):
                places = [place for item in items[start : start + size] for place in item.places]
                some = [requests[place] for place in places]
                found |= zip(places, self._method.respond(self._host, some), strict=True)
                for place, request in zip(places, some, strict=True) if self._cache else ():
                    self._cache.add_partial(request.request_type, request.args, found[place])
        finally:
            self._host.reader.loaded()  # The harness expects a model with weights.
        if counts["items"] > before["items"] and counts["flagged"] == before["flagged"]:
            log.warning(f"{self._method.name} flagged none of these {len(items)} items, so their scores are plain.")
        return [found[place] for place in range(len(requests))]

    loglikelihood_rolling = generate_until = loglikelihood

    def set_cache_hook(self, cache_hook: Any) -> None:
        """Not as `cache_hook`, through which `hf` would cache the plain answers that a method only starts from."""
        if cache_hook.dbdict is not None:
            scope_response_cache(cache_hook.dbdict, self._scope)
            self._cache = cache_hook

    def get_model_info(self) -> dict[str, Any]:
        ours = {"version": version("deconiep-lm-eval"), "method": self._method.name, "settings": self._method.summary}
        return {**super().get_model_info(), "deconiep": ours | dict(self._host.counts)}
