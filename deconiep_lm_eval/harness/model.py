"""A checkpoint behind its generator: what `lm_eval --model deconiep` runs unless `method=` names a rival."""

import logging
import os
from collections.abc import Mapping, Sequence
from functools import partial
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor

from deconiep_lm_eval.credentials import is_secret, without_secrets
from deconiep_lm_eval.data.identity import item_id
from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.harness.correction import Correction
from deconiep_lm_eval.harness.gated import Answered, GatedScoring, read_gate
from deconiep_lm_eval.harness.loading import check_spelling
from deconiep_lm_eval.harness.reader import model_identity
from deconiep_lm_eval.harness.reference import reference_arguments, take_turns
from deconiep_lm_eval.harness.results import (
    CachedItems,
    affecting_scores,
    mark_results_files,
    scope_response_cache,
    show_cached_requests,
)
from deconiep_lm_eval.harness.score_store import ScoreStore
from deconiep_lm_eval.harness.sharing import SharingLM
from deconiep_lm_eval.harness.tally import Decision, Tally
from deconiep_lm_eval.perturbation.embedding import Perturbation, editing_embeddings, sample_embeddings
from deconiep_lm_eval.perturbation.fingerprint import weights_fingerprint
from deconiep_lm_eval.perturbation.saved import load_generator
from deconiep_lm_eval.scoring.request import Tokens
from deconiep_lm_eval.scoring.scorer import Scorer
from deconiep_lm_eval.settings import REFINE_STEPS, checked_number
from deconiep_lm_eval.storage import digest

log = logging.getLogger(__name__)
_harness_log = logging.getLogger("lm_eval.deconiep")  # It shows more than warnings.


class DeconIEPLM(SharingLM):
    """The harness's `hf` model, with δ added to the embeddings of prompts that look memorised.

    Args:
        pretrained: The checkpoint, as for `hf`.
        generator: The folder that `deconiep train` wrote, or its Hub id.
        zeta: The bound on δ, in embedding units. By default the generator's own; 0 scores as `hf` does.
        generator_revision: The generator's revision on the Hub.
        share_prefixes: False scores each request on its own.
        reference: Where the gate's reference is now, if it has moved since training.
        reference_args: Its arguments, in place of those used in training: a dict, or `key=value;key=value`.
        refine_steps: The most gradient steps on a flagged item's δ. 0 uses the generator's δ as it is.
        **arguments: Any argument of `hf`.
    """

    def __init__(
        self,
        pretrained: Any = None,
        generator: str | os.PathLike[str] | None = None,
        zeta: float | None = None,
        generator_revision: str | None = None,
        share_prefixes: bool = True,
        *,
        reference: str | os.PathLike[str] | None = None,
        reference_args: str | Mapping[str, Any] | None = None,
        refine_steps: int = REFINE_STEPS,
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
        if type(refine_steps) is not int or refine_steps < 0:
            raise DeconIEPError(f"refine_steps must be a whole number, 0 or more, but is {refine_steps!r}.")
        if any(map(is_secret, arguments)) or without_secrets(reference_args) != reference_args:
            log.warning("The harness prints --model_args in its log, tokens included. Set HF_TOKEN instead.")
        self._source = str(generator)
        self._saved = load_generator(self._source, generator_revision, arguments.get("token"))
        self.zeta = float(self._saved.provenance.zeta if zeta is None else zeta)
        self._gate = read_gate(self._saved, self._source)
        theirs = None
        if self._gate and self._gate.groups and self.zeta:
            theirs = reference_arguments(self._saved.provenance.gate or {}, reference, reference_args, arguments)
        super().__init__(pretrained, **arguments)

        embeddings = sample_embeddings(self.model)
        self._weights = weights_fingerprint(self.model)
        self._check_fit(embeddings.shape[-1])
        self._perturbation = None
        folds = [generator.to(embeddings.device) for generator in self._saved.folds]
        if self.zeta and not self._gate:
            self._perturbation = Perturbation(folds[0], self.zeta)
        self.score_with(Scorer(self.model, self._perturbation, self.mixed_precision_dtype, share_prefixes))
        self._arguments = affecting_scores(arguments)
        self._tally = Tally()
        self._gated: GatedScoring | None = None
        if self._gate and theirs:
            self._correction = Correction(self, self._scorer, folds, self.zeta, refine_steps)
            both = take_turns(self, self._scorer, arguments, theirs)
            self._gated = GatedScoring(self._gate, self.markers, *both, self._correction)
            self._gate_settings = [self._saved.provenance.gate, model_identity(theirs), refine_steps]
        elif self._gate and self.zeta:
            log.warning("Training found no sign of memorisation, so this generator changes nothing: scores are plain.")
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
        if self._gated:
            return self._noted(requests, self._gated.loglikelihood(requests))
        self._note_unless_cached(requests)
        return super().loglikelihood(requests, disable_tqdm)

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        """The text is its own prompt, so all of it gets δ. The generator is causal: no token sees ahead."""
        if self._gated:
            return self._noted(requests, self._gated.loglikelihood_rolling(requests))
        self._note_unless_cached(requests)
        return super().loglikelihood_rolling(requests, disable_tqdm)

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        plainly = partial(super().generate_until, disable_tqdm=disable_tqdm)
        if not self._gated:
            self._note_unless_cached(requests)
            return plainly(requests)

        def generate(some: list[Any], deltas: Mapping[Tokens, Tensor]) -> Any:
            self._generation.corrections = (self._correction.perturbation, deltas) if deltas else None
            try:
                return plainly(some)
            finally:
                self._generation.corrections = None

        return self._noted(requests, self._gated.generate_until(requests, generate))

    def _model_call(self, inps: Tensor, *args: Any, **kwargs: Any) -> Any:
        """Only the harness's `batch_size=auto` probe comes here. It must pay for the generator too."""
        perturbation = self._perturbation
        if perturbation is None:
            return super()._model_call(inps, *args, **kwargs)

        def edit(_: Tensor, embeddings: Tensor) -> Tensor:
            return perturbation.add(embeddings, torch.stack([perturbation.delta(row) for row in embeddings]))

        with editing_embeddings(self.model, edit):
            return super()._model_call(inps, *args, **kwargs)

    def set_cache_hook(self, cache_hook: Any) -> None:
        """The harness keys `--use_cache` on the request alone. Give each setting a table of its own."""
        super().set_cache_hook(cache_hook)
        if cache_hook.dbdict is not None:
            scope_response_cache(cache_hook.dbdict, self._scope())
            if self._gated:
                self._gated.memo = CachedItems(cache_hook.dbdict)

    def _scope(self) -> str:
        model = [self.model.name_or_path, self._weights, self.model.dtype, self.tokenizer_name, self._arguments]
        return digest([self._saved.fingerprint, self.zeta, *model, *(self._gate_settings if self._gated else ())])

    def _keep_scores(self, readings: ScoreStore) -> None:
        """Use the plain readings that training left, and keep each finished item beside them."""
        if self._gated:
            self._gated.checkpoint.store, self._gated.memo = readings, ScoreStore(readings.path.parent, self._scope())

    def _read_from(self, own: ScoreStore | None, theirs: ScoreStore | None) -> None:
        if self._gated:
            self._gated.checkpoint.store, self._gated.reference.store = own, theirs

    def _noted(self, requests: list[Any], answered: Sequence[Answered]) -> list[Any]:
        self._note_items(requests, [decision for _, decision in answered])
        _harness_log.info(
            "The gate opened on {opened} of {items} items ({opened_share:.1%}).".format(**self._tally.report())
        )
        return [answer for answer, _ in answered]

    def _note_items(self, requests: list[Any], decisions: Sequence[Decision] | None = None) -> None:
        provenance, decisions = self._saved.provenance, decisions or [Decision()] * len(requests)
        self._tally.note(requests, decisions)
        lessons = [*map(set, provenance.gate["trained_by_fold"] if provenance.gate else [provenance.trained_items])]
        docs = (getattr(request, "original_doc", None) or getattr(request, "doc", None) for request in requests)
        perturbed = {
            id(doc): (doc, decision.fold)
            for doc, decision in zip(docs, decisions, strict=True)
            if doc and (decision.openness or not self._gate)
        }
        trained = {id_ for doc, fold in perturbed.values() if (id_ := item_id(doc)) in lessons[fold]}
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
            self._note_items(requests)

    def barrier(self) -> None:
        super().barrier()
        own = len(self._trained_items_scored)
        self._trained_items_elsewhere = int(self.all_gather(torch.tensor([own], device=self.device)).sum()) - own
        if self._gate and self.world_size > 1:
            self._tally.elsewhere = (self.gather_object(self._tally.counts(), dst=0) or [])[1:]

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
            "gate": self._gate and {"finding": self._gate.finding, **self._tally.report()},
        }
        return {**super().get_model_info(), "deconiep": ours}
