"""Scores requests by the cheapest path that is exact for the model. Training uses it too, with gradients."""

import logging
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from deconiep_lm_eval.backends.perturbation import Perturbation
from deconiep_lm_eval.backends.scoring import exactness
from deconiep_lm_eval.backends.scoring.forward import Forward
from deconiep_lm_eval.backends.scoring.request import Readout, Request, likelihoods
from deconiep_lm_eval.backends.scoring.rows import score_rows
from deconiep_lm_eval.backends.scoring.tree import PrefixTree, score_tree
from deconiep_lm_eval.stats.likelihoods import Likelihood

log = logging.getLogger(__name__)


def tokens_per_pass(device: torch.device) -> int:
    return 256 if device.type == "cpu" else 2048


class Scorer:
    def __init__(
        self,
        model: Any,
        perturbation: Perturbation | None = None,
        autocast: torch.dtype | None = None,
        share: bool = True,
    ) -> None:
        self.forward = Forward(model, autocast)
        self.perturbation = perturbation
        self.span = exactness.attention_span(model)
        # Attention within a pass is dense, so a pass is only as long as it takes to keep the device busy.
        self.pass_tokens = tokens_per_pass(self.forward.device)
        self.unshared_because: str | None = None if share else "share_prefixes=False"
        self._verified = (0, 0)
        self.may_share = share
        self._partly_unshared: list[str] = []
        self._has_gradients = False
        if reason := exactness.obstacle(lambda: exactness.head_obstacle(self.forward)):
            self.forward.narrow_head = False
            log.info(f"The vocabulary head runs at every position: on fewer, {reason}.")
        if share:
            self._stop_sharing_if(exactness.obstacle(lambda: exactness.design_obstacle(self.forward)))

    def _stop_sharing_if(self, reason: str | None) -> None:
        if reason:
            self.unshared_because = reason
            log.warning(
                f"Sharing prefixes would not be exact for this model: {reason}. "
                "Each request is scored on its own, which is exact but slower."
            )

    def note_unshared(self, reason: str) -> None:
        """Warn, once for each reason, that some requests share no prefix. The others go on sharing."""
        if reason not in self._partly_unshared:
            self._partly_unshared.append(reason)
            log.warning(f"Some requests share no prefix, which is exact but slower: {reason}.")

    def note_past_span(self) -> None:
        self.note_unshared(f"requests longer than the model's attention window ({self.span} tokens) go on their own")

    @property
    def why_any_unshared(self) -> str | None:
        return self.unshared_because or "; ".join(self._partly_unshared) or None

    def require_gradients(self, alternative: str = "") -> None:
        if not self._has_gradients:
            exactness.check_gradients(self.forward, alternative)
            self._has_gradients = True

    def verify(self, requests: Sequence[Request], pass_tokens: int) -> None:
        """Stop sharing if a trial at this size is inexact. A window that no config names shows only at length."""
        longest = max((r for r in requests if r.length <= self.span), key=lambda r: r.length, default=None)
        if self.unshared_because or longest is None:
            return
        if longest.length > self._verified[0] or pass_tokens > self._verified[1]:
            length, width = max(longest.length, 2, self._verified[0]), max(pass_tokens, self._verified[1])
            tokens = list(islice(cycle(longest.prompt + longest.rest), length))
            self._stop_sharing_if(exactness.obstacle(lambda: exactness.tree_obstacle(self.forward, tokens, width)))
            self._verified = (length, width)  # Not before: a trial that ran out of memory showed nothing.

    def readouts(self, requests: Sequence[Request], batch_size: int, share: bool = True) -> Iterator[Readout]:
        """Yield a readout for each pass. A pass holds no more tokens than `batch_size` of the longest request."""
        shared = {i: r for i, r in enumerate(requests) if share and r.length <= self.span}
        if shared and not self.unshared_because:
            tree = PrefixTree(shared)
            # With gradients every activation is kept anyway, and checkpointing cannot replay a cache.
            pass_tokens = len(tree)
            if not torch.is_grad_enabled():
                longest = max(request.length for request in shared.values())
                pass_tokens = min(pass_tokens, self.pass_tokens, batch_size * longest)
            self.verify(requests, pass_tokens)
            if not self.unshared_because:
                yield from score_tree(self.forward, self.perturbation, tree, pass_tokens)
        if self.unshared_because:
            shared = {}
        elif share and len(shared) < len(requests):
            self.note_past_span()
        alone = {i: r for i, r in enumerate(requests) if i not in shared}
        yield from score_rows(self.forward, self.perturbation, alone, batch_size)

    @torch.no_grad()
    def token_scores(
        self,
        requests: Sequence[Request],
        batch_size: int,
        softmax_dtype: torch.dtype | None,
        share: bool = True,
        standardise: bool = False,
    ) -> Iterator[tuple[int, Likelihood]]:
        yield from likelihoods(self.readouts(requests, batch_size, share), requests, softmax_dtype, standardise)

    def log_likelihoods(self, requests: Sequence[Request], batch_size: int) -> Tensor:
        """Each request's summed log-probability, in float32, with gradients where they are enabled."""
        totals = torch.zeros(len(requests), device=self.forward.device)
        for readout in self.readouts(requests, batch_size):
            log_probs = readout.logits.log_softmax(-1, dtype=torch.float32)[readout.row, readout.token]
            totals = totals.index_add(0, readout.request.to(totals.device), log_probs.to(totals.device))
        return totals
