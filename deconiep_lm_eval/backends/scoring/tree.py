"""The shared path: requests merged into a prefix tree, so that each distinct token is computed once.

The tree is laid out depth first and cut into passes. Within a pass, a mask shows each token its ancestors
alone. Between passes, the key-value cache keeps just the ancestors of the next token, so memory depends on
the longest request and not on how many there are.
"""

from array import array
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F
from transformers import DynamicCache

from deconiep_lm_eval.backends.perturbation import Edit, Memory, Perturbation
from deconiep_lm_eval.backends.scoring.forward import Forward
from deconiep_lm_eval.backends.scoring.request import KeysAndValues, Readout, Request
from deconiep_lm_eval.runtime.prefixes import common_prefix


def _shared_length(a: Request, b: Request) -> int:
    # The same token is another node in a prompt than after one: only the first gets δ.
    if a.plain != b.plain or a.guide != b.guide:
        return min(a.plain, b.plain, len(common_prefix([a.prompt, b.prompt])))
    if a.prompt != b.prompt:
        return len(common_prefix([a.prompt, b.prompt]))
    return len(a.prompt) + len(common_prefix([a.rest, b.rest]))


class PrefixTree:
    """The requests' distinct tokens as nodes, numbered depth first: j is an ancestor of i when j <= i < end[j].

    With `owners`, only requests of one owner share nodes, and each owner's follow those of the one before.
    """

    def __init__(self, requests: Mapping[int, Request], owners: Sequence[int] = ()) -> None:
        token, guide, position, in_prompt, end, targets = (array("q") for _ in range(6))
        path: list[int] = []
        previous, last = Request((), (), ()), 0
        self._last_node: dict[int, int] = {}

        def close_branch(depth: int) -> None:
            for node in path[depth:]:
                end[node] = len(token)
            del path[depth:]

        for owner, request, index in sorted((owners[i] if owners else 0, r, i) for i, r in requests.items()):
            shared = _shared_length(previous, request) if owner == last else 0
            close_branch(shared)
            depths = range(shared, request.length)
            path.extend(range(len(token), len(token) + len(depths)))
            token.extend((request.prompt + request.rest)[shared:])
            guided = request.prompt[: request.plain] + request.guide if request.guide else request.prompt
            guide.extend((guided + request.rest)[shared:])
            position.extend(depths)
            in_prompt.extend(request.plain <= depth < len(request.prompt) for depth in depths)
            end.extend(depths)
            first = request.length - len(request.targets)
            for offset, target in enumerate(request.targets):
                targets.extend((path[first + offset], index, offset, target))
            previous, last, self._last_node[index] = request, owner, path[-1] if path else -1
        close_branch(0)

        self.token, self.guide, self.position, self.in_prompt, self.end = (
            torch.from_numpy(np.asarray(column)) for column in (token, guide, position, in_prompt, end)
        )
        table = torch.from_numpy(np.asarray(targets)).view(-1, 4)
        self._targets = table[table[:, 0].argsort(stable=True)].T.contiguous()

    def __len__(self) -> int:
        return len(self.token)

    def nodes_of(self, request: int) -> Tensor:
        """The nodes on the path of the request with this index."""
        last = self._last_node[request]
        return (self.end[: last + 1] > last).nonzero()[:, 0]

    def targets(self, start: int, stop: int) -> Tensor:
        """Four rows, with the node, request, offset and token of each target that these nodes predict."""
        first, last = torch.searchsorted(self._targets[0], torch.tensor([start, stop])).tolist()
        return self._targets[:, first:last]


def score_tree(
    forward: Forward,
    perturbation: Perturbation | None,
    tree: PrefixTree,
    pass_tokens: int,
    first_pass: int = 0,
    past: KeysAndValues | None = None,
    kept: list[KeysAndValues] | None = None,
) -> Iterator[Readout]:
    """Yield a readout for each pass. `past` has the states of a text before the tree; `kept` gains each pass's."""
    cuts = [0, *range(first_pass or pass_tokens, len(tree), pass_tokens), len(tree)]
    device, dtype = forward.device, forward.model.dtype
    cache: Any = DynamicCache() if len(cuts) > 2 or past or kept is not None else None
    before = past[0][0].shape[-2] if past else 0
    for layer, (keys, values) in enumerate(past or []):
        cache.update(keys, values, layer)
    memory: Memory = []
    remembered = torch.empty(0, dtype=torch.long)

    for start, stop in pairwise(cuts):
        nodes = torch.arange(start, stop)
        seen = torch.cat([remembered, nodes])
        here = nodes.to(device)[:, None]
        visible = (seen.to(device) <= here) & (here < tree.end[seen].to(device))
        positions = tree.position[start:stop].to(device)
        targets = tree.targets(start, stop)
        scored, row = (targets[0] - start).unique(return_inverse=True)
        edit = None
        if perturbation:
            guide = [forward.embed(tree.guide[start:stop])] if perturbation.is_guided else []
            edit = _adding_delta(perturbation, tree.in_prompt[seen].bool(), positions, visible, memory, *guide)

        # A pass in the middle of a long prompt scores nothing, but a model cannot return no logits.
        columns = scored if len(scored) else torch.zeros(1, dtype=torch.long)
        mask = torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, torch.finfo(dtype).min)
        logits = forward(
            tree.token[None, start:stop],
            torch.zeros_like(columns),
            columns,
            edit,
            attention_mask=F.pad(mask, (before, 0))[None, None],
            position_ids=before + positions[None],
            use_cache=cache is not None,
            **({} if cache is None else {forward.cache_argument: cache}),
        )
        if kept is not None:
            new = (..., slice(start - stop, None), slice(None))
            kept.append([(layer.keys[new].clone(), layer.values[new].clone()) for layer in cache.layers])
        if stop < len(tree):
            still_open = (tree.end[seen] > stop).nonzero()[:, 0]
            remembered = seen[still_open]
            _keep_columns(cache, memory, torch.cat([torch.arange(before), before + still_open]), before + len(seen))
        if len(scored):
            yield Readout(logits, row.to(logits.device), *targets[1:].to(logits.device))
        del logits  # Not to be held during the next pass.


def _adding_delta(
    perturbation: Perturbation, in_prompt: Tensor, positions: Tensor, visible: Tensor, memory: Memory, *guide: Tensor
) -> Edit:
    def edit(_: Tensor, embeddings: Tensor) -> Tensor:
        device = embeddings.device
        seen_perturbed, perturbed = in_prompt.to(device), in_prompt[-len(positions) :, None].to(device)
        # A perturbed token sees only others of its kind. The rest see anything: their δ is dropped.
        layout = positions.to(device), visible.to(device) & (seen_perturbed | ~perturbed), memory
        return perturbation.add(embeddings, (perturbation.delta(embeddings[0], *layout, *guide) * perturbed)[None])

    return edit


def _keep_columns(cache: Any, memory: Memory, columns: Tensor, width: int) -> None:
    def keep(states: Tensor) -> Tensor:
        if states.shape[-2] != width:
            raise ValueError("the cache does not hold one entry for each token")
        return states.index_select(-2, columns.to(states.device))

    for layer in cache.layers:
        layer.keys, layer.values = keep(layer.keys), keep(layer.values)
    memory[:] = [(keep(keys), keep(values)) for keys, values in memory]
