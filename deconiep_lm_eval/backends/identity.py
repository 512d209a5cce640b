"""Telling one model from another: by its arguments and files, or by a sample of its loaded weights."""

import hashlib
from collections.abc import Mapping
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
from torch import nn

from deconiep_lm_eval.backends.arguments import TASK_ARGUMENTS, explained_errors
from deconiep_lm_eval.runtime.credentials import without_secrets
from deconiep_lm_eval.runtime.keys import content_of, digest

SOURCES = ("pretrained", "peft", "delta", "tokenizer")
_WITHOUT_EFFECT = {
    *("device", "batch_size", "max_batch_size", "trust_remote_code", "token", *TASK_ARGUMENTS),
    *("base_url", "num_concurrent", "max_retries", "timeout", "gpu_memory_utilization", "data_parallel_size"),
}
_PICK_WEIGHTS = ("pretrained", "peft", "delta", "subfolder", "gguf_file")
_SAMPLES_PER_TENSOR = 2048
_version = cache(version)


def model_key(arguments: Mapping[str, Any]) -> str:
    """A hash of all that could change a model's scores: its arguments, its files, its commit on the Hub."""
    given = {name: value for name, value in without_secrets(dict(arguments)).items() if name not in _WITHOUT_EFFECT}
    return digest([_by_content(given), hub_revisions(arguments), _version("transformers"), _version("lm_eval")])


def files_key(arguments: Mapping[str, Any]) -> str:
    """A hash of the stored weights alone, so it is the same on every engine."""
    given = {name: arguments[name] for name in _PICK_WEIGHTS if arguments.get(name)}
    return digest([_by_content(given), hub_revisions(arguments)])


def _by_content(given: dict[str, Any]) -> dict[str, Any]:
    for name in given.keys() & SOURCES:
        if isinstance(source := given[name], str) and Path(source).is_dir():
            parts = dict.fromkeys(["", given.get("subfolder") or "", given.get("gguf_file") or ""])
            given[name] = [content_of(Path(source, str(part))) for part in parts]
    return given


def hub_options(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that the Hub's client takes, as text: the harness reads a revision of digits as a number."""
    texts = {key: str(arguments[key]) for key in ("revision", "cache_dir") if arguments.get(key)}
    return {"token": arguments.get("token"), **texts}


def hub_revisions(arguments: Mapping[str, Any]) -> dict[str, str]:
    """The commit of each part of a model that comes from the Hub."""
    from transformers.utils import cached_file

    found: dict[str, str] = {}
    if "weights_id" in arguments:  # They are elsewhere, and the Hub's commit says nothing of them.
        return found
    for name, file in (("pretrained", "config.json"), ("peft", "adapter_config.json"), ("delta", "config.json")):
        if isinstance(source := arguments.get(name), str) and source and not Path(source).exists():
            options = hub_options(arguments)
            subfolder = str(arguments.get("subfolder", "")) if name == "pretrained" else ""
            wanted = (name == "pretrained" and arguments.get("gguf_file")) or file
            with explained_errors(object, source):
                if not (path := cached_file(source, wanted, subfolder=subfolder, **options)):
                    raise OSError(f"it has no {wanted}.")
            parts = Path(path).parts
            found[name] = parts[len(parts) - parts[::-1].index("snapshots")]
    return found


@torch.no_grad()
def weights_fingerprint(model: nn.Module) -> str:
    """A hash of weights sampled from every tensor, the same in float32 and in bfloat16."""
    hasher = hashlib.sha256()
    for parameter in model.parameters():
        if parameter.is_meta:  # Offloaded to disk or to the CPU.
            continue
        flat = (parameter.to_local() if hasattr(parameter, "to_local") else parameter).reshape(-1)
        # An odd stride does not keep to one column.
        sample = flat[:: (len(flat) // _SAMPLES_PER_TENSOR) | 1].float().cpu().bfloat16().float()
        # float16 cannot hold the smallest bfloat16 values.
        hasher.update(torch.where(sample.abs() < 1e-4, 0, sample).numpy().tobytes())
    return hasher.hexdigest()[:16]
