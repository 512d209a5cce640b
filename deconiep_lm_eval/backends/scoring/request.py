"""A request as tokens, the logits that answer it, and the log-likelihood that they give."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from deconiep_lm_eval.stats.likelihoods import Likelihood

Tokens = tuple[int, ...]
KeysAndValues = list[tuple[Tensor, Tensor]]


class Request(NamedTuple):
    """Tokens to score: the model takes `prompt + rest`, and its last outputs predict `targets`.

    Only `prompt[plain:]` gets δ, and the generator sees no other token. `guide` is empty, or has a token for each.
    """

    prompt: Tokens
    rest: Tokens
    targets: Tokens
    plain: int = 0
    guide: Tokens = ()

    @classmethod
    def fitted(
        cls, context: Sequence[int], continuation: Sequence[int], max_length: int, perturb_all: bool = False
    ) -> "Request":
        """The request for a continuation, cut on the left as in the harness, so that δ is of what the model sees."""
        inputs = (*context, *continuation)[-(max_length + 1) : -1]
        boundary = len(inputs) if perturb_all else len(inputs) - len(continuation) + 1
        return cls(inputs[:boundary], inputs[boundary:], tuple(continuation))

    def without_plain(self) -> "Request":
        """The request that is left once the plain tokens are in a cache."""
        return Request(self.prompt[self.plain :], self.rest, self.targets, 0, self.guide)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.rest)


class Readout(NamedTuple):
    """One pass's logits: `logits[row[i]]` predicts `token[i]`, which is target `offset[i]` of request `request[i]`."""

    logits: Tensor
    row: Tensor
    request: Tensor
    offset: Tensor
    token: Tensor


def likelihoods(
    readouts: Iterable[Readout], requests: Sequence[Request], softmax_dtype: torch.dtype | None, standardise: bool
) -> Iterator[tuple[int, Likelihood]]:
    """Yield each request's index and likelihood, as soon as all its targets are scored."""
    unfinished: dict[int, list[tuple[float, float, bool]]] = defaultdict(list)
    for readout in readouts:
        log_probs = readout.logits.log_softmax(-1, dtype=softmax_dtype)
        values = log_probs[readout.row, readout.token]
        greedy = log_probs.argmax(-1)[readout.row] == readout.token
        z_scores = _standardised(values, log_probs, readout.row) if standardise else values
        targets = list(zip(*(column.tolist() for column in (readout.request, values, z_scores, greedy)), strict=True))
        del readout, log_probs  # Not to be held during the next pass.
        for index, value, z_score, is_greedy in targets:
            unfinished[index].append((value, z_score, is_greedy))
            if len(unfinished[index]) == len(requests[index].targets):
                parts, standardised, matches = map(list, zip(*unfinished.pop(index), strict=True))
                # Rounded as `hf` rounds it: in bfloat16, ties between choices move accuracy.
                total = float(torch.tensor(parts, dtype=values.dtype).sum())
                yield index, Likelihood(total, all(matches), len(parts), parts[0], parts, standardised * standardise)


def _standardised(values: Tensor, log_probs: Tensor, row: Tensor) -> Tensor:
    """(log p(token) − mean) / deviation of log p under the model's next-token distribution, as in Min-K%++."""
    moments = []
    for part in log_probs.split(16):  # A few rows at a time stay in the processor's cache.
        logs = part.float().clamp_min(-80)
        weighted = logs.exp() * logs
        moments.append(torch.stack([weighted.sum(-1), (weighted * logs).sum(-1)]))
    mean, square = torch.cat(moments, dim=1)[:, row]
    return (values - mean) / (square - mean.square()).clamp_min(1e-8).sqrt()
