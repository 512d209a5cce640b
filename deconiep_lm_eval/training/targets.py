"""What the reference says about each example. Computed once, kept small, and stored for a resumed run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.harness.loading import CausalLM, TokenPair, release_memory
from deconiep_lm_eval.scoring.request import Request
from deconiep_lm_eval.scoring.scorer import Scorer
from deconiep_lm_eval.storage import replacing
from deconiep_lm_eval.training import processes
from deconiep_lm_eval.training.examples import Example
from deconiep_lm_eval.training.loop import DivergedError

TOP_TOKENS = 64
_SHARD = 32


@dataclass(frozen=True)
class Target:
    """`log_probs` is over the choices, or [positions, TOP_TOKENS] for the likeliest tokens, `top_ids`."""

    item_id: str
    requests: list[Request]
    log_probs: Tensor
    top_ids: Tensor | None


def _requests(example: Example, pairs: list[TokenPair], answer: Tensor | None, max_length: int) -> list[Request]:
    pairs = pairs if answer is None else [(pairs[0][0], answer.tolist())]
    if max(len(continuation) for _, continuation in pairs) > max_length:
        raise DeconIEPError(f"An answer is longer than the reference's {max_length} tokens. Use a longer context.")
    return [Request.fitted(*pair, max_length, example.rolling) for pair in pairs]


def reference_targets(
    examples: Sequence[Example],
    arguments: dict[str, Any],
    max_length: int,
    vocabulary: int,
    batch_size: int,
    folder: Path,
) -> list[Target]:
    """Load the reference only if a shard is missing from `folder`, and free it before returning."""
    shards = {
        folder / f"targets-{start}.safetensors": examples[start : start + _SHARD]
        for start in range(0, len(examples), _SHARD)
    }
    with processes.all_wait():
        missing = [path for path in shards if not path.exists()]
    if missing:
        lm = CausalLM(**arguments)
        scorer = Scorer(lm.model, autocast=lm.mixed_precision_dtype)
        for path in tqdm(processes.my_share(missing), desc="Reference", disable=not processes.is_main()):
            tensors = _shard_tensors(shards[path], lm, scorer, vocabulary, batch_size)
            with replacing(path) as scratch:
                save_file({name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()}, scratch)
        del lm, scorer
        release_memory()
    processes.wait()
    targets = []
    for path, shard in shards.items():
        stored = load_file(path)
        for index, example in enumerate(shard):
            requests = _requests(example, example.pairs, stored.get(f"{index}/answer"), max_length)
            log_probs = stored[f"{index}/log_probs"]
            if log_probs.isnan().any():
                raise DivergedError("The reference's scores are NaN. Check its weights, or use dtype=float32.")
            targets.append(Target(example.item_id, requests, log_probs, stored.get(f"{index}/top_ids")))
    return targets


@torch.no_grad()
def _shard_tensors(
    shard: Sequence[Example], lm: CausalLM, scorer: Scorer, vocabulary: int, batch_size: int
) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    generative = [index for index, example in enumerate(shard) if example.stops is not None]
    for start in range(0, len(generative), batch_size):
        indices = generative[start : start + batch_size]
        answers = _write_answers([shard[index] for index in indices], lm, vocabulary)
        tensors |= {f"{index}/answer": answer for index, answer in zip(indices, answers, strict=True)}
    requests = {
        index: _requests(example, example.reference_pairs, tensors.get(f"{index}/answer"), lm.max_length)
        for index, example in enumerate(shard)
    }

    choices = {index: own for index, own in requests.items() if shard[index].over_choices}
    totals = scorer.log_likelihoods([request for own in choices.values() for request in own], batch_size)
    for index, part in zip(choices, totals.split([len(own) for own in choices.values()]), strict=True):
        tensors[f"{index}/log_probs"] = part.log_softmax(0)

    tokens = {index: own for index, own in requests.items() if index not in choices}
    if tokens:
        flat = [request for own in tokens.values() for request in own]
        starts = first_positions(flat)
        places, values, ids = [], [], []
        for readout in scorer.readouts(flat, batch_size):
            top = readout.logits.log_softmax(-1, dtype=torch.float32)[:, :vocabulary].topk(min(TOP_TOKENS, vocabulary))
            places.append(starts.to(readout.row.device)[readout.request] + readout.offset)
            values.append(top.values[readout.row])
            ids.append(top.indices[readout.row].int())
        order = torch.cat(places).argsort()
        sizes = [sum(len(request.targets) for request in own) for own in tokens.values()]
        for name, parts in (("log_probs", values), ("top_ids", ids)):
            split = torch.cat(parts)[order].split(sizes)
            tensors |= {f"{index}/{name}": part for index, part in zip(tokens, split, strict=True)}
    return tensors


def first_positions(requests: Sequence[Request]) -> Tensor:
    """Where each request's targets begin, when those of all are laid end to end."""
    return torch.tensor([0, *(len(request.targets) for request in requests)]).cumsum(0)


def _write_answers(examples: Sequence[Example], lm: CausalLM, vocabulary: int) -> list[Tensor]:
    """The reference's greedy answers to the checkpoint's very tokens, each up to its task's stop."""
    new_tokens = min(max(example.answer_tokens for example in examples), lm.max_length - 1)
    prompts = [torch.tensor(example.pairs[0][0][new_tokens - lm.max_length :]) for example in examples]
    ids = pad_sequence(prompts, batch_first=True, padding_side="left").to(lm.device)
    mask = pad_sequence([torch.ones_like(p) for p in prompts], batch_first=True, padding_side="left").to(lm.device)
    shared_stops = sorted(set.intersection(*(set(example.stops or ()) for example in examples)))
    # A max_new_tokens in the model's own generation config would win over a max_length.
    options = {"attention_mask": mask, "do_sample": False, "max_new_tokens": new_tokens}
    written = lm._model_generate(ids, None, shared_stops, **options)
    answers = []
    for example, row in zip(examples, written[:, ids.shape[1] :].tolist(), strict=True):
        answer: list[int] = []
        for token in row[: example.answer_tokens]:
            # The last token is only a target, never an input, so it may be one that the checkpoint lacks.
            answer.append(token)
            text = lm.tok_decode(answer, skip_special_tokens=False)
            if token >= vocabulary or token == lm.eot_token_id or any(stop in text for stop in example.stops or ()):
                break
        answers.append(torch.tensor(answer))
    return answers
