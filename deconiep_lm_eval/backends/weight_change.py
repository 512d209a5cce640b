"""Whether two models' stored weights differ as training leaves them, or only as scaling, rounding and noise do."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from torch import Tensor

from deconiep_lm_eval.backends.identity import hub_options
from deconiep_lm_eval.stats import thresholds

_MATRICES, _CORNER = 12, 512


def differ_by_noise(first: Mapping[str, Any], second: Mapping[str, Any]) -> bool:
    """Whether no sampled matrix shows training. False if they are equal, or not both on this disk as safetensors."""
    files = [_files_by_matrix(each) for each in (first, second)]
    shared = sorted(files[0].keys() & files[1].keys())
    pairs = [[_corner(own[name], name) for own in files] for name in shared[:: len(shared) // _MATRICES or 1]]
    changed = [(one, other) for one, other in pairs if one.shape == other.shape and not one.equal(other)]
    return bool(changed) and all(min(_structure(*p), _structure(*p[::-1])) < thresholds.NOISE_EDGE for p in changed)


def _structure(copy: Tensor, original: Tensor) -> float:
    """The largest singular value of the change's signs, over that of independent signs, which is √rows + √columns.

    Gradients have low rank, so training gives far more than 1.
    """
    shared = original * (copy * original).sum() / original.square().sum()
    if not (copy - shared).norm() < shared.norm():  # They are unrelated.
        return math.inf
    signs = (copy - shared).sign()
    return float(torch.linalg.matrix_norm(signs, 2)) / sum(map(math.sqrt, signs.shape))


def _corner(file: Path, name: str) -> Tensor:
    with safe_open(file, "pt") as stored:
        return stored.get_slice(name)[:_CORNER, :_CORNER].double()


def _files_by_matrix(arguments: Mapping[str, Any]) -> dict[str, Path]:
    """Empty for a model whose own weights lie in an adapter, a delta, a GGUF file or on a server."""
    if any(arguments.get(name) for name in ("peft", "delta", "gguf_file", "weights_id")):
        return {}
    folder = Path(source := str(arguments["pretrained"]), str(arguments.get("subfolder", "")))
    if not Path(source).is_dir():
        place = {key: value for key, value in hub_options(arguments).items() if key != "token"}
        config = try_to_load_from_cache(source, str(folder.relative_to(source) / "config.json"), **place)
        if not isinstance(config, str):
            return {}
        folder = Path(config).parent
    found: dict[str, Path] = {}
    for file in folder.glob("model*.safetensors"):
        with safe_open(file, "pt") as stored:
            found |= {name: file for name in stored.offset_keys() if len(stored.get_slice(name).get_shape()) == 2}
    return found
