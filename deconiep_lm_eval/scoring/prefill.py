"""A batch of prompts, computed once for three ends: to score their questions, to generate, and to score the answers."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from deconiep_lm_eval.scoring.generation_cache import cache_of
from deconiep_lm_eval.scoring.likelihood import Likelihood
from deconiep_lm_eval.scoring.request import KeysAndValues, Readout, Request, Tokens
from deconiep_lm_eval.scoring.scorer import Scorer
from deconiep_lm_eval.scoring.tree import PrefixTree, score_tree

Scoring = Callable[[Iterable[Readout], Sequence[Request]], Iterable[tuple[int, Likelihood]]]


class Prefill:
    """`questions` has the requests of each prompt. `found` lacks any that do not lie along it, such as a cut one."""

    def __init__(self, scorer: Scorer, questions: Sequence[Sequence[Request]], scoring: Scoring) -> None:
        self._scorer, self._questions, self._scoring = scorer, questions, scoring
        self._prompts: Sequence[Tokens] = ()
        self._cache: Any = None
        self.found: dict[Request, Likelihood] = {}

    def cache(self, prompts: Sequence[Tokens], shots: Callable[[int], KeysAndValues]) -> Any:
        """Left-padded, up to each prompt's last token, or None if there is nothing to gain.

        `shots` gives the states of what the prompts begin with, for at most so many tokens.
        """
        scorer, pairs = self._scorer, zip(prompts, self._questions, strict=True)
        questions = [each for prompt, own in pairs for each in own if prompt[:-1][: each.length] == each.prompt]
        requests = [*questions, *(Request(prompt[:-1], (), ()) for prompt in prompts)]
        pass_tokens = min(scorer.pass_tokens, len(prompts) * max(map(len, prompts)))
        scorer.verify(requests, pass_tokens)
        if not questions or scorer.unshared_because:
            return None
        past = shots(min(each.length - len(each.targets) for each in questions))
        before = past[0][0].shape[-2] if past else 0
        tree = PrefixTree({at: each._replace(plain=before).without_plain() for at, each in enumerate(requests)})
        passes = [past] if past else []
        self._note(score_tree(scorer.forward, None, tree, pass_tokens, past=past, kept=passes), questions)

        paths = (tree.nodes_of(len(questions) + row) for row in range(len(prompts)))
        # A padded place is masked, so it may hold any state.
        columns = _padded([[*range(before), *(before + path).tolist()] for path in paths], "left")

        def rows(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat(list(parts), dim=-2)[0][..., columns.to(parts[0].device), :].movedim(-3, 0)

        layers = (zip(*layer, strict=True) for layer in zip(*passes, strict=True))
        self._prompts, self._cache = prompts, cache_of((rows(keys), rows(values)) for keys, values in layers)
        return self._cache

    def score_answers(self, answers: Sequence[Sequence[Request]]) -> None:
        """One at most for each prompt, once generation is done with the cache."""
        if self._cache is None:
            return
        forward, prompts = self._scorer.forward, self._prompts
        asked = {row: each for row, own in enumerate(answers) for each in own if self._continues(prompts[row], each)}
        if not asked:
            return
        mask = _padded([[1] * (len(prompt) - 1) for prompt in prompts], "left")
        for layer in self._cache.layers:
            layer.keys, layer.values = (states[..., : mask.shape[1], :] for states in (layer.keys, layer.values))
        whole = [asked[row].prompt if row in asked else prompt for row, prompt in enumerate(prompts)]
        places = [range(len(prompt) - 1, len(own)) for prompt, own in zip(prompts, whole, strict=True)]
        ids = _padded([own[each.start :] for own, each in zip(whole, places, strict=True)], "right")
        reads = [(row, at, *read) for at, row in enumerate(asked) for read in enumerate(asked[row].targets)]
        row, request, offset, token = torch.tensor(reads).T
        inputs = {
            "attention_mask": torch.cat([mask, torch.ones_like(ids)], dim=1).to(forward.device),
            "position_ids": _padded(places, "right").to(forward.device),
            forward.cache_argument: self._cache,
        }
        logits = forward(ids, row, offset, None, use_cache=True, **inputs)
        columns = (each.to(logits.device) for each in (torch.arange(len(reads)), request, offset, token))
        self._note([Readout(logits, *columns)], [*asked.values()])

    def _continues(self, prompt: Tokens, answer: Request) -> bool:
        return answer.prompt == (*prompt, *answer.targets[:-1]) and answer.length <= self._scorer.span

    def _note(self, readouts: Iterable[Readout], requests: Sequence[Request]) -> None:
        self.found |= {requests[at]: scores for at, scores in self._scoring(readouts, requests)}


def _padded(rows: Sequence[Sequence[int]], side: str) -> Tensor:
    return pad_sequence([torch.tensor(row, dtype=torch.long) for row in rows], batch_first=True, padding_side=side)
