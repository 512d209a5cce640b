"""A rival method as a model of the harness."""

import dataclasses
from importlib.metadata import version
from typing import Any

from deconiep_lm_eval.credentials import without_secrets
from deconiep_lm_eval.harness.reader import Reader, model_identity
from deconiep_lm_eval.harness.reference import take_turns
from deconiep_lm_eval.harness.results import mark_results_files, scope_response_cache
from deconiep_lm_eval.harness.sharing import SharingLM
from deconiep_lm_eval.mitigation.host import Host
from deconiep_lm_eval.mitigation.method import Method
from deconiep_lm_eval.perturbation.fingerprint import weights_fingerprint
from deconiep_lm_eval.scoring.scorer import Scorer
from deconiep_lm_eval.storage import digest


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
        model = [weights_fingerprint(self.model), self.model.dtype, self.tokenizer_name, without_secrets(arguments)]
        self._scope = digest([method.name, dataclasses.asdict(method), seed, theirs and model_identity(theirs), *model])
        method.check(self._host)
        mark_results_files()

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        try:
            return self._method.respond(self._host, requests) if requests else []
        finally:
            self._host.reader.loaded()  # The harness expects a model with weights.

    loglikelihood_rolling = generate_until = loglikelihood

    def set_cache_hook(self, cache_hook: Any) -> None:
        """The hook is not kept: it would cache the plain answers that a method only starts from."""
        if cache_hook.dbdict is not None:
            scope_response_cache(cache_hook.dbdict, self._scope)

    def get_model_info(self) -> dict[str, Any]:
        ours = {"version": version("deconiep-lm-eval"), "method": self._method.name, "settings": self._method.summary}
        return {**super().get_model_info(), "deconiep": ours}
