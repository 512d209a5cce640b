"""A checkpoint's reference: the one that is given, or else the root of its lineage, so that an inherited leak shows."""

import dataclasses
from typing import NamedTuple

from deconiep_lm_eval.auditing.lineage import Cards, Lineage, access_in, adapter_base, lineage_of
from deconiep_lm_eval.backends.arguments import PROMPT_ARGUMENTS, VLLM_SCALE, arguments_where, parsed_arguments
from deconiep_lm_eval.config import NONE, AuditSettings
from deconiep_lm_eval.runtime.errors import DeconIEPError

# Whatever lets the checkpoint load, and fit in memory, its base needs too.
_HOW_TO_LOAD = (
    *("dtype", "softmax_dtype", "mixed_precision_dtype", "token", "cache_dir", "trust_remote_code"),
    *("attn_implementation", "device", "device_map", "parallelize", "max_memory_per_gpu", "max_cpu_memory"),
    *("offload_folder", "batch_size", "max_batch_size", *VLLM_SCALE),
)


class Resolved(NamedTuple):
    """`settings` name both models as they load. `doubt` says why the reference may hide a leak."""

    settings: AuditSettings
    lineage: Lineage | None = None
    doubt: str | None = None


def with_reference(settings: AuditSettings) -> Resolved:
    """A checkpoint with no known base is refused: a forgotten model card must not weaken a release's check unseen."""
    settings = adapter_on_its_base(settings)
    if settings.reference:
        return Resolved(settings)
    if not (lineage := traced(settings, Cards())).root:
        cause = " ".join(lineage.notes) or "It has no model card, or one that names no base_model."
        raise DeconIEPError(
            f"No base was found for '{settings.model}'. {cause} Give --reference: the checkpoint's base, an earlier "
            "snapshot of it, or none."
        )
    return against_root(settings, lineage)


def adapter_on_its_base(settings: AuditSettings) -> AuditSettings:
    """An adapter that is given as the model becomes its base with `peft=`."""
    given = parsed_arguments(settings.model_args)
    if "peft" in given or not (base := adapter_base(settings.model, given)):
        return settings
    if "," in settings.model:  # What follows it would be read as further arguments.
        raise DeconIEPError(f"The adapter '{settings.model}' has a comma in its name. Rename it.")
    model_args = ",".join(filter(None, [settings.model_args, f"peft={settings.model}"]))
    return dataclasses.replace(settings, model=base, model_args=model_args)


def traced(settings: AuditSettings, cards: Cards) -> Lineage:
    given, own = parsed_arguments(settings.model_args), parsed_arguments(settings.reference_args)
    return lineage_of(settings.model, given, access_in(given | own), cards)


def against_root(settings: AuditSettings, lineage: Lineage) -> Resolved:
    if not lineage.root:
        return Resolved(dataclasses.replace(settings, reference=NONE), lineage)
    given, own = parsed_arguments(settings.model_args), parsed_arguments(settings.reference_args)
    loading = given.keys() - {"peft"} if lineage.root == settings.model else set(_HOW_TO_LOAD)
    # A server's address and name would make the checkpoint its own reference.
    alike = len(set(settings.engines)) == 1 and "base_url" not in given
    inherited = {*PROMPT_ARGUMENTS, *(loading if alike and not own else ())} - own.keys()
    pairs = [*arguments_where(settings.model_args, inherited.__contains__), settings.reference_args]
    found = dataclasses.replace(settings, reference=lineage.root, reference_args=",".join(filter(None, pairs)))
    return Resolved(found, lineage, None if lineage.is_first else "its own base could not be found")
