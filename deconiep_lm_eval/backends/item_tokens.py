"""An item's text as the token requests that score it."""

from bisect import bisect_right
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.drafts import written_tokens
from deconiep_lm_eval.backends.scoring.request import Request
from deconiep_lm_eval.harness.item_spans import ItemSpans
from deconiep_lm_eval.harness.item_text import ItemText


class ScoredTokens(NamedTuple):
    """A request, and the positions among its targets that count, or None for all."""

    request: Request
    positions: list[int] | None = None


def item_passages(lm: CausalLM, text: ItemText) -> list[list[ScoredTokens | None]]:
    """The item's questions, its answers and its questions' last paragraphs. None has no token to score."""
    questions = [_question(lm, question) for question in text.questions]
    return [[whole for whole, _ in questions], answers_of(lm, text), [closing for _, closing in questions]]


def answers_of(lm: CausalLM, text: ItemText) -> list[ScoredTokens | None]:
    if not text.is_written:
        return [_scored(lm, *pair) for pair in lm.encode_pairs(text.pairs)]
    before = text.prompt + text.reasoning
    context = lm.tok_encode(before) or [lm.prefix_token_id]
    return [_scored(lm, context, written_tokens(lm, before, answer)) for answer in text.answers]


def _scored(lm: CausalLM, context: list[int], targets: list[int], kept: list[int] | None = None) -> ScoredTokens | None:
    # With no δ there is no boundary, so a question shares its tokens with the choices that follow it.
    return ScoredTokens(Request.fitted(context, targets, lm.max_length, perturb_all=True), kept) if targets else None


def _question(lm: CausalLM, question: ItemSpans) -> tuple[ScoredTokens | None, ScoredTokens | None]:
    """The whole question and its last paragraph, as one request. Each is summed later, as float16 could overflow."""
    tokens, spans = lm.tok_encode(question.text), question.spans
    before = _token_counter(lm, question.text, tokens)
    earliest = max(1, before(spans[-1][1]) - lm.max_length) if spans else 0  # Nothing predicts a first token.
    if not (counted := [i for start, end in spans for i in range(max(earliest, before(start)), before(end))]):
        return None, None
    first, end = counted[0], counted[-1] + 1
    whole = _scored(lm, tokens[:first], tokens[first:end], [i - first for i in counted])
    closing_start = before(question.last_paragraph) if question.last_paragraph else end
    closing = [i - first for i in counted if i >= closing_start]
    return whole, whole._replace(positions=closing) if whole and closing else None


def _token_counter(lm: CausalLM, text: str, tokens: list[int]) -> Callable[[int], int]:
    """A function from a character's offset to the number of `tokens` wholly before it."""
    if lm.tokenizer.is_fast:  # Its offsets spare tokenising the shots again for each character.
        bare = lm.tokenizer(text, add_special_tokens=False, return_offsets_mapping=True)
        if (added := len(tokens) - len(bare["input_ids"])) >= 0 and tokens[added:] == bare["input_ids"]:
            ends = [end for _, end in bare["offset_mapping"]]
            return lambda offset: added + bisect_right(ends, offset)
    return partial(lm.tokens_before, text, tokens=tokens)
