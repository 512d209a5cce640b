"""What a model has yet to read and write of a benchmark, found with no weights loaded."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from lm_eval.models.utils import normalize_gen_kwargs

from deconiep_lm_eval.backends.engine import DRAFT_TOKENS
from deconiep_lm_eval.backends.item_scoring import Asked
from deconiep_lm_eval.backends.item_tokens import item_passages
from deconiep_lm_eval.backends.model import Model, draft_keys, request_keys
from deconiep_lm_eval.harness.grading import numbered_requests
from deconiep_lm_eval.harness.item_text import ItemText
from deconiep_lm_eval.harness.items import Question
from deconiep_lm_eval.runtime.prefixes import common_prefix

_CHARACTERS_PER_TOKEN = 4
_RUNS = 4


class Workload(NamedTuple):
    """Of `readings` and `answers`, `cached` are in the store. The others make up `reads`, `drafts` and `writes`."""

    wanted: int
    reads: int
    drafts: int
    writes: int
    tokens_each: float
    most_written: int
    """Tokens in one answer."""

    @property
    def cached(self) -> float:
        return 1 - (self.reads + self.drafts + self.writes) / self.wanted

    @property
    def tokens(self) -> int:
        return round(self.tokens_each * (self.reads + self.drafts + self.writes))

    @property
    def tokens_written(self) -> int:
        """At most."""
        return self.writes * self.most_written + self.drafts * min(self.most_written, DRAFT_TOKENS)


def workload(asked: Asked, checkpoint: Model, model: Model, sample: int) -> Workload:
    """The tokens are counted on `sample` items."""
    generative: Sequence[Question] = asked.generative
    requests = numbered_requests(generative).get("generate_until", [])
    drafts = draft_keys(question.requests[0].args[:2] for question in generative)
    undrafted = len(checkpoint.lacking(drafts))
    # A reading includes the checkpoint's draft, so until that is written it cannot be looked up.
    texts = asked.undrafted if undrafted else asked.texts(checkpoint)
    texts = [*texts, *(each.text for each in asked.rotations if each and model is checkpoint)]
    by_key = {text.key: text for text in texts}
    answers = request_keys("generate_until", requests)
    return Workload(
        wanted=len(by_key) + undrafted + len(set(answers)) + len(set(drafts)) * (model is checkpoint),
        reads=len(model.lacking(by_key)) + undrafted,
        drafts=undrafted * (model is checkpoint),
        writes=len(model.lacking(answers)),
        tokens_each=_tokens_each(model, sorted(by_key.values()), sample),
        most_written=max((normalize_gen_kwargs(each.args[1])["max_gen_toks"] for each in requests), default=0),
    )


def _tokens_each(model: Model, texts: Sequence[ItemText], sample: int) -> float:
    """In a few runs of neighbours, since those share their shots."""
    length = max(1, sample // _RUNS)
    starts = [0] if len(texts) <= sample else [len(texts) * run // _RUNS for run in range(_RUNS)]
    runs = [texts[start : start + (length if len(starts) > 1 else sample)] for start in starts]
    return sum(_tokens(model, run) for run in runs) / sum(map(len, runs))


def _tokens(model: Model, texts: Sequence[ItemText]) -> float:
    if not (encoder := model.engine.encoder):
        characters = (len(context + ending) for text in texts for context, ending in text.pairs or [(text.prompt, "")])
        return sum(characters) / _CHARACTERS_PER_TOKEN
    passages = (each for text in texts for part in item_passages(encoder, text) for each in part if each)
    rows = sorted({each.request.prompt + each.request.rest for each in passages})
    shared = sum(len(common_prefix(pair)) for pair in pairwise(rows)) if model.engine.white_box else 0
    return sum(map(len, rows)) - shared
