"""The tokens of an item that a reading scores."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.drafts import written_tokens
from deconiep_lm_eval.backends.scoring.request import Request
from deconiep_lm_eval.harness.item_spans import ItemSpans
from deconiep_lm_eval.harness.item_text import ItemText


class Scored(NamedTuple):
    """`places` are those of the request's targets that count, or None for all."""

    request: Request
    places: list[int] | None = None


def item_passages(lm: CausalLM, text: ItemText) -> list[list[Scored | None]]:
    """Its questions, its answers and its questions' last paragraphs. None is one with no token to score."""
    asked = [_question(lm, own) for own in text.questions]
    return [[whole for whole, _ in asked], answers_of(lm, text), [closing for _, closing in asked]]


def answers_of(lm: CausalLM, text: ItemText) -> list[Scored | None]:
    if not text.is_written:
        return [_scored(lm, *pair) for pair in lm.encode_pairs(text.pairs)]
    before = text.prompt + text.reasoning
    context = lm.tok_encode(before) or [lm.prefix_token_id]
    return [_scored(lm, context, written_tokens(lm, before, answer)) for answer in text.answers]


def _scored(lm: CausalLM, context: list[int], targets: list[int], places: list[int] | None = None) -> Scored | None:
    # With no δ there is no boundary, so a question shares its tokens with the choices that follow it.
    return Scored(Request.fitted(context, targets, lm.max_length, perturb_all=True), places) if targets else None


def _question(lm: CausalLM, own: ItemSpans) -> tuple[Scored | None, Scored | None]:
    """All of it and its last paragraph, from one request. Their places are summed here, as float16 could overflow."""
    tokens = lm.tok_encode(own.text)
    before = _token_counter(lm, own.text, tokens)
    least = max(1, before(own.spans[-1][1]) - lm.max_length) if own.spans else 0  # Nothing predicts a first token.
    if not (counted := [at for start, end in own.spans for at in range(max(least, before(start)), before(end))]):
        return None, None
    first, end = counted[0], counted[-1] + 1
    whole = _scored(lm, tokens[:first], tokens[first:end], [at - first for at in counted])
    last = before(own.last_paragraph) if own.last_paragraph else end
    closing = [at - first for at in counted if at >= last]
    return whole, whole._replace(places=closing) if whole and closing else None


def _token_counter(lm: CausalLM, text: str, tokens: list[int]) -> Callable[[int], int]:
    """How many of `tokens` lie wholly before a character. Offsets spare tokenising the shots again for each."""
    if lm.tokenizer.is_fast:
        bare = lm.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        if (added := len(tokens) - len(bare["input_ids"])) >= 0 and tokens[added:] == bare["input_ids"]:
            ends = [end for _, end in bare["offset_mapping"]]
            return lambda offset: added + bisect_right(ends, offset)
    return partial(lm.tokens_before, text, tokens=tokens)
