"""What a model has yet to score and write of a task, found with no weights loaded, and so the time left."""

from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from lm_eval.models.utils import normalize_gen_kwargs

from deconiep_lm_eval.auditing.plan import AuditTask
from deconiep_lm_eval.backends.engine import DRAFT_TOKENS
from deconiep_lm_eval.backends.item_scoring import TaskTexts
from deconiep_lm_eval.backends.model import Model, draft_keys, request_keys
from deconiep_lm_eval.backends.token_engine import item_passages
from deconiep_lm_eval.decontamination.corrector import CORRECTING
from deconiep_lm_eval.decontamination.training.fitting import TRAINING
from deconiep_lm_eval.decontamination.training.gated import most_examples
from deconiep_lm_eval.harness.grading import numbered_requests
from deconiep_lm_eval.harness.item_text import ItemText
from deconiep_lm_eval.runtime.prefixes import common_prefix
from deconiep_lm_eval.runtime.progress import RunProgress

_CHARACTERS_PER_TOKEN = 4
_RUNS = 4


# Only for the time left, in tokens scored: a token that is written, and one that is corrected or trained on.
_WRITTEN, _WITH_GRADIENTS = 4, 3
_ITEMS_COUNTED = 16


class Workload(NamedTuple):
    """Of the `wanted` results, those that are not cached: texts to score, drafts, and whole answers to write."""

    wanted: int
    scores: int
    drafts: int
    writes: int
    tokens_each: float
    most_written: int
    """Tokens in one answer."""

    @property
    def cached(self) -> float:
        return 1 - (self.scores + self.drafts + self.writes) / self.wanted

    @property
    def draft_cost(self) -> float:
        """Of scoring one item and drafting its answer, in tokens scored."""
        return self.tokens_each + _WRITTEN * min(self.most_written, DRAFT_TOKENS)

    @property
    def tokens(self) -> int:
        return round(self.tokens_each * (self.scores + self.drafts + self.writes))

    @property
    def tokens_written(self) -> int:
        """The most that it may write."""
        return self.writes * self.most_written + self.drafts * min(self.most_written, DRAFT_TOKENS)


def expect_scoring(task: AuditTask, models: Sequence[Model], progress: RunProgress) -> None:
    for model in models:
        work = workload(task.texts, model)
        # On hf, an item's two texts are scored with its draft.
        scores = max(0, work.scores - 2 * work.drafts) if model.engine.white_box else work.scores
        answer_cost = work.draft_cost + _WRITTEN * work.most_written / 2
        progress.expect(task.name, f"{model.label} scores", scores, work.tokens_each)
        progress.expect(task.name, f"{model.label} drafts", work.drafts, work.draft_cost)
        progress.expect(task.name, f"{model.label} answers", work.writes, answer_cost)


def expect_correction(task: AuditTask, flagged: int, progress: RunProgress) -> None:
    cost, size = _WITH_GRADIENTS * workload(task.texts, task.checkpoint).draft_cost, task.settings.items_per_step
    progress.expect(task.name, TRAINING, min(flagged, most_examples(len(task.texts.items))) / size, size * cost)
    progress.expect(task.name, CORRECTING, flagged / 2, cost)  # About half are answered as the reference would already.


def workload(task: TaskTexts, model: Model, sample: int = _ITEMS_COUNTED) -> Workload:
    """What `model` has yet to do on a task. The tokens are counted on `sample` items."""
    generative, checkpoint = task.generative, task.checkpoint
    requests = numbered_requests(task.answered_by(model)).get("generate_until", [])
    drafts = draft_keys(question.requests[0].args[:2] for question in generative)
    undrafted = len(checkpoint.lacking(drafts))
    # The text to score includes the checkpoint's draft, so until that is written it cannot be looked up.
    texts = task.undrafted if undrafted else task.texts
    texts = [*texts, *(each.text for each in task.rotations if each and model is checkpoint)]
    by_key = {text.key: text for text in texts}
    answers = request_keys("generate_until", requests)
    return Workload(
        wanted=len(by_key) + undrafted + len(set(answers)) + len(set(drafts)) * (model is checkpoint),
        scores=len(model.lacking(by_key)) + undrafted,
        drafts=undrafted * (model is checkpoint),
        writes=len(model.lacking(answers)),
        tokens_each=_tokens_each(model, sorted(by_key.values()), sample),
        most_written=max((normalize_gen_kwargs(each.args[1])["max_gen_toks"] for each in requests), default=0),
    )


def _tokens_each(model: Model, texts: Sequence[ItemText], sample: int) -> float:
    """The mean tokens to score in an item, from a few runs of neighbours, since those share their shots."""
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
