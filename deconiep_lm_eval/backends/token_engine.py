"""Engines that take token ids. All of them score the very tokens that `hf` does."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from lm_eval.models.utils import normalize_gen_kwargs

from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.chat import chat_prompt
from deconiep_lm_eval.backends.drafts import DraftRequest
from deconiep_lm_eval.backends.engine import Engine, draft_room
from deconiep_lm_eval.backends.item_tokens import ScoredTokens, item_passages
from deconiep_lm_eval.backends.scoring.request import Request
from deconiep_lm_eval.harness.item_text import Generative, ItemText
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods
from deconiep_lm_eval.stats.likelihood import UNSCORED, Likelihood

# Not the vocabulary, which tuning often extends.
_ARCHITECTURE = ("model_type", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")


class TokenEngine(Engine):
    """An engine that is given token ids, which `encoder` makes. A new back end writes:

    - `token_scores(requests)`: for each `Request`, the `Likelihood` of its targets, with `log_probs` for each token.
    - `respond(kind, requests)`: the harness's response to each request.
    - `draft(requests)`: for each prompt, the opening of its greedy answer as a `Draft`.
    - `load()`, and `unload()` if it holds weights. `load` is called before every batch, so it must be idempotent.

    `InferenceEngine` writes the first three for a back end that scores whole sequences.
    """

    encoder: CausalLM

    def __init__(self, encoder: CausalLM) -> None:
        self.encoder, self.max_gen_toks = encoder, encoder.max_gen_toks

    def token_scores(self, requests: Sequence[Request]) -> list[Likelihood]:
        raise NotImplementedError

    def chat_template(self) -> Callable[..., str]:
        if not self.encoder.tokenizer.chat_template:
            raise DeconIEPError(f"'{self.encoder.pretrained}' has no chat template. Drop --apply_chat_template.")
        return partial(chat_prompt, self.encoder)

    def markers(self) -> list[str]:
        added = self.encoder.tokenizer.added_tokens_decoder.values()
        return [token.content for token in added if token.content.strip()]

    def architecture(self) -> tuple[Any, ...]:
        config = self.encoder.config.get_text_config()
        return tuple(getattr(config, name, None) for name in _ARCHITECTURE)

    def check(self, request: Any) -> None:
        if request.request_type == "generate_until":
            options = normalize_gen_kwargs(request.args[1], self.max_gen_toks)
            self.encoder.encode_prompt(request.args[0], options["max_gen_toks"])

    def score(
        self, texts: Sequence[ItemText], known: Mapping[Request, Likelihood] | None = None
    ) -> list[ItemLikelihoods]:
        """Each item's log-likelihoods. Requests that are in `known` are not computed again."""
        items = [item_passages(self.encoder, text) for text in texts]
        scores = dict(known or {})
        requests = {passage.request: None for item in items for part in item for passage in part if passage}
        missing = [request for request in requests if request not in scores]
        scores |= zip(missing, self.token_scores(missing), strict=True)

        def likelihood(passage: ScoredTokens | None) -> Likelihood:
            return scores[passage.request].at(passage.positions) if passage else UNSCORED

        return [ItemLikelihoods(*([*map(likelihood, part)] for part in item)) for item in items]

    def draft_request(self, request: Generative) -> DraftRequest:
        options = normalize_gen_kwargs(request[1], self.max_gen_toks)
        max_tokens = draft_room(options, self.encoder.think_end_token is not None)
        return DraftRequest(self.encoder.encode_prompt(request[0], max_tokens), options["until"], max_tokens)
