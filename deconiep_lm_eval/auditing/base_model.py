"""A checkpoint's reference: the one that is given, or else the root of its lineage, so that an inherited leak shows."""

from dataclasses import replace
from typing import NamedTuple

from deconiep_lm_eval.auditing.lineage import Cards, Lineage, access_in, adapter_base, lineage_of
from deconiep_lm_eval.backends.arguments import PROMPT_ARGUMENTS, VLLM_SCALE, ModelSpec, arguments_text, named_models
from deconiep_lm_eval.config import NONE, AuditSettings
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.stats.reference_check import Doubt

# Whatever lets the checkpoint load, and fit in memory, its base needs too.
_HOW_TO_LOAD = (
    *("dtype", "softmax_dtype", "mixed_precision_dtype", "token", "cache_dir", "trust_remote_code"),
    *("attn_implementation", "device", "device_map", "parallelize", "max_memory_per_gpu", "max_cpu_memory"),
    *("offload_folder", "batch_size", "max_batch_size", *VLLM_SCALE),
)


class ModelPair(NamedTuple):
    """An audit's two models as they load. `doubt` says why that reference may hide a leak."""

    checkpoint: ModelSpec
    reference: ModelSpec | None
    lineage: Lineage | None = None
    doubt: Doubt | None = None

    def named_in(self, settings: AuditSettings) -> AuditSettings:
        """`settings` with flags that name these very models, for a command or a key that is recorded."""
        checkpoint, reference = self.checkpoint, self.reference
        return replace(
            settings,
            model=checkpoint.source,
            model_args=arguments_text(checkpoint.options),
            reference=reference.source if reference else NONE,
            reference_args=arguments_text(reference.options) if reference else "",
        )


def models_of(settings: AuditSettings) -> ModelPair:
    """The models of an audit. A checkpoint with no known base is refused, lest a forgotten card weaken its check."""
    checkpoint, reference = named_models(settings)
    checkpoint = adapter_on_its_base(checkpoint)
    if reference.source:
        return against_named(checkpoint, reference)
    if not (lineage := traced(checkpoint, reference, Cards())).root:
        cause = " ".join(lineage.notes) or "It has no model card, or one that names no base_model."
        raise DeconIEPError(
            f"No base was found for '{checkpoint.source}'. {cause} Give --reference: the checkpoint's base, an "
            "earlier snapshot of it, or none."
        )
    return against_root(checkpoint, reference, lineage)


def adapter_on_its_base(model: ModelSpec) -> ModelSpec:
    """The model itself or, if it is an adapter, its base with `peft=`."""
    if "peft" in model.options or not (base := adapter_base(model.source, model.options)):
        return model
    if "," in model.source:  # In a command that we record, what follows it would be further arguments.
        raise DeconIEPError(f"The adapter '{model.source}' has a comma in its name. Rename it.")
    return replace(model, source=base, options=model.options | {"peft": model.source})


def traced(checkpoint: ModelSpec, reference: ModelSpec, cards: Cards) -> Lineage:
    """The checkpoint's lineage, read with the token of either model."""
    return lineage_of(checkpoint.source, checkpoint.options, access_in(checkpoint.options | reference.options), cards)


def against_named(checkpoint: ModelSpec, reference: ModelSpec, lineage: Lineage | None = None) -> ModelPair:
    return ModelPair(checkpoint, None if reference.source.lower() == NONE else reference, lineage)


def against_root(checkpoint: ModelSpec, reference: ModelSpec, lineage: Lineage) -> ModelPair:
    """With the lineage's root as the reference. It is prompted as the checkpoint is and, by default, loads so too."""
    if not lineage.root:
        return ModelPair(checkpoint, None, lineage)
    loading = checkpoint.options.keys() - {"peft"} if lineage.root == checkpoint.source else set(_HOW_TO_LOAD)
    # A server's address and name would make the checkpoint its own reference.
    loads_alike = checkpoint.engine == reference.engine and "base_url" not in checkpoint.options
    names = {*PROMPT_ARGUMENTS, *(loading if loads_alike and not reference.options else ())} - reference.options.keys()
    inherited = {name: value for name, value in checkpoint.options.items() if name in names}
    root = replace(reference, source=lineage.root, options=inherited | reference.options)
    return ModelPair(checkpoint, root, lineage, None if lineage.is_first else Doubt.BASE_NOT_FOUND)
