"""The base model that a checkpoint names, as its reference."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load
from transformers.utils import cached_file
from yaml import YAMLError

from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.harness.loading import parsed_arguments
from deconiep_lm_eval.settings import AuditSettings

_ADAPTER = "adapter_config.json"


def with_reference(settings: AuditSettings) -> AuditSettings:
    """An adapter that is given as the model becomes its base with `peft=`."""
    given = parsed_arguments(settings.model_args)
    if "peft" not in given and (base := _adapter_base(settings.model, given)):
        model_args = ",".join(filter(None, [settings.model_args, f"peft={settings.model}"]))
        return dataclasses.replace(settings, model=base, model_args=model_args, reference=settings.reference or base)
    if settings.reference:
        return settings
    # Under an adapter, the model's own card would name the base of the base.
    bases = [settings.model] if "peft" in given else _card_bases(settings.model, given)
    if len(bases) != 1:
        named = f"several base models ({', '.join(bases)})" if bases else "no base_model"
        raise DeconIEPError(
            f"The model card of '{settings.model}' names {named}. "
            "Give --reference: the checkpoint's base, or an earlier snapshot of it."
        )
    return dataclasses.replace(settings, reference=bases[0])


def _file(model: str, name: str, arguments: dict[str, Any]) -> Path | None:
    options = {key: arguments.get(key) for key in ("revision", "token", "cache_dir")}
    try:
        return Path(cached_file(model, name, **options))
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
