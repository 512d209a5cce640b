"""The network that turns a prompt's embeddings into δ (paper, 4.4 and D)."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from deconiep_lm_eval.backends.perturbation import Memory

# Before training, nearly every channel moves by all of ζ towards the guide.
_PULL = 8.0


@dataclass(frozen=True)
class Architecture:
    embedding_width: int
    width: int
    layers: int
    heads: int
    dropout: float
    guided: bool = False

    @classmethod
    def sized(cls, embedding_width: int, width: int, layers: int, dropout: float, guided: bool = False) -> Self:
        """The architecture with the most heads, of 64 channels or more, that divide the width."""
        heads = max(n for n in range(1, max(1, width // 64) + 1) if width % n == 0)
        return cls(embedding_width, width, layers, heads, dropout, guided)


def _rotate(x: Tensor, positions: Tensor) -> Tensor:
    """Apply rotary positions, so that an item is treated alike however many shots precede it."""
    half = x.shape[-1] // 2
    angles = positions[:, None] * 10_000 ** (-torch.arange(half, device=x.device) / max(half, 1))
    cos, sin = angles.cos(), angles.sin()
    first, second, odd = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
    return torch.cat([first * cos - second * sin, first * sin + second * cos, odd], dim=-1)


def _normalised(x: Tensor) -> Tensor:
    return F.rms_norm(x.float(), x.shape[-1:], eps=1e-12)


class _Block(nn.Module):
    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.heads = shape.heads
        self.attention_norm = nn.LayerNorm(shape.width)
        self.qkv = nn.Linear(shape.width, 3 * shape.width)
        self.attention_out = nn.Linear(shape.width, shape.width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(shape.width),
            nn.Linear(shape.width, 4 * shape.width),
            nn.GELU(),
            nn.Linear(4 * shape.width, shape.width),
        )
        self.dropout = nn.Dropout(shape.dropout)

    def forward(
        self, x: Tensor, positions: Tensor, visible: Tensor | None, past: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        q, k, v = self.qkv(self.attention_norm(x)).view(1, len(x), 3, self.heads, -1).permute(2, 0, 3, 1, 4)
        q, k = _rotate(q, positions), _rotate(k, positions)
        if past is not None:
            k, v = torch.cat([past[0], k], dim=-2), torch.cat([past[1], v], dim=-2)
        mixed = F.scaled_dot_product_attention(q, k, v, attn_mask=visible, is_causal=visible is None)
        x = x + self.dropout(self.attention_out(mixed[0].transpose(0, 1).flatten(1)))
        return x + self.dropout(self.feed_forward(x)), (k, v)


class Generator(nn.Module):
    """Maps embeddings to δ/ζ, in (-1, 1). It is causal, so a shared prefix has a shared δ."""

    def __init__(self, shape: Architecture) -> None:
        super().__init__()
        self.shape, self.guided = shape, shape.guided
        self.project = nn.Linear(shape.embedding_width, shape.width)
        self.blocks = nn.ModuleList(_Block(shape) for _ in range(shape.layers))
        self.head = nn.Linear(shape.width, shape.embedding_width)
        # With no guide, training starts from δ = 0, the checkpoint as it is.
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        if shape.guided:
            self.project_guide = nn.Linear(shape.embedding_width, shape.width, bias=False)
            self.pull = nn.Linear(shape.width, 1, bias=False)
            nn.init.zeros_(self.pull.weight)

    def forward(
        self,
        embeddings: Tensor,
        positions: Tensor | None = None,
        visible: Tensor | None = None,
        memory: Memory | None = None,
        guide: Tensor | None = None,
    ) -> Tensor:
        """δ/ζ for `embeddings`, [tokens, width]: one prompt, unless `positions` and `visible` lay out a tree.

        `visible` is [tokens, remembered + tokens]. `memory` is extended in place. `guide` has an embedding for each
        token to be drawn towards; only a guided generator uses it.
        """
        with torch.autocast(embeddings.device.type, enabled=False):
            if positions is None:
                positions = torch.arange(len(embeddings), device=embeddings.device)
            # Models differ a hundredfold in the size of their embeddings.
            x = self.project(_normalised(embeddings))
            towards = None if guide is None or not self.guided else _normalised(guide.float() - embeddings.float())
            if towards is not None:
                x = x + self.project_guide(towards)
            extended = []
            for index, block in enumerate(self.blocks):
                x, pair = block(x, positions, visible, memory[index] if memory else None)
                extended.append(pair)
            if memory is not None:
                memory[:] = extended
            return torch.tanh(self.head(x) + (0 if towards is None else (_PULL + self.pull(x)) * towards))
