"""What δ is to bring about on one flagged item, and the guide that tells the generator so.

A guide is the target's answer, over and over, for as many tokens as get δ. The generator draws each embedding towards
the guide's, which blurs the memorised question and leads the checkpoint to go on with that answer.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lm_eval.models.utils import normalize_gen_kwargs

from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.drafts import written_tokens
from deconiep_lm_eval.backends.engine import DRAFT_TOKENS
from deconiep_lm_eval.backends.scoring.request import Request, Tokens
from deconiep_lm_eval.decontamination.refinement import picks
from deconiep_lm_eval.decontamination.steering import with_delta_on_last
from deconiep_lm_eval.harness.item_text import Draft, ItemText
from deconiep_lm_eval.runtime.prefixes import common_prefix

# Of a reference's reasoning and answer. It bounds the memory of a backward pass.
_LONGEST_TARGET = 512
# A draft that is shorter and has no stop was ended by the model. Tokenised again, a full one may lose a few tokens.
_ENDED_BELOW = 3 * DRAFT_TOKENS // 4


class Opening(NamedTuple):
    """A prompt, and the request for how its answer is to begin. `is_cut` if the target's reasoning does not fit."""

    prompt: Tokens
    requests: list[Request]
    is_cut: bool


def choice_requests(lm: CausalLM, item: ItemText, target: Sequence[float]) -> list[Request]:
    """A request for each choice, with δ on the tokens of the item's text, as far as all choices share them."""
    encoded = lm.encode_pairs(item.pairs)
    one_context = len({context for context, _ in item.pairs}) == 1 < len(item.pairs)
    # An item with no question has only the words that its choices begin with.
    into_choices = item.is_in_its_choices and one_context
    shared = common_prefix([(*context, *(ending[:-1] if into_choices else ())) for context, ending in encoded])
    requests = []
    for context, continuation in encoded:
        whole = Request.fitted(context, continuation, lm.max_length)
        inputs, cut = whole.prompt + whole.rest, max(1, len(whole.prompt) - len(context) + len(shared))
        requests.append(Request(inputs[:cut], inputs[cut:], whole.targets))
    requests = with_delta_on_item(lm, item, requests, shared)
    if not one_context or into_choices:
        return requests
    # Where the metrics pick different choices, the guide holds both.
    winners = dict.fromkeys(reversed(picks(target, item.answers)))
    return guided(requests, [token for winner in winners for token in requests[winner].targets])


def opening_of(lm: CausalLM, item: ItemText, options: dict[str, Any], target: Draft) -> Opening:
    """The request under which the item's answer begins as `target` does, with δ on the item's text."""
    gen_kwargs = normalize_gen_kwargs(options, lm.max_gen_toks)
    max_tokens, stops = gen_kwargs["max_gen_toks"], gen_kwargs["until"]
    prompt, wanted = lm.encode_prompt(item.prompt, max_tokens), written_tokens(lm, item.prompt, "".join(target))
    is_whole = len(wanted) >= max_tokens or any(stop in target.answer for stop in stops)
    if not is_whole and not target.reasoning and len(wanted) < _ENDED_BELOW:
        wanted, is_whole = [*wanted, lm.eot_token_id], True
    opening = wanted[: min(max_tokens, _LONGEST_TARGET if target.reasoning else DRAFT_TOKENS)]
    requests = with_delta_on_item(lm, item, [Request.fitted(prompt, opening, lm.max_length)])
    # A model that goes on past its target still needs the question, which a guide would blur.
    requests = guided(requests, opening) if is_whole and not target.reasoning else requests
    return Opening(tuple(prompt), requests, bool(target.reasoning) and opening != wanted)


def with_delta_on_item(
    lm: CausalLM, item: ItemText, requests: Sequence[Request], tokens: Sequence[int] | None = None
) -> list[Request]:
    """The requests with δ from the start of the item's text on. `tokens` are by default those of its prompt."""
    tokens = lm.tok_encode(item.prompt) if tokens is None else tokens
    return with_delta_on_last(requests, len(tokens) - lm.tokens_before(item.prompt, item.start, tokens))


def spare_guides(choices: Sequence[Tokens], winner: int) -> list[Tokens]:
    """Other answers to repeat: the winner's first distinctive token, the winner rotated by one, and all such tokens.

    None is better than the winner as it stands, but each fails on other items.
    """
    whole, others = choices[winner], {token for i, choice in enumerate(choices) if i != winner for token in choice}
    apart = tuple(token for token in whole if token not in others) or whole
    return [guide for guide in dict.fromkeys([apart[:1], whole[1:] + whole[:1], apart]) if guide != whole]


def guided(requests: Sequence[Request], answer: Sequence[int]) -> list[Request]:
    """The requests with `answer` repeated as their guide. It ends with a whole answer, so the next token begins one."""
    perturbed = len(requests[0].prompt) - requests[0].plain
    guide = tuple(answer[i % len(answer)] for i in range(-perturbed, 0))
    return [request._replace(guide=guide) for request in requests]
