"""Telling one set of weights from another without reading all of a 70B model."""

import hashlib

import torch
from torch import nn

_SAMPLES_PER_TENSOR = 2048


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
