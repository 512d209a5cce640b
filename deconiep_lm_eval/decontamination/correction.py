"""The δ of one flagged item: its fold's generator gives a start, and refinement does the rest."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from torch import Tensor

from deconiep_lm_eval.detection.item_text import Draft, ItemText
from deconiep_lm_eval.models.causal_lm import CausalLM
from deconiep_lm_eval.models.drafts import written_tokens
from deconiep_lm_eval.models.engine import DRAFT_TOKENS
from deconiep_lm_eval.perturbation.embedding import Perturbation, input_device
from deconiep_lm_eval.perturbation.generator import Generator
from deconiep_lm_eval.prefixes import common_prefix
from deconiep_lm_eval.scoring.refinement import Goal, Refined, refine, same_choice, same_likelihood, same_text
from deconiep_lm_eval.scoring.request import Request, Tokens
from deconiep_lm_eval.scoring.rows import score_rows
from deconiep_lm_eval.scoring.steering import Steering, with_own_tokens

# From all of the generator's δ, refinement takes more steps than from none. From half, it takes fewest.
_HEAD_START = 0.5
# Of a reference's reasoning and answer. It bounds the memory of a backward pass.
_LONGEST_TARGET = 512


class Correction:
    def __init__(self, lm: CausalLM, folds: Sequence[Generator], zeta: float, steps: int) -> None:
        self._lm, self._scorer, self._zeta, self._steps = lm, lm.scorer, zeta, steps
        self._folds = [fold.to(input_device(lm.model)) for fold in folds]
        self.perturbation = Perturbation(folds[0], zeta)
        self._steering = Steering(lm.scorer, self.perturbation, lm.softmax_dtype)

    def of_choices(self, item: ItemText, reach: float, target: Sequence[float]) -> tuple[list[list[Any]], bool]:
        """Each answer's log-likelihood and whether it is greedy, and whether the target was met."""
        goal = same_choice(target, item.answers) if len(target) > 1 else same_likelihood(round(target[0], 2))
        refined = self._refined(item, steered_requests(self._lm, item), reach, goal)
        totals, shortfalls = (part.tolist() for part in refined.outcome)
        return [[total, short == 0] for total, short in zip(totals, shortfalls, strict=True)], refined.reached

    def of_prompt(
        self, item: ItemText, options: dict[str, Any], reach: float, target: Draft
    ) -> tuple[Tokens, Tensor, bool]:
        """The prompt's tokens, the δ for their end, and whether the checkpoint then begins as `target` does."""
        lm = self._lm
        most = normalize_gen_kwargs(options, lm.max_gen_toks)["max_gen_toks"]
        prompt = lm.encode_prompt(item.prompt, most)
        wanted = written_tokens(lm, item.prompt, "".join(target)) or [lm.eot_token_id]
        opening = wanted[: min(most, _LONGEST_TARGET if target.reasoning else DRAFT_TOKENS)]
        own = own_tokens(lm, item, lm.tok_encode(item.prompt))
        requests = with_own_tokens([Request.fitted(prompt, opening, lm.max_length)], own)
        refined = self._refined(item, requests, 1.0, same_text)
        return (
            tuple(prompt),
            reach * refined.delta.cpu(),
            refined.reached and not (target.reasoning and opening != wanted),
        )

    def write(self, requests: Sequence[Any], deltas: Mapping[Tokens, Tensor]) -> list[str]:
        """Generate, with the δ that `of_prompt` gave each prompt."""
        self._lm.generation.corrections = self.perturbation, deltas
        try:
            return self._lm.respond("generate_until", requests)
        finally:
            self._lm.generation.corrections = None

    @torch.no_grad()
    def of_text(self, item: ItemText, text: str, reach: float) -> float:
        """A perplexity task's log-likelihood. Refinement would let δ see the tokens that it is scored on."""
        lm = self._lm
        windows = get_rolling_token_windows(lm.tok_encode(text), lm.prefix_token_id, lm.max_length, context_len=1)
        requests = [Request.fitted(seen, new, lm.max_length, True) for seen, new in map(make_disjoint_window, windows)]
        perturbation = Perturbation(self._folds[item.fold], self._zeta * reach) if reach else None
        return sum(
            float(readout.logits.log_softmax(-1, dtype=lm.softmax_dtype)[readout.row, readout.token].sum())
            for readout in score_rows(self._scorer.forward, perturbation, dict(enumerate(requests)), 1)
        )

    def _refined(self, item: ItemText, requests: Sequence[Request], reach: float, goal: Goal) -> Refined:
        forward, first = self._scorer.forward, requests[0]
        with torch.inference_mode(False), torch.no_grad():
            ids = torch.tensor([first.prompt[first.plain :]], device=forward.device)
            start = self._folds[item.fold](forward.model.get_input_embeddings()(ids)[0])
            start *= self._zeta * reach * (_HEAD_START if self._steps else 1)
            return refine(partial(self._steering, requests), start, self._zeta, goal, self._steps)


def steered_requests(lm: CausalLM, item: ItemText) -> list[Request]:
    """The item's requests, with δ on its own tokens, as far as all its choices share them."""
    encoded = lm.encode_pairs(item.pairs)
    # An item with no question has only the words that its choices begin with.
    reach = item.is_in_its_choices and len({context for context, _ in item.pairs}) == 1 < len(item.pairs)
    shared = common_prefix([(*context, *(ending[:-1] if reach else ())) for context, ending in encoded])
    requests = []
    for context, continuation in encoded:
        whole = Request.fitted(context, continuation, lm.max_length)
        inputs, cut = whole.prompt + whole.rest, max(1, len(whole.prompt) - len(context) + len(shared))
        requests.append(Request(inputs[:cut], inputs[cut:], whole.targets))
    return with_own_tokens(requests, own_tokens(lm, item, shared))


def own_tokens(lm: CausalLM, text: ItemText, tokens: Sequence[int]) -> int:
    return len(tokens) - lm.tokens_before(text.prompt, text.start, tokens)
