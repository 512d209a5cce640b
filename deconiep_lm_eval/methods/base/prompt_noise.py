"""Random δ that depends on a prompt's tokens and a seed alone, and so never on the batch."""

import math
from typing import Any

import torch
from torch import Tensor

from deconiep_lm_eval.backends.perturbation import Memory, Perturbation

# A sum of a million codes is still exact in float64.
_CODES = 2**31 - 1


def standard_noise(
    seed: int,
    embeddings: Tensor,
    positions: Tensor | None = None,
    visible: Tensor | None = None,
    memory: Memory | None = None,
) -> Tensor:
    """Standard normal noise in the shape of `embeddings`. The arguments after `seed` are a generator's.

    Each token's draw is seeded by all tokens up to it. So, like a generator's δ, it is causal and prefixes are shared.
    """
    if positions is None:
        positions = torch.arange(len(embeddings))
    bits = embeddings.detach().float().cpu().contiguous().view(torch.int32).long()
    codes = (bits.sum(-1) % _CODES * ((positions.cpu() + 1) * 48_271 % _CODES) % _CODES).double()[:, None]
    seen = torch.cat([memory[0][0], codes]) if memory else codes
    if memory is not None:
        memory[:] = [(seen, seen)]
    sums = codes.cumsum(0) if visible is None else visible.cpu().double() @ seen
    draw, width = torch.Generator(), embeddings.shape[-1]
    seeds = ((int(total) + seed * 1_000_003) % 2**63 for total in sums[:, 0].tolist())
    return torch.stack([torch.randn(width, generator=draw.manual_seed(s)) for s in seeds]).to(embeddings.device)


class BoundedNoise(Perturbation):
    """δ = ζ·tanh(standard normal noise)."""

    def __init__(self, zeta: float, seed: int) -> None:
        super().__init__(torch.nn.Identity().eval(), zeta)
        self._noise_seed = seed

    def delta(self, embeddings: Tensor, *layout: Any) -> Tensor:
        return self.zeta * standard_noise(self._noise_seed, embeddings, *layout).tanh()


class FirstChannelNoise(Perturbation):
    """A perturbation that adds Gaussian noise, with no bound, to the first dimension of each prompt token's embedding.

    Args:
        deviation: The noise's standard deviation, in embedding units.
        seed: With a prompt's tokens, it decides the noise, so the batch never does.
    """

    def __init__(self, deviation: float, seed: int) -> None:
        super().__init__(torch.nn.Identity().eval(), math.inf)
        self._deviation, self._noise_seed = deviation, seed

    def delta(self, embeddings: Tensor, *layout: Any) -> Tensor:
        noise = standard_noise(self._noise_seed, embeddings, *layout)
        noise[:, 1:] = 0
        return self._deviation * noise
