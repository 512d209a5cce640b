"""The harness's `hf` model on our scoring path, where requests share their prefixes."""

import logging
from functools import partial
from typing import Any

import torch
from accelerate import find_executable_batch_size
from torch import Tensor
from tqdm import tqdm

from deconiep_lm_eval.harness.loading import CausalLM
from deconiep_lm_eval.scoring.generation import Generation
from deconiep_lm_eval.scoring.request import Request
from deconiep_lm_eval.scoring.scorer import Scorer

log = logging.getLogger(__name__)


class SharingLM(CausalLM):
    """It needs `score_with` before its first request."""

    def score_with(self, scorer: Scorer) -> None:
        """Call it again whenever δ or the model changes: generation keeps the states of a prefix."""
        self._scorer, self._generation = scorer, Generation(scorer)

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, override_bs: int | None = None
    ) -> list[tuple[float, bool]]:
        for request in requests:
            self.check_scorable(*request)
        if cut := sum(len(context) + len(ending) > self.max_length + 1 for _, context, ending in requests):
            log.warning(f"{cut} requests are longer than the model's {self.max_length} tokens and are cut on the left.")
        # The windows of a rolling request come with no text, and share nothing.
        rolling = any(texts is None for texts, _, _ in requests)
        fitted = [Request.fitted(context, ending, self.max_length, rolling) for _, context, ending in requests]
        answers: dict[int, tuple[float, bool]] = {}
        hidden = disable_tqdm or rolling or self.rank != 0
        with tqdm(total=len(requests), disable=hidden, desc="Running loglikelihood requests") as bar:

            def score_the_rest(batch_size: int) -> None:
                waiting = [index for index in range(len(fitted)) if index not in answers]
                batch = [fitted[index] for index in waiting]
                for place, answer in self._scorer.answers(batch, batch_size, self.softmax_dtype, not rolling):
                    answers[waiting[place]] = answer
                    if not rolling:
                        self.cache_hook.add_partial("loglikelihood", requests[waiting[place]][0], answer)
                    bar.update()
                if self.batch_size == "auto":
                    self.batch_sizes = {0: batch_size}

            if self.batch_size != "auto" or override_bs:
                score_the_rest(override_bs or self.batch_size)
            else:  # The real passes, generator included, are the memory probe.
                find_executable_batch_size(score_the_rest, self.max_batch_size or 64)()
        return [answers[index] for index in range(len(fitted))]

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **options: Any) -> Tensor:
        generate = partial(super()._model_generate, context, max_length, stop)
        options.setdefault("attention_mask", torch.ones_like(context))
        return self._generation.run(generate, context, max_length, options)
