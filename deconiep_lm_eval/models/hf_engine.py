"""The harness's `hf` as an engine: one pass over a prefix tree for each reading, with δ and gradients."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from deconiep_lm_eval.detection.item_text import Draft, Generative
from deconiep_lm_eval.keys import digest
from deconiep_lm_eval.models.causal_lm import CausalLM
from deconiep_lm_eval.models.drafts import as_draft, greedy_tokens, whole_answer
from deconiep_lm_eval.models.engine import Engine
from deconiep_lm_eval.models.identity import model_key
from deconiep_lm_eval.models.model import Model
from deconiep_lm_eval.models.room import has_room_for
from deconiep_lm_eval.models.score_store import ScoreStore
from deconiep_lm_eval.models.token_engine import TokenEngine
from deconiep_lm_eval.scoring.likelihood import Likelihood
from deconiep_lm_eval.scoring.request import Request


class HFEngine(TokenEngine):
    white_box: CausalLM

    def __init__(self, lm: CausalLM, standardise: bool = True) -> None:
        """Only Min-K%++ needs what `standardise` adds."""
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
        written = iter(self.load().respond(kind, others) if others else ())
        return [next(written) if text is None else text for text in known]

    @torch.no_grad()
    def draft(self, requests: Sequence[Generative]) -> list[Draft]:
        """With its stop, if it reaches one."""
        lm, asked = self.load(), list(map(self._draft_request, requests))
        order = sorted(range(len(asked)), key=lambda at: -len(asked[at].prompt))

        def write(size: int) -> list[list[int]]:
            batches = ([asked[at] for at in order[start : start + size]] for start in range(0, len(order), size))
            return [row for batch in batches for row in greedy_tokens(lm, batch)]

        answers = [answer for _, answer in sorted(zip(order, lm.within_memory(write), strict=True))]
        for request, own, answer in zip(requests, asked, answers, strict=True):
            if (text := whole_answer(lm, request[1], own.prompt, answer)) is not None:
                self._finished[digest(request)] = text
        return [as_draft(lm, answer) for answer in answers]

    def token_scores(self, requests: Sequence[Request]) -> list[Likelihood]:
        lm = self.load()
        options = lm.softmax_dtype, True, self._standardise
        found = lm.within_memory(lambda size: dict(lm.scorer.token_scores(requests, size, *options)))
        return [found[index] for index in range(len(requests))]


def hf_model(label: str, arguments: dict[str, Any], scores: Path | None, batch_size: int | None = None) -> Model:
    """With its scores kept in the folder `scores`. A model that cannot be found is refused here."""
    usual: dict[str, Any] = {"batch_size": batch_size or "auto"}
    engine = HFEngine(CausalLM(**usual | arguments))
    return Model(label, arguments, engine, ScoreStore(scores, model_key(arguments)) if scores else None)
