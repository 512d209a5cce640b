"""Scoring behind a gate: an item is first read plainly, and gets δ only as far as it looks memorised."""

import logging
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from tqdm import tqdm

from deconiep_lm_eval.backends.model import Model, request_keys
from deconiep_lm_eval.backends.score_store import CachedItems, ScoreStore
from deconiep_lm_eval.decontamination.correction import Correction, FlaggedChoices, FlaggedPrompt
from deconiep_lm_eval.decontamination.refinement import is_met
from deconiep_lm_eval.decontamination.saved_generator import SavedGenerator, damaged
from deconiep_lm_eval.decontamination.tally import Decision
from deconiep_lm_eval.harness.item_text import ItemText, for_each_request, items_in
from deconiep_lm_eval.runtime import progress
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.stats.familiarity import Familiarity
from deconiep_lm_eval.stats.gate import Gate
from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods

log = logging.getLogger(__name__)

Answered = tuple[Any, Decision]

# Their δ are held together, and their answers are kept before the next ones begin.
_ITEMS_AT_ONCE = 256
CORRECTING = "Correcting flagged items"


class _Judged(NamedTuple):
    openness: float
    checkpoint: ItemLikelihoods
    reference: ItemLikelihoods


def read_gate(saved: SavedGenerator) -> Gate | None:
    if (record := saved.provenance.gate) is None:
        return None
    try:
        if len(record["trained_by_fold"]) != len(saved.folds) or not record["reference_arguments"]["pretrained"]:
            raise ValueError("its gate does not fit its weights")
        return Gate.from_record(record)
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(saved.source, error) from None


class GatedScoring:
    def __init__(self, gate: Gate, checkpoint: Model, reference: Model, correction: Correction) -> None:
        self._gate, self._checkpoint, self._reference, self._correction = gate, checkpoint, reference, correction
        self._locate = checkpoint.locator(gate)
        # Finished items, each with all its choices, so that no answer depends on which siblings were kept.
        self.memo: ScoreStore | CachedItems | None = None

    def respond(self, kind: str, requests: Sequence[Any]) -> list[Answered]:
        if kind == "loglikelihood":
            items = items_in(kind, requests, self._locate)
            keys = [digest(["choices", item.text.key]) for item in items]
            found = self._memoised(keys, [item.text for item in items], self._choose)
            return for_each_request(requests, items, [[(tuple(a), decision) for a in own] for own, decision in found])
        if kind == "loglikelihood_rolling":
            texts = [request.args[0] for request in requests]
            return self._memoised([digest(["text", text]) for text in texts], texts, self._score_texts)
        # As in the harness, a sampled answer is never reused: not by another request, nor by a later run.
        sampled = any(request.args[1].get("do_sample") for request in requests)
        keys = [digest([key, sampled and place]) for place, key in enumerate(request_keys(kind, requests))]
        return self._memoised(keys, requests, self._write, keep=not sampled)

    def _memoised(
        self,
        keys: Sequence[str],
        work: Sequence[Any],
        compute: Callable[[dict[str, Any]], Iterator[dict[str, Answered]]],
        keep: bool = True,
    ) -> list[Answered]:
        memo = self.memo if keep else None
        found = memo.find(keys) if memo else {}
        missing = {key: value for key, value in zip(keys, work, strict=True) if key not in found}
        for finished in compute(missing) if missing else ():
            found |= finished
            if memo:
                memo.keep(finished)
        return [(found[key][0], Decision(*found[key][1])) for key in keys]

    def _judge(self, texts: Sequence[ItemText]) -> list[_Judged]:
        judged, unseen = [], 0
        plain, reordered = self._checkpoint.score(texts), self._checkpoint.reordered_for(self._gate, texts)
        for text, own, moved, other in zip(texts, plain, reordered, self._reference.score(texts), strict=True):
            familiarity = Familiarity.of(own, other, moved)
            unseen += self._gate.signal not in (
                "prompt",
                *(["draft"] if familiarity.choice is None else ["choice", "order"]),
            )
            judged.append(_Judged(self._gate.decide(text, familiarity), own, other))
        if unseen:
            log.warning(
                f"This gate reads the answers of another kind of task and cannot open on {unseen} items, so their "
                "scores are plain. Train a generator on their task alone."
            )
        return judged

    def _choose(self, texts: dict[str, ItemText]) -> Iterator[dict[str, Answered]]:
        plain, flagged, openness = {}, {}, {}
        for (key, text), item in zip(texts.items(), self._judge(list(texts.values())), strict=True):
            openness[key], totals = item.openness, item.checkpoint.totals
            target = self._gate.target(item.openness, totals, item.reference.totals)
            if item.openness and not is_met(totals, target, text.answers):
                flagged[key] = FlaggedChoices(text, item.openness * self._gate.strength, target)
            else:
                decision = Decision(item.openness, True, text.fold) if item.openness else Decision()
                plain[key] = [[answer.total, answer.greedy] for answer in item.checkpoint.answers], decision
        yield plain
        # In the order of their text, items that share shots follow each other.
        for keys in self._in_turn(sorted(flagged, key=texts.__getitem__)):
            found = zip(keys, self._correction.of_choices([flagged[key] for key in keys]), strict=True)
            yield {key: (scores, Decision(openness[key], met, texts[key].fold)) for key, (scores, met) in found}

    def _score_texts(self, passages: dict[str, str]) -> Iterator[dict[str, Answered]]:
        texts = [ItemText.of_passage(passage) for passage in passages.values()]
        judged = self._judge(texts)
        if flagged := sum(item.openness > 0 for item in judged):
            log.warning(
                f"{flagged} passages look memorised. Their δ cannot be refined, so it may take off too little or too "
                "much, and they count as uncorrected. Compare with the reference's own perplexity."
            )
        self._checkpoint.loaded()
        for key, text, item in zip(tqdm(passages, desc="Scoring texts"), texts, judged, strict=True):
            total = self._correction.of_text(text, passages[key], item.openness * self._gate.strength)
            yield {key: (total, Decision(item.openness, not item.openness, text.fold))}

    def _write(self, requests: dict[str, Any]) -> Iterator[dict[str, Answered]]:
        keys, draft = list(requests), self._checkpoint.drafts if self._gate.signal == "draft" else None
        items = items_in("generate_until", list(requests.values()), self._locate, draft)
        judged = zip(items, self._judge([item.text for item in items]), strict=True)
        flagged = {keys[at]: (text, each.openness) for (places, text), each in judged if each.openness for at in places}
        targets = dict(zip(flagged, self._reference.drafts([requests[key].args[:2] for key in flagged]), strict=True))
        if plain := [key for key in requests if key not in flagged]:
            # With no store to reuse them from, equal requests must not share a sampled answer.
            model = self._checkpoint if self._checkpoint.store else self._checkpoint.loaded()
            written = model.respond("generate_until", [requests[key] for key in plain])
            yield {key: (text, Decision()) for key, text in zip(plain, written, strict=True)}

        def options_of(key: str) -> str:
            return digest(requests[key].args[1])

        # A prompt may come again with other options, and then has another target.
        for _, group in groupby(sorted(flagged, key=lambda key: (options_of(key), flagged[key])), options_of):
            for keys in self._in_turn(list(group)):
                distinct = {
                    text: FlaggedPrompt(text, requests[key].args[1], openness * self._gate.strength, targets[key])
                    for key in keys
                    for text, openness in [flagged[key]]
                }
                found = dict(zip(distinct, self._correction.of_prompts([*distinct.values()]), strict=True))
                steered = {key: found[flagged[key][0]] for key in keys}
                unknown = [key for key in keys if steered[key].answer is None]
                deltas = {each.prompt: each.delta for each in found.values()}
                answers = iter(self._correction.write([requests[key] for key in unknown], deltas) if unknown else ())
                yield {
                    key: (
                        next(answers) if own.answer is None else own.answer,
                        Decision(openness, own.reached, text.fold),
                    )
                    for key, own in steered.items()
                    for text, openness in [flagged[key]]
                }

    def _in_turn(self, keys: list[str]) -> Iterator[list[str]]:
        with progress.step(CORRECTING, len(keys)) as advance:
            for start in range(0, len(keys), _ITEMS_AT_ONCE):
                self._checkpoint.loaded(alone=True)
                yield (some := keys[start : start + _ITEMS_AT_ONCE])
                advance(len(some))
