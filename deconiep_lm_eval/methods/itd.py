"""ITD (Zhu et al., 2024): reword the questions that Min-K% flags, until it no longer does."""

import copy
import dataclasses
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from pydantic import PositiveInt
from sklearn.metrics import roc_curve
from tqdm import tqdm

from deconiep_lm_eval import Checkpoint, Method, Tuning
from deconiep_lm_eval.backends.causal_lm import release_memory
from deconiep_lm_eval.config import RunSettings
from deconiep_lm_eval.harness.item_text import RequestGroup
from deconiep_lm_eval.harness.items import Item, question_field
from deconiep_lm_eval.harness.splits import paraphrase_checks as checks
from deconiep_lm_eval.harness.splits.paraphrases import Rewording
from deconiep_lm_eval.methods.base.flagging import detected, labelled
from deconiep_lm_eval.methods.base.rewriter import Rewriter
from deconiep_lm_eval.runtime.errors import DeconIEPError, problem_text
from deconiep_lm_eval.runtime.keys import digest

log = logging.getLogger(__name__)

_AT_ONCE = 32
# A small rewriter sometimes changes the subject, which would lower the score and remove no memory.
_SHARED_WORDS = 0.25


@dataclass
class _Reworded:
    """A flagged item, in its latest wording."""

    item: RequestGroup
    original: Rewording
    question: str
    faults: Sequence[str] = ()


@dataclass(frozen=True, kw_only=True)
class ITD(Method):
    name = "itd"
    access = "black-box"
    position = 5
    needs_settings = ("threshold",)

    threshold: float | None = None
    rounds: PositiveInt = 3
    rewriter: str = "HuggingFaceTB/SmolLM2-360M-Instruct"
    rewriter_args: str = ""  # As key=value;key=value.

    def tuned(self, tuning: Tuning) -> Self:
        if self.threshold is not None:
            return self
        values, leaked = labelled(tuning, ["min_k"])
        fpr, tpr, thresholds = roc_curve(leaked, values[:, 0])  # The best has the largest Youden's J, TPR − FPR.
        return dataclasses.replace(self, threshold=float(thresholds[1:][np.argmax((tpr - fpr)[1:])]))

    def check_helpers(self, device: str | None) -> None:
        try:
            with torch.random.fork_rng(devices=[]):  # Loading draws random numbers.
                self._load(device).try_out()
        except Exception as error:  # A stranger's model can raise anything.
            raise DeconIEPError(
                f"The rewriter of itd does not work, so check rewriter and rewriter_args. {problem_text(error)}"
            ) from None
        finally:
            release_memory()

    def respond(self, checkpoint: Checkpoint, requests: Sequence[Any]) -> list[Any]:
        items, current = checkpoint.items(requests), list(requests)
        flagged = [item for item, is_flagged in zip(items, self._flags(checkpoint, items), strict=True) if is_flagged]
        waiting = drafts = [_first_draft(item, requests) for item in flagged]
        for attempt in range(self.rounds):
            self._rewrite(checkpoint, waiting, attempt)
            for draft in waiting:
                copies = {id(requests[place]): _reworded(requests[place], draft) for place in draft.item.places}
                for place in draft.item.places:
                    current[place] = copies[id(requests[place])]
            if attempt + 1 < self.rounds:
                now = [checkpoint.items([current[place] for place in draft.item.places])[0] for draft in waiting]
                waiting = [draft for draft, again in zip(waiting, self._flags(checkpoint, now), strict=True) if again]
        changed = sum(draft.question != draft.original.item.question for draft in drafts)
        checkpoint.counts.update(items=len(items), flagged=len(drafts), reworded=changed)
        log.info(f"itd flagged {len(drafts)} of {len(items)} items, and reworded {changed}.")
        return checkpoint.plain(current)

    def _flags(self, checkpoint: Checkpoint, items: Sequence[RequestGroup]) -> np.ndarray:
        return detected(checkpoint, [item.text for item in items], ["min_k"])[:, 0] >= self.threshold

    def _rewrite(self, checkpoint: Checkpoint, drafts: Sequence[_Reworded], attempt: int) -> None:
        """Reword each draft in place. A rewrite that changes the item, rather than its wording, is not taken."""
        ordered = sorted(drafts, key=lambda draft: (len(draft.original.prose), draft.original.prose))
        for start in tqdm(range(0, len(ordered), _AT_ONCE), desc=f"itd rewrites ({attempt + 1})", disable=not drafts):
            batch = ordered[start : start + _AT_ONCE]
            texts = [draft.original.prose for draft in batch]
            seed = int(digest([checkpoint.seed, texts, attempt])[:7], 16)
            rewriter = checkpoint.helper("rewriter", lambda: self._load(checkpoint.model.arguments.get("device")))
            replies = rewriter.rewrite(texts, [draft.faults for draft in batch], attempt, seed)
            for draft, text in zip(batch, replies, strict=True):
                faults = _faults(draft, text)
                draft.faults = sorted(faults) or [checks.TOO_CLOSE]
                if faults <= {checks.TOO_CLOSE}:
                    draft.question = draft.original.question_with(text)

    def _load(self, device: str | None) -> Rewriter:
        settings = RunSettings(device=device, batch_size=_AT_ONCE)
        return Rewriter(self.rewriter, self.rewriter_args.replace(";", ","), settings)


def _first_draft(item: RequestGroup, requests: Sequence[Any]) -> _Reworded:
    """An item as first worded. Its document says what the question is, so that passages and choices are kept."""
    doc, prompt = requests[item.places[0]].doc or {}, item.text.prompt
    field = question_field(doc, prompt)
    question = (doc[field] if field and doc[field].strip() in prompt else item.text.question).strip()
    return _Reworded(item, Rewording.of(Item(None, doc, "", field, question)), question)


def _faults(draft: _Reworded, text: str) -> set[str]:
    if draft.original.breaks_code(text):
        return {checks.CHANGES_CODE}
    said = set(checks.words(draft.original.prose))
    if len(said.intersection(checks.words(text))) < _SHARED_WORDS * len(said):
        return {checks.OTHER_TEXT}
    # The right answer is not known here, so no choice may be hinted at.
    choices = [answer.strip() for answer in draft.item.text.answers]
    return {fault for gold in choices or [""] for fault in checks.faults(draft.original.prose, text, gold, choices)}


def _reworded(request: Any, draft: _Reworded) -> Any:
    original = draft.original.item.question
    before, matched, after = request.args[0].rpartition(original) if original else ("", "", request.args[0])
    changed = copy.copy(request)
    changed.arguments = (before + (matched and draft.question) + after, *request.args[1:])
    return changed
