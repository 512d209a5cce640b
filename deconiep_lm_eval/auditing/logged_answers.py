"""Generations from an earlier `lm_eval --log_samples`, where they can stand for the checkpoint's own."""

import json
import logging
from collections.abc import Iterator, Sequence
from pathlib import Path
from random import SystemRandom

from lm_eval.models.utils import normalize_gen_kwargs

from deconiep_lm_eval.backends.model import Model, request_keys
from deconiep_lm_eval.harness.items import Question
from deconiep_lm_eval.runtime.keys import digest

log = logging.getLogger(__name__)

# A run in which 2% of the answers are edited gets past so many one time in twenty.
CHECKED = 150


def adopt_logged(files: Sequence[Path], questions: Sequence[Question], checkpoint: Model) -> int:
    """Let logged answers stand for the checkpoint's, and return how many do.

    Each must have the same prompt and settings, be greedy, and begin as the checkpoint's draft does. The checkpoint
    then writes a sample of them in full, and if one differs, none is used.
    """
    logged = dict(pair for file in files for pair in _answers(file))
    requests = [
        request
        for question in questions
        for request in question.requests[:1]
        if request.request_type == "generate_until" and digest(request.args) in logged and (request.repeats or 1) == 1
        if not normalize_gen_kwargs(request.args[1])["do_sample"]
    ]
    drafts, candidates = checkpoint.drafts([request.args[:2] for request in requests]), {}
    for request, key, draft in zip(requests, request_keys("generate_until", requests), drafts, strict=True):
        text, opening = logged[digest(request.args)], draft.answer
        for stop in filter(None, normalize_gen_kwargs(request.args[1])["until"]):
            opening = opening.partition(stop)[0]
        is_whole = opening != draft.answer or not opening.strip()
        if text.strip() == opening.strip() or (not is_whole and text.lstrip().startswith(opening.strip())):
            candidates[key] = request, text
    # With a seed, a submitter would know which answers are safe to edit.
    sample = [candidates.pop(key) for key in SystemRandom().sample(list(candidates), min(CHECKED, len(candidates)))]
    written = checkpoint.respond("generate_until", [request for request, _ in sample])
    if any(ours.strip() != text.strip() for ours, (_, text) in zip(written, sample, strict=True)):
        log.warning("The checkpoint does not write a logged answer again, so all of that task's are generated anew.")
        return 0
    checkpoint.logged |= {key: text for key, (_, text) in candidates.items()}
    return len(candidates)


def _answers(file: Path) -> Iterator[tuple[str, str]]:
    try:
        with file.open(encoding="utf-8-sig") as lines:
            for sample in map(json.loads, filter(str.strip, lines)):
                asked, text = sample["arguments"]["gen_args_0"], sample["resps"][0][0]
                if isinstance(text, str):
                    yield digest([asked["arg_0"], asked["arg_1"]]), text
    except (OSError, ValueError, LookupError, TypeError, RecursionError):
        log.warning(f"{file} is not a whole samples file of the harness. What it lacks is generated again.")
