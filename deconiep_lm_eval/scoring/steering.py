"""One item under a δ of its own, with gradients. The shots before it are computed once, without."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from deconiep_lm_eval.perturbation.embedding import Perturbation
from deconiep_lm_eval.scoring.continuation import Continuation
from deconiep_lm_eval.scoring.request import KeysAndValues, Readout, Request, Tokens
from deconiep_lm_eval.scoring.rows import score_rows
from deconiep_lm_eval.scoring.scorer import Scorer
from deconiep_lm_eval.scoring.tree import PrefixTree, score_tree

# It bounds the memory of a backward pass, however long a passage is.
MAX_PERTURBED_TOKENS = 512
WITHOUT_REFINING = ", or score with refine_steps=0"


class Outcome(NamedTuple):
    """For each request: its log-likelihood, and by how much its targets fall short of being the greedy text."""

    totals: Tensor
    shortfalls: Tensor


class _Given(Perturbation):
    """Stands where a generator would, with δ already decided."""

    values: Tensor

    def delta(self, embeddings: Tensor, positions: Tensor | None = None, *_: Any) -> Tensor:
        return self.values if positions is None else self.values[positions.clamp_max(len(self.values) - 1)]


def with_own_tokens(requests: Sequence[Request], own: int) -> list[Request]:
    """The same δ for every choice: on the last `own` tokens of the prompt, or as many as all still have."""
    own = max(1, min(own, MAX_PERTURBED_TOKENS, *(len(request.prompt) for request in requests)))
    return [request._replace(plain=len(request.prompt) - own) for request in requests]


class Steering:
    def __init__(self, scorer: Scorer, perturbation: Perturbation, softmax_dtype: torch.dtype | None) -> None:
        self._scorer, self._softmax_dtype = scorer, softmax_dtype
        self._given = _Given(perturbation.generator, perturbation.zeta)
        self._shots: tuple[Tokens, KeysAndValues] = ((), [])
        self._continuation = Continuation(scorer.forward)

    def __call__(self, requests: Sequence[Request], delta: Tensor) -> Outcome:
        """An item is always a pass of its own. Refinement would magnify the rounding that a batch brings."""
        if torch.is_grad_enabled():
            self._scorer.require_gradients(WITHOUT_REFINING)
        self._given.values = delta
        readout = self._readout(requests)
        log_probs = readout.logits.log_softmax(-1, dtype=self._softmax_dtype)
        values = log_probs[readout.row, readout.token].float()
        best = log_probs.max(-1)
        # A target that only ties with an earlier token is not what the model writes.
        short = (best.values[readout.row].float() - values).clamp_min(1e-6) * (
            best.indices[readout.row] != readout.token
        )
        columns = torch.stack([values, short])
        # Not index_add, whose order of additions on a GPU differs from run to run.
        belongs = readout.request == torch.arange(len(requests), device=values.device)[:, None]
        return Outcome(*torch.where(belongs, columns[:, None], 0).sum(-1))

    def _readout(self, requests: Sequence[Request]) -> Readout:
        scorer, first = self._scorer, requests[0]
        alike = all(request.prompt == first.prompt for request in requests)
        if alike and not scorer.unshared_because:
            if all(request.length <= scorer.span for request in requests):
                tree = PrefixTree({index: request.without_plain() for index, request in enumerate(requests)})
                scorer.verify(requests, len(tree))
                if not scorer.unshared_because:
                    past = self._states_of(first.prompt[: first.plain])
                    (readout,) = score_tree(scorer.forward, self._given, tree, len(tree), past=past)
                    return readout
            else:
                scorer.note_past_span()
        if first.plain and scorer.may_share:
            reason = (
                self._continuation.obstacle(requests)
                if alike
                else "max_length cuts them at another place for each choice"
            )
            if not reason:
                return self._continuation.readout(requests, self._given)
            scorer.note_unshared(f"refinement goes back through an item's shots, since {reason}")
        (readout,) = score_rows(scorer.forward, self._given, dict(enumerate(requests)), len(requests))
        return readout

    @torch.no_grad()
    def _states_of(self, tokens: Tokens) -> KeysAndValues:
        if tokens and tokens != self._shots[0]:
            cache = self._scorer.forward.filled(DynamicCache(), tokens)
            self._shots = (tokens, [(layer.keys, layer.values) for layer in cache.layers])
        return self._shots[1] if tokens else []
