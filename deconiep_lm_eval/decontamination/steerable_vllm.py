"""δ on vLLM, as the embeddings of a prompt. vLLM can ignore them silently, so it is tried before it is trusted."""

from collections.abc import Mapping, Sequence
from itertools import cycle, islice
from typing import Any

import torch
from torch import Tensor

from deconiep_lm_eval.backends.engine import PROBE
from deconiep_lm_eval.backends.inference_engine import Completion, likelihood_of, sequence_of
from deconiep_lm_eval.backends.perturbation import GivenDelta
from deconiep_lm_eval.backends.scoring.request import Request, Tokens
from deconiep_lm_eval.backends.vllm_engine import SCORING, VLLMEngine, sequence_scores
from deconiep_lm_eval.decontamination.embedding_table import embedding_layer
from deconiep_lm_eval.decontamination.refinement import Refined, Start
from deconiep_lm_eval.decontamination.steering import SteeredScores
from deconiep_lm_eval.runtime.errors import UnsupportedError

# vLLM takes a row for every token of a prompt, the shots too. This many numbers go in one call.
_NUMBERS_PER_CALL = 2**27
# Past the blocks of vLLM's prefix cache, which must not answer for a prompt with another δ.
_TRIAL_TOKENS = 300
# In nats for each token.
_ROUNDING = {torch.float32: 1e-3}
_ROUNDING_IN_HALF = 0.05

# δ, and the place of its first token.
Placed = tuple[Tensor, int]


class SteerableVLLM:
    device = torch.device("cpu")

    def __init__(self, engine: VLLMEngine, arguments: Mapping[str, Any], zeta: float) -> None:
        self._engine, self._given, self._scale = engine, GivenDelta(zeta), 1.0
        self._layer = embedding_layer(engine.encoder, arguments)
        self.width = int(self.embed((0,)).shape[-1])

    @torch.no_grad()
    def embed(self, tokens: Tokens) -> Tensor:
        return self._layer(torch.tensor([tokens]))[0]

    def prove(self) -> None:
        """δ = 0 must give the plain scores, and a large δ must not, in scoring and in generation."""
        lm, dtype = self._engine.encoder, self._engine.load().model.llm_engine.model_config.dtype
        self._layer.to(dtype)
        tokens = tuple(islice(cycle(lm.tok_encode(PROBE)), min(_TRIAL_TOKENS, lm.max_length)))
        own, rounding = self.embed(tokens).float(), _ROUNDING.get(dtype, _ROUNDING_IN_HALF)
        trial = [Completion(tokens, SCORING), Completion(tokens, {"temperature": 0, "max_tokens": 1, "logprobs": 5})]

        def read(embeddings: Tensor | None) -> tuple[Tensor, Tensor]:
            fields = [] if embeddings is None else [self._fields(tokens, embeddings[1:].to(dtype), 1)] * 2
            scored, written = self._engine.generate(trial, fields)
            likeliest = sorted(each.logprob for each in written.outputs[0].logprobs[0].values())
            return torch.tensor([value for value, _ in sequence_scores(tokens, scored)]), torch.tensor(likeliest[-5:])

        plain = read(None)
        # Some models scale their embeddings after the look-up, and vLLM may or may not do so to given ones.
        stored = float(self._layer.weight[list(tokens)].float().norm() / own.norm())
        for self._scale in dict.fromkeys([1.0, round(stored, 9)]):
            if (read(own)[0] - plain[0]).abs().mean() <= rounding:
                break
        else:
            raise _refusal("the prompt's own embeddings do not give its plain scores")
        shuffled = own[torch.randperm(len(own), generator=torch.Generator().manual_seed(0))]
        if any((after - before).abs().mean() <= rounding for after, before in zip(read(shuffled), plain, strict=True)):
            raise _refusal("it ignores them: a large δ leaves the scores as they were")

    def refined(self, starts: Sequence[Start], steps: int) -> list[Refined]:
        """There are no gradients, so each δ is only tried."""
        asked = [(request, start.delta) for start in starts for request in start.requests]
        found, refined = iter(self._likelihoods(asked)), []
        for start in starts:
            own = list(islice(found, len(start.requests)))
            outcome = SteeredScores(
                torch.tensor([e.total for e in own]), torch.tensor([float(not e.greedy) for e in own])
            )
            refined.append(Refined(start.delta, outcome, start.goal(outcome) is None))
        return refined

    def total(self, window: Request, delta: Tensor | None) -> float:
        found = self._engine.token_scores([window]) if delta is None else self._likelihoods([(window, delta)])
        return float(found[0].total)

    def write(self, requests: Sequence[Any], deltas: Mapping[Tokens, Tensor]) -> list[str]:
        asked = list(map(self._engine.completion, requests))
        outputs = self._outputs(asked, [(deltas[prompt], len(prompt) - len(deltas[prompt])) for prompt, _ in asked])
        return self._engine.answers(requests, [output.outputs[0].text for output in outputs])

    def _likelihoods(self, asked: Sequence[tuple[Request, Tensor]]) -> list[Any]:
        scored = [Completion(sequence_of(request), SCORING) for request, _ in asked]
        outputs = self._outputs(scored, [(delta, request.plain) for request, delta in asked])
        return [
            likelihood_of(request, sequence_scores(each.prompt, output))
            for (request, _), each, output in zip(asked, scored, outputs, strict=True)
        ]

    def _outputs(self, completions: Sequence[Completion], deltas: Sequence[Placed]) -> list[Any]:
        longest = max((len(each.prompt) for each in completions), default=1)
        size, outputs = max(1, _NUMBERS_PER_CALL // (longest * self.width)), []
        for first in range(0, len(completions), size):
            some, fields = completions[first : first + size], []
            for (prompt, _), (delta, start) in zip(some, deltas[first : first + size], strict=True):
                perturbed = self._given.add(self.embed(prompt[start : start + len(delta)]), delta)
                fields.append(self._fields(prompt, perturbed, start))
            outputs += self._engine.generate(some, fields)
        return outputs

    def _fields(self, prompt: Tokens, embeddings: Tensor, start: int) -> dict[str, Any]:
        rows, stop = embeddings.new_zeros(len(prompt), self.width), start + len(embeddings)
        rows[start:stop] = embeddings * self._scale
        # Without this mask, vLLM goes by the ids alone.
        return {"prompt_embeds": rows, "prompt_is_token_ids": [not start <= at < stop for at in range(len(prompt))]}


def _refusal(why: str) -> UnsupportedError:
    return UnsupportedError(
        f"δ cannot be given to this model on this vLLM as embeddings, because {why}. Upgrade vLLM, or drop "
        "engine=vllm. `deconiep audit --engine vllm` needs no δ, and gives an estimated clean score."
    )
