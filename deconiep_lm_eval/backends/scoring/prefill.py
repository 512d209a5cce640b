"""A batch of prompts, computed once for three ends: to score their questions, to generate, and to score the answers."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from deconiep_lm_eval.backends.scoring.forward import without_adapter
from deconiep_lm_eval.backends.scoring.generation_cache import cache_of
from deconiep_lm_eval.backends.scoring.request import KeysAndValues, Readout, Request, Tokens
from deconiep_lm_eval.backends.scoring.scorer import Scorer
from deconiep_lm_eval.backends.scoring.tree import PrefixTree, score_tree
from deconiep_lm_eval.stats.likelihood import Likelihood

Scoring = Callable[[Iterable[Readout], Sequence[Request]], Iterable[tuple[int, Likelihood]]]


class Prefill:
    """`questions` has the requests of each prompt. `found` lacks any that do not lie along it, such as a cut one."""

    def __init__(
        self, scorer: Scorer, questions: Sequence[Sequence[Request]], scoring: Scoring, answer_tokens: int
    ) -> None:
        self._scorer, self._questions, self._scoring, self._answer_tokens = scorer, questions, scoring, answer_tokens
        self._prompts: Sequence[Tokens] = ()
        self._steps: list[Tensor] = []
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
        places = [torch.cat([torch.arange(before), before + path]) for path in paths]
        columns = pad_sequence(places, batch_first=True, padding_side="left")

        def rows(parts: Sequence[Tensor]) -> Tensor:
            return torch.cat(list(parts), dim=-2)[0][..., columns.to(parts[0].device), :].movedim(-3, 0)

        layers = (zip(*layer, strict=True) for layer in zip(*passes, strict=True))
        self._prompts = prompts
        return cache_of((rows(keys), rows(values)) for keys, values in layers)

    @contextmanager
    def keeping_logits(self) -> Iterator[None]:
        """Around the generation that goes on from `cache`. They are taken before any penalty."""

        def keep(_: Any, __: Any, output: Any) -> None:
            if len(self._steps) < self._answer_tokens:
                self._steps.append(output.logits[:, -1])

        with without_adapter(self._scorer.forward.model).register_forward_hook(keep):
            yield

    def score_answers(self, answers: Sequence[Sequence[Request]], written: Sequence[Sequence[int]]) -> None:
        """One at most for each prompt. Generation has scored those whose tokens are the ones that it wrote."""

        def was_written(row: int, answer: Request) -> bool:
            own = written[row][: min(len(answer.targets), len(self._steps))]
            return len(own) == len(answer.targets) and answer.prompt == (*self._prompts[row], *own[:-1])

        asked = {row: each for row, own in enumerate(answers) for each in own if was_written(row, each)}

        def readout(step: int) -> Readout:
            reads = [
                (row, at, step, each.targets[step])
                for at, (row, each) in enumerate(asked.items())
                if step < len(each.targets)
            ]
            return Readout(self._steps[step], *torch.tensor(reads, device=self._steps[step].device).T)

        longest = max((len(each.targets) for each in asked.values()), default=0)
        self._note(map(readout, range(longest)), [*asked.values()])

    def _note(self, readouts: Iterable[Readout], requests: Sequence[Request]) -> None:
        self.found |= {requests[at]: scores for at, scores in self._scoring(readouts, requests)}
