"""The harness's `hf` as an engine: it scores on a prefix tree, takes δ and gives gradients."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.drafts import DraftRequest, as_draft, greedy_tokens, whole_answer
from deconiep_lm_eval.backends.engine import DRAFT_TOKENS, Engine
from deconiep_lm_eval.backends.memory import has_room_for
from deconiep_lm_eval.backends.scoring.prefill import Prefill
from deconiep_lm_eval.backends.scoring.request import Request, likelihoods
from deconiep_lm_eval.backends.token_engine import ScoredTokens, TokenEngine, answers_of, item_passages
from deconiep_lm_eval.harness.item_text import Draft, Generative, ItemText
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods, Likelihood


class HFEngine(TokenEngine):
    white_box: CausalLM

    def __init__(self, lm: CausalLM, standardise: bool = True) -> None:
        """`standardise` also computes each token's z-score, which only Min-K%++ needs."""
        super().__init__(lm)
        self.white_box, self._standardise = lm, standardise
        # Drafts that ran to their end. Each is the answer to the next request for it.
        self._finished: dict[str, str] = {}

    def load(self) -> CausalLM:
        # Loading draws random numbers, and sampled answers must not depend on what was cached.
        with torch.random.fork_rng(devices=[]):
            return self.white_box.load_weights()

    def unload(self) -> None:
        self.white_box.drop_weights()

    def fits_beside(self, other: Engine) -> bool:
        if not other.white_box:
            return super().fits_beside(other)
        return self.white_box.has_weights or not other.white_box.has_weights or has_room_for(self.white_box)

    def respond(self, kind: str, requests: Sequence[Any]) -> list[Any]:
        if kind != "generate_until":
            return self.load().respond(kind, requests)
        known = [self._finished.pop(digest(request.args), None) for request in requests]
        others = [request for request, text in zip(requests, known, strict=True) if text is None]
        generated = iter(self.load().respond(kind, others) if others else ())
        return [next(generated) if text is None else text for text in known]

    def draft(self, requests: Sequence[Generative]) -> list[Draft]:
        return self._drafts(requests, lambda batch, _: greedy_tokens(self.white_box, batch))

    def draft_and_score(
        self, requests: Sequence[Generative], texts: Sequence[ItemText]
    ) -> tuple[list[Draft], dict[ItemText, ItemLikelihoods]]:
        lm, known = self.load(), dict[Request, Likelihood]()
        lm.generation.forget_prefix()
        scoring = partial(likelihoods, softmax_dtype=lm.softmax_dtype, standardise=self._standardise)

        def generate(batch: list[DraftRequest], indices: list[int]) -> list[list[int]]:
            questions = [_requests(item_passages(lm, texts[i])[0]) for i in indices]
            prefill = Prefill(lm.scorer, questions, scoring, DRAFT_TOKENS)
            answers = greedy_tokens(lm, batch, prefill=prefill)
            drafted = (texts[i].with_draft(as_draft(lm, answer)) for i, answer in zip(indices, answers, strict=True))
            prefill.score_answers([_requests(answers_of(lm, text)) for text in drafted], answers)
            known.update(prefill.likelihoods)
            return answers

        drafts = self._drafts(requests, generate)
        scored = [*texts, *map(ItemText.with_draft, texts, drafts)]
        return drafts, dict(zip(scored, self.score(scored, known), strict=True))

    @torch.no_grad()
    def _drafts(
        self, requests: Sequence[Generative], generate: Callable[[list[DraftRequest], list[int]], list[list[int]]]
    ) -> list[Draft]:
        """Each request's draft, with its stop if it reaches one. `generate` takes a batch and its indices."""
        lm, encoded = self.load(), list(map(self.draft_request, requests))
        order = sorted(range(len(encoded)), key=lambda i: -len(encoded[i].prompt))

        def generate_all(size: int) -> list[list[int]]:
            batches = (order[start : start + size] for start in range(0, len(order), size))
            return [row for indices in batches for row in generate([encoded[i] for i in indices], indices)]

        answers = [answer for _, answer in sorted(zip(order, lm.within_memory(generate_all), strict=True))]
        for request, draft_request, answer in zip(requests, encoded, answers, strict=True):
            if (text := whole_answer(lm, request[1], draft_request.prompt, answer)) is not None:
                self._finished[digest(request)] = text
        return [as_draft(lm, answer) for answer in answers]

    def token_scores(self, requests: Sequence[Request]) -> list[Likelihood]:
        lm = self.load()
        options = lm.softmax_dtype, True, self._standardise
        scores = lm.within_memory(lambda size: dict(lm.scorer.token_scores(requests, size, *options)))
        return [scores[index] for index in range(len(requests))]


def _requests(passages: Sequence[ScoredTokens | None]) -> list[Request]:
    return [passage.request for passage in passages if passage]
