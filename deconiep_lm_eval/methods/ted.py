"""TED (Dong et al., 2024): score the distinct samples that are unlike the greedy answer."""

import dataclasses
import random
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Annotated, Any, Literal, Self

import torch
from lm_eval.api.instance import Instance
from pydantic import Field, NonNegativeInt
from rapidfuzz.distance import Levenshtein
from scipy.special import softmax

from deconiep_lm_eval import Checkpoint, Method, Tuning, UnsupportedError
from deconiep_lm_eval.harness.grading import Graded, grade, graded_with, picking
from deconiep_lm_eval.harness.items import Question
from deconiep_lm_eval.runtime.keys import digest

_TEMPERATURE, _COMPARED_TOKENS = 0.8, 100
Temperature = Annotated[float, Field(ge=1e-3)]
_CHOICE_TEMPERATURES = (_TEMPERATURE, 0.4, 1.2, 1.6, 2.4, 3.2, 4.8, 6.4)
# Or transformers, and a model's generation config, would cut its tail off.
_WHOLE_DISTRIBUTION = {"top_k": 0, "top_p": 1.0, "repetition_penalty": 1.0}


@dataclass(frozen=True, kw_only=True)
class TED(Method):
    """Scores the `samples` that are more than `distance` token edits from the greedy answer.

    On multiple choice a sample is a choice, drawn by its likelihood, and has no wording that could vary. `drop=always`
    is the rule to the letter. `drop=unanimous`, the default, takes the samples as all differently worded, unless every
    one is the greedy choice.
    """

    name = "ted"
    access = "black-box"
    position = 4

    samples: Annotated[int, Field(ge=1, lt=10_000)] = 50
    distance: NonNegativeInt = 2
    temperature: Temperature = _TEMPERATURE
    choice_temperature: Temperature | None = None
    drop: Literal["always", "unanimous"] | None = None

    def tuned(self, tuning: Tuning) -> Self:
        if any(question.kind == "generate_until" for question in tuning.questions):
            return self
        rules: list[Any] = [self.drop] if self.drop else ["always", "unanimous"]
        temperatures = [self.choice_temperature] if self.choice_temperature else _CHOICE_TEMPERATURES
        candidates = [dataclasses.replace(self, drop=d, choice_temperature=t) for d in rules for t in temperatures]
        return tuning.best(candidates)

    def respond(self, checkpoint: Checkpoint, requests: Sequence[Any]) -> list[Any]:
        """One surviving sample drawn at random, since the harness takes one answer. Its expected score is TED's."""
        if requests[0].request_type != "generate_until":
            raise UnsupportedError(
                "method=ted runs in lm_eval only on generative tasks: a log-likelihood cannot say that no sample "
                "survived. `deconiep compare` scores multiple choice with it."
            )
        draw = random.Random(checkpoint.seed)
        return [draw.choice(texts or [""]) for texts in self._surviving_texts(checkpoint, requests)]

    def scores(self, checkpoint: Checkpoint, questions: Sequence[Question]) -> list[Graded]:
        written = [question for question in questions if question.kind == "generate_until"]
        texts = iter(self._surviving_texts(checkpoint, [question.requests[0] for question in written]))
        unwritten = [question for question in questions if question.kind != "generate_until"]
        plain = iter(graded_with(checkpoint.plain, unwritten))
        graded = []
        for question in questions:
            if question.kind == "generate_until":
                scores = [grade(question, [[text]]).score or 0 for text in next(texts)]
            else:
                picks = self._surviving_choices(next(plain), digest([checkpoint.seed, question.item.id]))
                worth = {pick: grade(question, picking(question, pick)).score or 0 for pick in set(picks)}
                scores = [worth[pick] for pick in picks]
            graded.append(Graded(fmean(scores or [0])))
        return graded

    def _surviving_choices(self, plain: Graded, seed: str) -> list[int]:
        if plain.log_probs is None:
            raise UnsupportedError("ted needs answers to sample: a generative task, or one with choices.")
        weights = softmax([value / (self.choice_temperature or self.temperature) for value in plain.log_probs])
        drawn = random.Random(seed).choices(range(len(weights)), weights, k=self.samples)
        others = sorted(set(drawn) - {int(weights.argmax())})
        return drawn if others and self.drop != "always" else others

    def _surviving_texts(self, checkpoint: Checkpoint, requests: Sequence[Any]) -> list[list[str]]:
        def asking(request: Any, **options: Any) -> Any:
            return Instance("generate_until", request.doc, (request.args[0], request.args[1] | options), 0)

        def opening(text: str) -> list[int]:
            return checkpoint.model.encoder.tok_encode(text.strip(), add_special_tokens=False)[:_COMPARED_TOKENS]

        greedy = checkpoint.plain([asking(request, do_sample=False, temperature=0.0) for request in requests])
        survivors = []
        for request, answer in zip(requests, greedy, strict=True):
            # An item at a time, so that its samples do not depend on the other items.
            torch.manual_seed(int(digest([checkpoint.seed, request.args[0]])[:15], 16))
            sample = asking(request, do_sample=True, temperature=self.temperature, **_WHOLE_DISTRIBUTION)
            texts = dict.fromkeys(checkpoint.answer([sample] * self.samples))
            usual = opening(answer)
            survivors.append([text for text in texts if Levenshtein.distance(usual, opening(text)) > self.distance])
        return survivors
