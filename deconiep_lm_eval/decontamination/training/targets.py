"""The reference's distribution for each training example. Computed once, kept small, and stored for a resumed run."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import Tensor

from deconiep_lm_eval.backends import processes
from deconiep_lm_eval.backends.causal_lm import CausalLM, TokenPair
from deconiep_lm_eval.backends.drafts import DraftRequest, greedy_tokens
from deconiep_lm_eval.backends.scoring.request import Request
from deconiep_lm_eval.decontamination.training.examples import Example
from deconiep_lm_eval.decontamination.training.loop import DivergedError
from deconiep_lm_eval.decontamination.training.run import TrainingRun
from deconiep_lm_eval.decontamination.training.working_files import reusable, save_tensors
from deconiep_lm_eval.runtime import progress
from deconiep_lm_eval.runtime.errors import DeconIEPError

TOP_TOKENS = 64
_SHARD = 32


@dataclass(frozen=True)
class Target:
    """A training example's requests, and the reference's `log_probs` that the generator is to match.

    These are over the choices (a row for each metric, with `scales`), or [positions, TOP_TOKENS] for `top_ids`.
    """

    item_id: str
    requests: list[Request]
    log_probs: Tensor
    top_ids: Tensor | None
    scales: Tensor | None = None


def objective_of(targets: Sequence[Target]) -> str:
    return "+".join(sorted({"choices" if target.top_ids is None else "tokens" for target in targets}))


def _requests(example: Example, pairs: list[TokenPair], answer: Tensor | None, max_length: int) -> list[Request]:
    pairs = pairs if answer is None else [(pairs[0][0], answer.tolist())]
    if max(len(continuation) for _, continuation in pairs) > max_length:
        raise DeconIEPError(f"An answer is longer than the reference's {max_length} tokens. Use a longer context.")
    return [Request.fitted(*pair, max_length, example.rolling) for pair in pairs]


def reference_targets(run: TrainingRun, examples: Sequence[Example], folder: Path) -> list[Target]:
    """Each example's target. The reference is loaded only if a shard in `folder` is missing or damaged."""
    encoder, batch_size = run.checkpoint.encoder, run.settings.items_per_pass or 8
    vocabulary = min(len(encoder.tokenizer), encoder.config.get_text_config().vocab_size)
    shards = {
        folder / f"targets-{start}.safetensors": examples[start : start + _SHARD]
        for start in range(0, len(examples), _SHARD)
    }
    with processes.all_wait():
        missing = [path for path in shards if not reusable(path)]
    mine = processes.my_share(missing)
    with progress.step("Reference", len(mine), hidden=not processes.is_main()) as advance:
        for path in mine:
            tensors = _shard_tensors(shards[path], run.reference.lm, vocabulary, batch_size)
            save_tensors(path, {name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()})
            advance()
    processes.wait()
    targets = []
    for path, shard in shards.items():
        stored = load_file(path)
        for index, example in enumerate(shard):
            requests = _requests(example, example.pairs, stored.get(f"{index}/answer"), encoder.max_length)
            log_probs = stored[f"{index}/log_probs"]
            if log_probs.isnan().any():
                raise DivergedError("The reference's scores are NaN. Check its weights, or use dtype=float32.")
            targets.append(Target(example.item_id, requests, log_probs, stored.get(f"{index}/top_ids")))
    return targets


@torch.no_grad()
def _shard_tensors(shard: Sequence[Example], lm: CausalLM, vocabulary: int, batch_size: int) -> dict[str, Tensor]:
    tensors: dict[str, Tensor] = {}
    generative = [index for index, example in enumerate(shard) if example.stops is not None]
    for start in range(0, len(generative), batch_size):
        indices = generative[start : start + batch_size]
        drafts = [DraftRequest(shard[i].pairs[0][0], shard[i].stops or [], shard[i].answer_tokens) for i in indices]
        answers = greedy_tokens(lm, drafts, vocabulary)
        tensors |= {f"{index}/answer": torch.tensor(answer) for index, answer in zip(indices, answers, strict=True)}
    requests = {
        index: _requests(example, example.reference_pairs, tensors.get(f"{index}/answer"), lm.max_length)
        for index, example in enumerate(shard)
    }

    choices = {index: group for index, group in requests.items() if shard[index].over_choices}
    totals = lm.scorer.log_likelihoods([request for group in choices.values() for request in group], batch_size)
    for index, part in zip(choices, totals.split([len(group) for group in choices.values()]), strict=True):
        tensors[f"{index}/log_probs"] = part.log_softmax(0)

    tokens = {index: group for index, group in requests.items() if index not in choices}
    if tokens:
        flat = [request for group in tokens.values() for request in group]
        starts = first_positions(flat)
        positions, values, ids = [], [], []
        for readout in lm.scorer.readouts(flat, batch_size):
            top = readout.logits.log_softmax(-1, dtype=torch.float32)[:, :vocabulary].topk(min(TOP_TOKENS, vocabulary))
            positions.append(starts.to(readout.row.device)[readout.request] + readout.offset)
            values.append(top.values[readout.row])
            ids.append(top.indices[readout.row].int())
        order = torch.cat(positions).argsort()
        sizes = [sum(len(request.targets) for request in group) for group in tokens.values()]
        for name, parts in (("log_probs", values), ("top_ids", ids)):
            split = torch.cat(parts)[order].split(sizes)
            tensors |= {f"{index}/{name}": part for index, part in zip(tokens, split, strict=True)}
    return tensors


def first_positions(requests: Sequence[Request]) -> Tensor:
    """Where each request's targets begin, when those of all are laid end to end."""
    return torch.tensor([0, *(len(request.targets) for request in requests)]).cumsum(0)
