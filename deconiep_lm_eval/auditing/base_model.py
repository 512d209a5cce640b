"""The base model that a checkpoint names, as its reference."""

import dataclasses
import json
import logging
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load
from transformers.utils import cached_file
from yaml import YAMLError

from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.models.arguments import (
    PROMPT_ARGUMENTS,
    VLLM_SCALE,
    arguments_where,
    is_quantised,
    parsed_arguments,
)
from deconiep_lm_eval.models.identity import hub_options, hub_revisions
from deconiep_lm_eval.settings import AuditSettings

log = logging.getLogger(__name__)

_ADAPTER, _CARD = "adapter_config.json", "README.md"
_REMEDY = "Give --reference: the checkpoint's base, or an earlier snapshot of it."
_MOST_COPIES = 8
# Whatever lets the checkpoint load, and fit in memory, its base needs too.
_HOW_TO_LOAD = (
    *("dtype", "softmax_dtype", "mixed_precision_dtype", "token", "cache_dir", "trust_remote_code"),
    *("attn_implementation", "device", "device_map", "parallelize", "max_memory_per_gpu", "max_cpu_memory"),
    *("offload_folder", "batch_size", "max_batch_size", *VLLM_SCALE),
)


def with_reference(settings: AuditSettings) -> AuditSettings:
    """An adapter that is given as the model becomes its base with `peft=`."""
    given = parsed_arguments(settings.model_args)
    if "peft" not in given and (base := _adapter_base(settings.model, given)):
        model_args = ",".join(filter(None, [settings.model_args, f"peft={settings.model}"]))
        return with_reference(dataclasses.replace(settings, model=base, model_args=model_args))
    if settings.reference:
        return settings
    own = parsed_arguments(settings.reference_args)
    if "peft" in given:  # The model's own card would name the base of the base.
        base, loading = settings.model, given.keys() - {"peft"}
    else:
        access = {name: value for name, value in (given | own).items() if name in ("token", "cache_dir")}
        base, loading = _tuned_from(settings.model, given, access), set(_HOW_TO_LOAD)
    # A server's address and name would make the checkpoint its own reference.
    alike = len(set(settings.engines)) == 1 and "base_url" not in given
    inherited = {*PROMPT_ARGUMENTS, *(loading if alike and not own else ())} - own.keys()
    pairs = [*arguments_where(settings.model_args, inherited.__contains__), settings.reference_args]
    return dataclasses.replace(settings, reference=base, reference_args=",".join(filter(None, pairs)))


def _tuned_from(model: str, arguments: dict[str, Any], access: dict[str, Any]) -> str:
    """The first base that is not the same weights, which would share the leak and let it pass."""
    copies = [model]
    while len(copies) <= _MOST_COPIES:
        try:
            base, is_copy = _named_base(copies[-1], arguments if len(copies) == 1 else access, access)
        except DeconIEPError as error:
            if len(copies) == 1:
                raise
            cause = str(error).removesuffix(_REMEDY).strip()
            raise DeconIEPError(
                f"'{model}' is taken for a quantised copy of '{copies[-1]}', which would share any leak, so the base "
                f"of that is needed. {cause} {_REMEDY}"
            ) from None
        if not is_copy:
            if len(copies) > 1:
                log.info(f"'{model}' is a quantised copy of '{copies[-1]}', so the reference is its base, '{base}'.")
            return base
        if any(_is_same(base, earlier) for earlier in copies):
            break
        copies.append(base)
    raise DeconIEPError(f"The model cards from '{model}' on name only quantised copies of it. {_REMEDY}")


def _named_base(model: str, arguments: dict[str, Any], access: dict[str, Any]) -> tuple[str, bool]:
    """With whether the model is only a quantised copy of it."""
    hub_revisions(arguments | {"pretrained": model})  # A model that is gated or missing is refused as such.
    if not (file := _file(model, _CARD, arguments)):
        raise DeconIEPError(f"No model card was found for '{model}', so it names no base_model. {_REMEDY}")
    try:
        card = metadata_load(file) or {}
    except (YAMLError, ValueError) as error:
        raise DeconIEPError(f"The model card {file} cannot be read ({error}). {_REMEDY}") from None
    listed = card.get("base_model") or []
    bases = list(dict.fromkeys(map(str, listed if isinstance(listed, list) else [listed])))
    if len(bases) != 1:
        named = f"several base models ({', '.join(bases)})" if bases else "no base_model"
        raise DeconIEPError(f"The model card of '{model}' names {named}. {_REMEDY}")
    # A download of a model that names itself is under another name, but has the same card.
    its_card = _file(bases[0], _CARD, access)
    if _is_same(bases[0], model) or (its_card and its_card.read_bytes() == file.read_bytes()):
        raise DeconIEPError(f"The model card of '{model}' names the model itself, '{bases[0]}', as its base. {_REMEDY}")
    if relation := card.get("base_model_relation"):
        return bases[0], str(relation).lower() not in ("finetune", "adapter", "merge")
    config = _file(model, "config.json", arguments, str(arguments.get("subfolder", "")))
    return bases[0], "gguf_file" in arguments or is_quantised(_json(config) if config else {}, arguments)


def _is_same(one: str, other: str) -> bool:
    """The Hub ignores case."""
    return Path(one).resolve() == Path(other).resolve() if Path(one).exists() else one.lower() == other.lower()


def _file(model: str, name: str, arguments: dict[str, Any], subfolder: str = "") -> Path | None:
    try:
        return Path(cached_file(model, name, subfolder=subfolder, **hub_options(arguments)))
    except (OSError, TypeError, ValueError):  # A model that is missing altogether is refused when it loads.
        return None


def _json(file: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(file.read_text(encoding="utf-8")))
    except (TypeError, ValueError):
        raise DeconIEPError(f"{file} is not a JSON object. Restore it, or save the model again.") from None


def _adapter_base(model: str, arguments: dict[str, Any]) -> str | None:
    if _file(model, "config.json", arguments) or not (config := _file(model, _ADAPTER, arguments)):
        return None
    if not (base := _json(config).get("base_model_name_or_path")):
        raise DeconIEPError(f"{config} names no base model. Use --model BASE --model-args peft={model}.")
    return str(base)
