"""Scoring items, each under its δ, with gradients. The shots before them are computed once, with none."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from transformers import DynamicCache

from deconiep_lm_eval.backends.perturbation import GivenDelta
from deconiep_lm_eval.backends.scoring.continuation import Continuation
from deconiep_lm_eval.backends.scoring.request import KeysAndValues, Readout, Request, Tokens
from deconiep_lm_eval.backends.scoring.rows import score_rows
from deconiep_lm_eval.backends.scoring.scorer import Scorer
from deconiep_lm_eval.backends.scoring.tree import PrefixTree, score_tree

# It bounds the memory of a backward pass, however long a passage is.
MAX_PERTURBED_TOKENS = 512
WITHOUT_REFINING = ", or score with refine_steps=0"
_CUT_UNEVENLY = "max_length cuts them at another place for each choice"
# One item's requests, with δ on the same tokens of each.
ItemRequests = Sequence[Request]


class SteeredScores(NamedTuple):
    """For each request: its log-likelihood, and by how much its targets fall short of being the greedy text."""

    totals: Tensor
    shortfalls: Tensor


def with_delta_on_last(requests: Sequence[Request], count: int) -> list[Request]:
    """The requests with δ on the last `count` tokens of each prompt, or on as many as all of them have."""
    count = max(1, min(count, MAX_PERTURBED_TOKENS, *(len(request.prompt) for request in requests)))
    return [request._replace(plain=len(request.prompt) - count) for request in requests]


class Steering:
    def __init__(self, scorer: Scorer, zeta: float, softmax_dtype: torch.dtype | None) -> None:
        self._scorer, self._softmax_dtype = scorer, softmax_dtype
        self._perturbation = GivenDelta(zeta)
        self._shots: tuple[Tokens, KeysAndValues] = ((), [])
        self._continuation = Continuation(scorer.forward)

    @property
    def model(self) -> torch.nn.Module:
        """Never kept here, or its weights would stay in memory while another model loads."""
        return self._scorer.forward.model

    def passes(self, items: Sequence[ItemRequests], max_items: int) -> Iterator[list[int]]:
        """Yield each pass's item indices: up to `max_items` with the same shots, and no more than fill the device."""
        scorer, group, tokens = self._scorer, list[int](), 0
        scorer.verify([request for item in items for request in item], scorer.pass_tokens)
        for index in sorted(range(len(items)), key=lambda index: _shots_of(items[index])):
            item = items[index]
            size = len(item[0].prompt) - item[0].plain + sum(len(request.rest) for request in item)
            size = size if self._fits_a_tree(item) else scorer.pass_tokens
            full = len(group) == max_items or tokens + size > scorer.pass_tokens
            if group and (full or _shots_of(item) != _shots_of(items[group[0]])):
                yield group
                group, tokens = [], 0
            group.append(index)
            tokens += size
        if group:
            yield group

    def __call__(self, items: Sequence[ItemRequests], deltas: Sequence[Tensor]) -> list[SteeredScores]:
        """Each item's scores under its δ. The items must be those of one of `passes`."""
        sizes = [len(item) for item in items]
        readouts = self._readouts(items, [delta.to(self._scorer.forward.device) for delta in deltas])
        parts = torch.cat([self._totals_and_shortfalls(*pair) for pair in readouts], dim=1)
        return [SteeredScores(*part) for part in parts.cpu().split(sizes, dim=1)]

    def _totals_and_shortfalls(self, readout: Readout, requests: int) -> Tensor:
        log_probs = readout.logits.log_softmax(-1, dtype=self._softmax_dtype)
        values = log_probs[readout.row, readout.token].float()
        best = log_probs.detach().max(-1)
        # A target that only ties with an earlier token is not what the model writes.
        is_missed = best.indices[readout.row] != readout.token
        short = (best.values[readout.row].float() - values.detach()).clamp_min(1e-6) * is_missed
        # Not index_add, whose order of additions on a GPU differs from run to run.
        belongs = readout.request == torch.arange(requests, device=values.device)[:, None]
        return torch.where(belongs, torch.stack([values, short])[:, None], 0).sum(-1)

    def _readouts(self, items: Sequence[ItemRequests], deltas: Sequence[Tensor]) -> list[tuple[Readout, int]]:
        """The items' readouts, each with the number of requests that it covers."""
        scorer = self._scorer
        if torch.is_grad_enabled():
            scorer.require_gradients(WITHOUT_REFINING)
        if all(map(self._fits_a_tree, items)):
            requests = [request for item in items for request in item]
            owners = [owner for owner, item in enumerate(items) for _ in item]
            tree = PrefixTree({index: request.without_plain() for index, request in enumerate(requests)}, owners)
            scorer.verify(requests, len(tree))
            if not scorer.unshared_because:
                past, joined = self._states_of(_shots_of(items[0])), torch.cat(list(deltas))
                nodes = tree.in_prompt.nonzero()[:, 0].to(joined.device)
                self._perturbation.values = joined.new_zeros(len(tree), joined.shape[1]).index_copy(0, nodes, joined)
                (readout,) = score_tree(scorer.forward, self._perturbation, tree, len(tree), past=past)
                return [(readout, len(requests))]
        return [(self._alone(item, delta), len(item)) for item, delta in zip(items, deltas, strict=True)]

    def _fits_a_tree(self, requests: ItemRequests) -> bool:
        within_span = all(request.length <= self._scorer.span for request in requests)
        return _are_alike(requests) and within_span and not self._scorer.unshared_because

    def _alone(self, requests: ItemRequests, delta: Tensor) -> Readout:
        scorer, alike, self._perturbation.values = self._scorer, _are_alike(requests), delta
        if alike and not scorer.unshared_because:
            scorer.note_past_span()
        if requests[0].plain and scorer.may_share:
            reason = self._continuation.obstacle(requests) if alike else _CUT_UNEVENLY
            if not reason:
                return self._continuation.readout(requests, self._perturbation)
            scorer.note_unshared(f"refinement goes back through an item's shots, since {reason}")
        (readout,) = score_rows(scorer.forward, self._perturbation, dict(enumerate(requests)), len(requests))
        return readout

    @torch.no_grad()
    def _states_of(self, tokens: Tokens) -> KeysAndValues:
        if tokens and tokens != self._shots[0]:
            cache = self._scorer.forward.filled(DynamicCache(), tokens)
            self._shots = (tokens, [(layer.keys, layer.values) for layer in cache.layers])
        return self._shots[1] if tokens else []


def _shots_of(requests: ItemRequests) -> Tokens:
    return requests[0].prompt[: requests[0].plain]


def _are_alike(requests: ItemRequests) -> bool:
    return all(request.prompt == requests[0].prompt for request in requests)
