"""What `lm_eval --model deconiep` does with a generator, gated or not, and what it tells of that in the results."""

import logging
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from deconiep_lm_eval.backends.fingerprint import weights_fingerprint
from deconiep_lm_eval.backends.identity import files_key, model_key
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.backends.perturbation import Perturbation, input_device, sample_embeddings
from deconiep_lm_eval.backends.score_store import CachedItems
from deconiep_lm_eval.backends.vllm_engine import VLLMEngine
from deconiep_lm_eval.decontamination.correction import Correction
from deconiep_lm_eval.decontamination.gated import GatedScoring, read_gate
from deconiep_lm_eval.decontamination.saved_generator import SavedGenerator
from deconiep_lm_eval.decontamination.steerable_vllm import SteerableVLLM
from deconiep_lm_eval.decontamination.steering import WITHOUT_REFINING
from deconiep_lm_eval.decontamination.tally import Decision, Tally
from deconiep_lm_eval.harness.item_ids import item_id
from deconiep_lm_eval.runtime.errors import DeconIEPError

log = logging.getLogger(__name__)
_harness_log = logging.getLogger("lm_eval.deconiep")  # It shows more than warnings.


class GeneratorScoring:
    """`find_reference` takes a gate's record. It is called, if at all, before any weights load."""

    def __init__(
        self,
        checkpoint: Model,
        saved: SavedGenerator,
        zeta: float,
        refine_steps: int,
        find_reference: Callable[[Mapping[str, Any]], Model],
    ) -> None:
        self._saved, self._zeta, self._gate, self._engine = saved, zeta, read_gate(saved), checkpoint.engine
        self._fits: bool | None = None
        gate, record = self._gate, saved.provenance.gate or {}
        reference = find_reference(record) if gate and gate.mixture and zeta else None
        self._lm = lm = checkpoint.encoder
        steerable = None
        if isinstance(checkpoint.engine, VLLMEngine):
            steerable = self._on_vllm(checkpoint, checkpoint.engine, needs_delta=reference is not None)
        else:
            lm.load_weights()
            self._fits = weights_fingerprint(lm.model) == saved.provenance.checkpoint_fingerprint
            self._check_fit(sample_embeddings(lm.model).shape[-1])
            ungated = zeta and not gate
            lm.perturb_with(Perturbation(saved.generator.to(input_device(lm.model)), zeta) if ungated else None)
        self.settings = [saved.fingerprint, zeta]
        self._gated: GatedScoring | None = None
        if gate and reference:
            if refine_steps:  # Now, and not once both models have read every item.
                lm.scorer.require_gradients(WITHOUT_REFINING)
            correction = Correction(lm, saved.folds, zeta, refine_steps, steerable)
            self._gated = GatedScoring(gate, checkpoint, reference, correction)
            self.settings += [record, model_key(reference.arguments), refine_steps]
        elif gate and zeta:
            log.warning("Training found no sign of memorisation, so this generator changes nothing: scores are plain.")
        self._tally = Tally()
        self._trained_items_scored: set[str] = set()
        self._trained_items_elsewhere = 0

    def _on_vllm(self, checkpoint: Model, engine: VLLMEngine, needs_delta: bool) -> SteerableVLLM:
        if not self._gate:
            raise DeconIEPError(
                f"engine=vllm needs a generator with a gate, and '{self._saved.source}' has none. Train one without "
                "--gate off or --preset paper, or drop engine=vllm."
            )
        if files := self._saved.provenance.training.get("checkpoint_files"):
            self._fits = files == files_key(checkpoint.arguments)
        steerable = SteerableVLLM(engine, checkpoint.arguments, self._zeta)
        self._check_fit(steerable.width)
        if needs_delta:
            steerable.prove()
        if needs_delta and not self._saved.generator.shape.guided:
            log.warning(
                "This generator is from an earlier release, and corrects little without gradients. Train again."
            )
        return steerable

    def _check_fit(self, width: int) -> None:
        trained_for = self._saved.provenance
        remedy = "Train a generator for this checkpoint with `deconiep train`."
        if (expected := self._saved.generator.shape.embedding_width) != width:
            raise DeconIEPError(
                f"The generator '{self._saved.source}' was made for an embedding width of {expected} "
                f"({trained_for.checkpoint}), but this model's is {width}. {remedy}"
            )
        if self._fits is False:
            log.warning(
                f"The generator '{self._saved.source}' was trained for other weights ({trained_for.checkpoint}) than "
                f"these, or they are quantised or offloaded otherwise. Its δ may mean nothing here. {remedy}"
            )

    def use_cache(self, cache_hook: Any) -> None:
        if self._gated:
            self._gated.memo = CachedItems(cache_hook.dbdict)
        else:
            self._lm.cache_hook = cache_hook

    def respond(self, kind: str, requests: list[Any], disable_tqdm: bool) -> list[Any]:
        if not self._gated:
            if self._lm.cache_hook.dbdict is None:  # Otherwise the cache has shown us all requests, not just these.
                self._note(requests, [Decision()] * len(requests))
            if not self._engine.white_box:
                return self._engine.respond(kind, requests)
            return self._lm.respond(kind, requests, disable_tqdm)
        answered = self._gated.respond(kind, requests)
        self._note(requests, [decision for _, decision in answered])
        counts = self._tally.report()
        _harness_log.info("The gate opened on {opened} of {items} items ({opened_share:.1%}).".format(**counts))
        return [answer for answer, _ in answered]

    def may_use_cached(self, requests: list[Any]) -> bool:
        """A gate keeps whole items itself."""
        if not self._gated:
            self._note(requests, [Decision()] * len(requests))
        return not self._gated

    def _note(self, requests: list[Any], decisions: Sequence[Decision]) -> None:
        provenance = self._saved.provenance
        self._tally.note(requests, decisions)
        lessons = [*map(set, provenance.gate["trained_by_fold"] if provenance.gate else [provenance.trained_items])]
        docs = (getattr(request, "original_doc", None) or getattr(request, "doc", None) for request in requests)
        perturbed = {
            id(doc): (doc, decision.fold)
            for doc, decision in zip(docs, decisions, strict=True)
            if doc and (decision.openness or not self._gate)
        }
        trained = {id_ for doc, fold in perturbed.values() if (id_ := item_id(doc)) in lessons[fold]}
        if self._zeta and trained:
            self._trained_items_scored |= trained
            share = f" by process {self._lm.rank}" if self._lm.world_size > 1 else ""
            log.warning(
                f"The generator was trained on {len(trained)} of the items being scored{share}, and follows the "
                "reference more closely on those. To keep them apart, give the same deconiep_<benchmark> tasks and "
                "splits to `deconiep train` and to lm_eval."
            )

    def gather(self) -> None:
        """Learn the other processes' counts."""
        lm, own = self._lm, len(self._trained_items_scored)
        self._trained_items_elsewhere = int(lm.all_gather(torch.tensor([own], device=lm.device)).sum()) - own
        if self._gate and lm.world_size > 1:
            self._tally.elsewhere = (lm.gather_object(self._tally.counts(), dst=0) or [])[1:]

    def info(self) -> dict[str, Any]:
        provenance = self._saved.provenance
        return {
            "generator": self._saved.source,
            "generator_fingerprint": self._saved.fingerprint,
            "zeta": self._zeta,
            "reference": provenance.reference,
            "trained_for_these_weights": self._fits,
            "trained_items_scored": len(self._trained_items_scored) + self._trained_items_elsewhere,
            "engine": "hf" if self._engine.white_box else "vllm",
            "unshared_because": self._lm.scorer.why_any_unshared if self._engine.white_box else None,
            "gate": self._gate and {"finding": self._gate.finding, **self._tally.report()},
        }
