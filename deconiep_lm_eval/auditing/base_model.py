"""The base model that a checkpoint names, as its reference."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load
from transformers.utils import cached_file
from yaml import YAMLError

from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.models.arguments import arguments_where, parsed_arguments
from deconiep_lm_eval.models.identity import hub_options
from deconiep_lm_eval.settings import AuditSettings

_ADAPTER = "adapter_config.json"
# Whatever lets the checkpoint load, and fit in memory, its base needs too.
_HOW_TO_LOAD = (
    *("dtype", "token", "cache_dir", "trust_remote_code", "attn_implementation"),
    *("device", "parallelize", "max_memory_per_gpu", "max_cpu_memory", "offload_folder"),
)


def with_reference(settings: AuditSettings) -> AuditSettings:
    """An adapter that is given as the model becomes its base with `peft=`."""
    given = parsed_arguments(settings.model_args)
    if "peft" not in given and (base := _adapter_base(settings.model, given)):
        model_args = ",".join(filter(None, [settings.model_args, f"peft={settings.model}"]))
        return with_reference(dataclasses.replace(settings, model=base, model_args=model_args))
    if settings.reference:
        return settings
    if "peft" in given:  # The model's own card would name the base of the base.
        bases, inherited = [settings.model], given.keys() - {"peft"}
    else:
        bases, inherited = _card_bases(settings.model, given), set(_HOW_TO_LOAD)
    if len(bases) != 1:
        named = f"several base models ({', '.join(bases)})" if bases else "no base_model"
        raise DeconIEPError(
            f"The model card of '{settings.model}' names {named}. "
            "Give --reference: the checkpoint's base, or an earlier snapshot of it."
        )
    pairs = arguments_where(settings.model_args, inherited.__contains__)
    return dataclasses.replace(settings, reference=bases[0], reference_args=settings.reference_args or ",".join(pairs))


def _file(model: str, name: str, arguments: dict[str, Any]) -> Path | None:
    try:
        return Path(cached_file(model, name, **hub_options(arguments)))
    except (OSError, TypeError, ValueError):  # A model that is missing altogether is refused when it loads.
        return None


def _adapter_base(model: str, arguments: dict[str, Any]) -> str | None:
    if _file(model, "config.json", arguments) or not (config := _file(model, _ADAPTER, arguments)):
        return None
    if not (base := json.loads(config.read_text(encoding="utf-8")).get("base_model_name_or_path")):
        raise DeconIEPError(f"{config} names no base model. Use --model BASE --model-args peft={model}.")
    return str(base)


def _card_bases(model: str, arguments: dict[str, Any]) -> list[str]:
    if not (card := _file(model, "README.md", arguments)):
        return []
    try:
        bases = (metadata_load(card) or {}).get("base_model") or []
    except (YAMLError, ValueError) as error:
        raise DeconIEPError(
            f"The model card {card} cannot be read ({error}). Correct it, or give --reference."
        ) from None
    return list(dict.fromkeys(map(str, bases if isinstance(bases, list) else [bases])))
