"""Scoring behind a gate: an item is first read plainly, and gets δ only as far as it looks memorised."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple, Protocol

from torch import Tensor
from tqdm import tqdm

from deconiep_lm_eval.detection.evidence import Evidence
from deconiep_lm_eval.detection.gate import Gate
from deconiep_lm_eval.detection.own_text import Locator
from deconiep_lm_eval.detection.signals import Reading
from deconiep_lm_eval.harness.correction import Correction
from deconiep_lm_eval.harness.probes import Probe, sibling_groups
from deconiep_lm_eval.harness.reader import Reader, with_repeat_numbers
from deconiep_lm_eval.harness.tally import Decision
from deconiep_lm_eval.perturbation.saved import SavedGenerator, damaged
from deconiep_lm_eval.scoring.request import Tokens
from deconiep_lm_eval.storage import digest

log = logging.getLogger(__name__)

Answered = tuple[Any, Decision]
# Generates for requests, with a δ for the end of some of their prompts.
Generate = Callable[[list[Any], Mapping[Tokens, Tensor]], list[str]]

# Each prompt's δ is held until its text is written.
_PROMPTS_AT_ONCE = 256


class Memo(Protocol):
    """Finished items, each with all its choices, so that no answer depends on which siblings were kept."""

    def find(self, keys: Sequence[str]) -> dict[str, Any]: ...

    def keep(self, values: Mapping[str, Any]) -> None: ...


class _Judged(NamedTuple):
    openness: float
    own: Reading
    theirs: Reading


def read_gate(saved: SavedGenerator, source: str) -> Gate | None:
    if (record := saved.provenance.gate) is None:
        return None
    try:
        if len(record["trained_by_fold"]) != len(saved.folds) or not record["reference_arguments"]["pretrained"]:
            raise ValueError("its gate does not fit its weights")
        return Gate.from_record(record)
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(source, error) from None


class GatedScoring:
    def __init__(
        self, gate: Gate, markers: Sequence[str], checkpoint: Reader, reference: Reader, correction: Correction
    ) -> None:
        self._gate, self._locate, self._correction = gate, Locator(gate.templates, markers), correction
        self.checkpoint, self.reference = checkpoint, reference
        self.memo: Memo | None = None

    def loglikelihood(self, requests: Sequence[Any]) -> list[Answered]:
        groups = sibling_groups(requests)
        probes = [Probe.of([requests[index].args for index in group], self._locate) for group in groups]
        keys = [digest(["choices", probe]) for probe in probes]
        found = self._memoised(dict(zip(keys, probes, strict=True)), self._choose)
        answers = {}
        for group, probe, key in zip(groups, probes, keys, strict=True):
            scores, decision = found[key]
            for index in group:
                answers[index] = tuple(scores[probe.pairs.index(requests[index].args)]), decision
        return [answers[index] for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: Sequence[Any]) -> list[Answered]:
        keys = [digest(["text", request.args[0]]) for request in requests]
        found = self._memoised({key: r.args[0] for key, r in zip(keys, requests, strict=True)}, self._score_texts)
        return [found[key] for key in keys]

    def generate_until(self, requests: Sequence[Any], generate: Generate) -> list[Answered]:
        # As in the harness, a sampled answer is never reused: not by another request, nor by a later run.
        sampled = any(request.args[1].get("do_sample") for request in requests)
        numbered = enumerate(with_repeat_numbers(requests))
        keys = [digest(["generation", r.args[:2], repeat, sampled and index]) for index, (r, repeat) in numbered]
        work = dict(zip(keys, requests, strict=True))
        found = self._memoised(work, lambda some: self._write(some, generate), keep=not sampled)
        return [found[key] for key in keys]

    def _memoised(
        self,
        work: Mapping[str, Any],
        compute: Callable[[dict[str, Any]], Iterator[dict[str, Answered]]],
        keep: bool = True,
    ) -> dict[str, Answered]:
        memo = self.memo if keep else None
        found = memo.find(list(work)) if memo else {}
        missing = {key: value for key, value in work.items() if key not in found}
        try:
            for finished in compute(missing) if missing else ():
                found |= finished
                if memo:
                    memo.keep(finished)
        finally:
            self.checkpoint.loaded()  # The harness expects a model with weights.
        return {key: (answer, Decision(*decision)) for key, (answer, decision) in found.items()}

    def _judge(self, probes: Sequence[Probe]) -> list[_Judged]:
        judged, unseen = [], 0
        for probe, *readings in zip(probes, self.checkpoint.read(probes), self.reference.read(probes), strict=True):
            evidence = Evidence.of(*readings)
            openness = self._gate.openness(evidence) if probe.prompt.strip() else 0.0
            unseen += self._gate.signal not in ("prompt", "draft" if evidence.choice is None else "choice")
            # Rounded, so that the noise of batching does not reach refinement, which would magnify it.
            judged.append(_Judged(round(openness, 2), *readings))
        if unseen:
            log.warning(
                f"This gate reads the answers of another kind of task and cannot open on {unseen} items, so their "
                "scores are plain. Train a generator on their task alone."
            )
        return judged

    def _choose(self, probes: dict[str, Probe]) -> Iterator[dict[str, Answered]]:
        judged = dict(zip(probes, self._judge(list(probes.values())), strict=True))
        yield {
            key: ([[scores.total, scores.greedy] for scores in item.own.answers], Decision())
            for key, item in judged.items()
            if not item.openness
        }
        self.checkpoint.loaded()
        # In the order of their text, items that share shots follow each other.
        for key in _progress(sorted((key for key in probes if judged[key].openness), key=probes.__getitem__)):
            probe, (openness, own, theirs) = probes[key], judged[key]
            target = self._gate.target(openness, own.totals, theirs.totals)
            scores, reached = self._correction.of_choices(probe, openness * self._gate.strength, target)
            yield {key: (scores, Decision(openness, reached, probe.fold))}

    def _score_texts(self, texts: dict[str, str]) -> Iterator[dict[str, Answered]]:
        probes = [Probe.of_text(text) for text in texts.values()]
        judged = self._judge(probes)
        self.checkpoint.loaded()
        for key, probe, item in zip(_progress(list(texts)), probes, judged, strict=True):
            total = self._correction.of_text(probe, texts[key], item.openness * self._gate.strength)
            yield {key: (total, Decision(item.openness, True, probe.fold))}

    def _write(self, requests: dict[str, Any], generate: Generate) -> Iterator[dict[str, Answered]]:
        asked = [request.args[:2] for request in requests.values()]
        drafts = self.checkpoint.drafts(asked) if self._gate.signal == "draft" else [""] * len(asked)
        probes = [Probe.of_draft(text, draft, self._locate) for (text, _), draft in zip(asked, drafts, strict=True)]
        judged = zip(requests, probes, self._judge(probes), strict=True)
        flagged = {key: (probe, item.openness) for key, probe, item in judged if item.openness}
        targets = dict(zip(flagged, self.reference.drafts([requests[key].args[:2] for key in flagged]), strict=True))
        self.checkpoint.loaded()

        if plain := [key for key in requests if key not in flagged]:
            some = [requests[key] for key in plain]
            texts = self.checkpoint.responses("generate_until", some) if self.checkpoint.store else generate(some, {})
            yield {key: (text, Decision()) for key, text in zip(plain, texts, strict=True)}

        def options_of(key: str) -> str:
            return digest(requests[key].args[1])

        # A prompt may come again with other options, and then has another target.
        for _, group in groupby(sorted(flagged, key=lambda key: (options_of(key), flagged[key])), options_of):
            alike = list(group)
            for start in range(0, len(alike), _PROMPTS_AT_ONCE):
                keys, deltas, decisions = alike[start : start + _PROMPTS_AT_ONCE], {}, {}
                for key in _progress(keys):
                    probe, openness = flagged[key]
                    if probe not in decisions:
                        tokens, delta, reached = self._correction.of_prompt(
                            probe, requests[key].args[1], openness * self._gate.strength, targets[key]
                        )
                        deltas[tokens], decisions[probe] = delta, Decision(openness, reached, probe.fold)
                texts = generate([requests[key] for key in keys], deltas)
                yield {key: (text, decisions[flagged[key][0]]) for key, text in zip(keys, texts, strict=True)}


def _progress(keys: list[str]) -> Any:
    return tqdm(keys, desc="Correcting flagged items", disable=not keys)
