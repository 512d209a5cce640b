"""The unshared path: a right-padded row for each request, as in the harness. It is exact on any model."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from deconiep_lm_eval.backends.perturbation import Edit, Perturbation
from deconiep_lm_eval.backends.scoring.forward import Forward
from deconiep_lm_eval.backends.scoring.request import Readout, Request


def score_rows(
    forward: Forward,
    perturbation: Perturbation | None,
    requests: Mapping[int, Request],
    batch_size: int,
    past: Callable[[int], Any] | None = None,
) -> Iterator[Readout]:
    """Yield a readout for each batch. `past(n)` returns a cache, for n rows, of a text before every request."""
    # Choices of one token have the same row. Keyed on the boundary too, since δ ends there.
    by_row: dict[Request, list[int]] = defaultdict(list)
    for index, request in requests.items():
        by_row[request._replace(targets=())].append(index)
    # Siblings stay together, so each prompt's δ is computed once.
    ordered = sorted(by_row, key=lambda row: (-len(row.prompt), row))
    deltas: dict[Request, Tensor] = {}

    for start in range(0, len(ordered), batch_size):
        batch = ordered[start : start + batch_size]
        ids = pad_sequence([torch.tensor(key.prompt + key.rest) for key in batch], batch_first=True)
        logit_rows: dict[tuple[int, int], int] = {}
        targets = []
        for row, key in enumerate(batch):
            for index in by_row[key]:
                request = requests[index]
                for offset, token in enumerate(request.targets):
                    column = request.length - len(request.targets) + offset
                    targets.append((logit_rows.setdefault((row, column), len(logit_rows)), index, offset, token))
        prompts = [key._replace(rest=()) for key in batch]
        deltas = {prompt: deltas[prompt] for prompt in prompts if prompt in deltas}
        edit = _adding_deltas(forward, perturbation, prompts, deltas) if perturbation else None
        rows, columns = torch.tensor(list(logit_rows)).T
        cache = {forward.cache_argument: past(len(batch))} if past else {}
        logits = forward(ids, rows, columns, edit, use_cache=bool(past), **cache)
        yield Readout(logits, *torch.tensor(targets, device=logits.device).T)
        del logits  # Not to be held during the next pass.


def _adding_deltas(
    forward: Forward, perturbation: Perturbation, prompts: list[Request], deltas: dict[Request, Tensor]
) -> Edit:
    def edit(_: Tensor, embeddings: Tensor) -> Tensor:
        delta = torch.zeros_like(embeddings, dtype=torch.float32)
        for row, key in enumerate(prompts):
            perturbed = slice(key.plain, len(key.prompt))
            if key not in deltas:
                is_guided = key.guide and perturbation.is_guided
                layout = (None, None, None, forward.embed(torch.tensor(key.guide))) if is_guided else ()
                deltas[key] = perturbation.delta(embeddings[row, perturbed], *layout)
            delta[row, perturbed] = deltas[key]
        return perturbation.add(embeddings, delta)

    return edit
