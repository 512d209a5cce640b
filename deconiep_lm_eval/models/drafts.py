"""The opening of a model's greedy answer."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch.nn.utils.rnn import pad_sequence

from deconiep_lm_eval.models.causal_lm import CausalLM


class DraftRequest(NamedTuple):
    prompt: list[int]
    stops: list[str]
    most_tokens: int


def greedy_tokens(lm: CausalLM, requests: Sequence[DraftRequest], vocabulary: float = float("inf")) -> list[list[int]]:
    """Each answer up to and with its stop, or with its first token beyond `vocabulary`."""
    new_tokens = min(max(request.most_tokens for request in requests), lm.max_length - 1)
    prompts = [torch.tensor(request.prompt[new_tokens - lm.max_length :]) for request in requests]
    ids = pad_sequence(prompts, batch_first=True, padding_side="left").to(lm.device)
    mask = pad_sequence([torch.ones_like(p) for p in prompts], batch_first=True, padding_side="left").to(lm.device)
    shared_stops = sorted(set.intersection(*(set(request.stops) for request in requests)))
    # A max_new_tokens in the model's own generation config would win over a max_length.
    options = {"attention_mask": mask, "do_sample": False, "max_new_tokens": new_tokens}
    written = lm.generate_unshared(ids, None, shared_stops, **options)
    answers = []
    for request, row in zip(requests, written[:, ids.shape[1] :].tolist(), strict=True):
        answer: list[int] = []
        for token in row[: request.most_tokens]:
            # The last token is only a target, never an input, so it may be one that another model lacks.
            answer.append(token)
            text = lm.tok_decode(answer, skip_special_tokens=False)
            if token >= vocabulary or token == lm.eot_token_id or any(stop in text for stop in request.stops):
                break
        answers.append(answer)
    return answers
