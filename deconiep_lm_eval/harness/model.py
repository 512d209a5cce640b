"""`lm_eval --model deconiep`."""

import logging
import os
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from accelerate import find_executable_batch_size
from torch import Tensor
from tqdm import tqdm

from deconiep_lm_eval.credentials import is_secret, without_secrets
from deconiep_lm_eval.data.identity import item_id
from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.harness.loading import CausalLM, check_spelling
from deconiep_lm_eval.harness.results import mark_results_files, scope_response_cache, show_cached_requests
from deconiep_lm_eval.perturbation.embedding import Perturbation, editing_embeddings, sample_embeddings
from deconiep_lm_eval.perturbation.fingerprint import weights_fingerprint
from deconiep_lm_eval.perturbation.saved import load_generator
from deconiep_lm_eval.scoring.generation import Generation
from deconiep_lm_eval.scoring.request import Request
from deconiep_lm_eval.scoring.scorer import Scorer
from deconiep_lm_eval.settings import checked_number
from deconiep_lm_eval.storage import digest

log = logging.getLogger(__name__)

_ARGUMENTS_WITHOUT_EFFECT = {"batch_size", "max_batch_size", "device", "splits", "paraphrases"}


class DeconIEPLM(CausalLM):
    """The harness's `hf` model, with a generator's δ added to each prompt's embeddings.

    Args:
        pretrained: The checkpoint, as for `hf`.
        generator: The folder that `deconiep train` wrote, or its Hub id.
        zeta: The bound on δ, in embedding units. By default the generator's own; 0 scores as `hf` does.
        generator_revision: The generator's revision on the Hub.
        share_prefixes: False scores each request on its own.
        **arguments: Any argument of `hf`.
    """

    def __init__(
        self,
        pretrained: Any = None,
        generator: str | os.PathLike[str] | None = None,
        zeta: float | None = None,
        generator_revision: str | None = None,
        share_prefixes: bool = True,
        **arguments: Any,
    ) -> None:
        check_spelling(type(self), arguments)
        if pretrained is None or generator is None or generator == "":
            raise DeconIEPError(
                "--model deconiep needs --model_args pretrained=MODEL,generator=DIR. "
                "Make a generator with `deconiep train --model MODEL --reference BASE --tasks TASK --out DIR`."
            )
        if zeta is not None:
            checked_number("zeta", zeta)
        if any(map(is_secret, arguments)):
            log.warning("The harness prints --model_args in its log, tokens included. Set HF_TOKEN instead.")
        self._source = str(generator)
        self._saved = load_generator(self._source, generator_revision, arguments.get("token"))
        self.zeta = float(self._saved.provenance.zeta if zeta is None else zeta)
        super().__init__(pretrained, **arguments)

        embeddings = sample_embeddings(self.model)
        self._weights = weights_fingerprint(self.model)
        self._check_fit(embeddings.shape[-1])
        self._perturbation = None
        if self.zeta:
            self._perturbation = Perturbation(self._saved.generator.to(embeddings.device), self.zeta)
        self._scorer = Scorer(self.model, self._perturbation, self.mixed_precision_dtype, share_prefixes)
        self._generation = Generation(self._scorer)
        self._arguments = {k: v for k, v in without_secrets(arguments).items() if k not in _ARGUMENTS_WITHOUT_EFFECT}
        self._trained_items = frozenset(self._saved.provenance.trained_items)
        self._trained_items_scored: set[str] = set()
        self._trained_items_elsewhere = 0
        mark_results_files()
        show_cached_requests()

    def _check_fit(self, width: int) -> None:
        trained_for = self._saved.provenance
        remedy = "Train a generator for this checkpoint with `deconiep train`."
        if (expected := self._saved.generator.shape.embedding_width) != width:
            raise DeconIEPError(
                f"The generator '{self._source}' was made for an embedding width of {expected} "
                f"({trained_for.checkpoint}), but this model's is {width}. {remedy}"
            )
        if self._weights != trained_for.checkpoint_fingerprint:
            log.warning(
                f"The generator '{self._source}' was trained for other weights ({trained_for.checkpoint}) than "
                f"these, or they are quantised or offloaded otherwise. Its δ may mean nothing here. {remedy}"
            )

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        self._note_unless_cached(requests)
        return super().loglikelihood(requests, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        """The text is its own prompt, so all of it gets δ. The generator is causal: no token sees ahead."""
        self._note_unless_cached(requests)
        return super().loglikelihood_rolling(requests, disable_tqdm)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        self._note_unless_cached(requests)
        return super().generate_until(requests, disable_tqdm)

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

    def _model_call(self, inps: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Only the harness's `batch_size=auto` probe comes here. It must pay for the generator too."""
        perturbation = self._perturbation
        if perturbation is None:
            return super()._model_call(inps, *args, **kwargs)

        def edit(_: Tensor, embeddings: Tensor) -> Tensor:
            return perturbation.add(embeddings, torch.stack([perturbation.delta(row) for row in embeddings]))

        with editing_embeddings(self.model, edit):
            return super()._model_call(inps, *args, **kwargs)

    def _model_generate(self, context: Tensor, max_length: int, stop: list[str], **options: Any) -> Tensor:
        generate = partial(super()._model_generate, context, max_length, stop)
        options.setdefault("attention_mask", torch.ones_like(context))
        return self._generation.run(generate, context, max_length, options)

    def set_cache_hook(self, cache_hook: Any) -> None:
        """The harness keys `--use_cache` on the request alone. Give each setting a table of its own."""
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is not None:
            model = [
                self.model.name_or_path,
                self._weights,
                self.model.dtype,
                self.tokenizer_name,
                self._arguments,
            ]
            scope_response_cache(cache_hook.dbdict, digest([self._saved.fingerprint, self.zeta, *model]))

    def _note_trained_items(self, requests: list[Any]) -> None:
        docs = (getattr(request, "original_doc", None) or getattr(request, "doc", None) for request in requests)
        trained = self._trained_items.intersection(map(item_id, {id(doc): doc for doc in docs if doc}.values()))
        if self.zeta and trained:
            self._trained_items_scored |= trained
            share = f" by process {self.rank}" if self.world_size > 1 else ""
            log.warning(
                f"The generator was trained on {len(trained)} of the items being scored{share}, and follows the "
                "reference more closely on those. To keep them apart, give the same deconiep_<benchmark> tasks and "
                "splits to `deconiep train` and to lm_eval."
            )

    def _note_unless_cached(self, requests: list[Any]) -> None:
        if self.cache_hook.dbdict is None:  # Otherwise the cache has shown us all requests, not just these.
            self._note_trained_items(requests)

    def barrier(self) -> None:
        super().barrier()
        own = len(self._trained_items_scored)
        self._trained_items_elsewhere = int(self.all_gather(torch.tensor([own], device=self.device)).sum()) - own

    def get_model_info(self) -> dict[str, Any]:
        provenance = self._saved.provenance
        ours = {
            "version": version("deconiep-lm-eval"),
            "generator": self._source,
            "generator_fingerprint": self._saved.fingerprint,
            "zeta": self.zeta,
            "reference": provenance.reference,
            "trained_for_these_weights": self._weights == provenance.checkpoint_fingerprint,
            "trained_items_scored": len(self._trained_items_scored) + self._trained_items_elsewhere,
            "unshared_because": self._scorer.unshared_because,
        }
        return {**super().get_model_info(), "deconiep": ours}
