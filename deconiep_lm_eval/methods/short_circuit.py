"""Short Circuit (Menta et al., 2025): in one deep block, each token attends to itself alone."""

import copy
import dataclasses
import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Self
from unittest.mock import patch

import torch
from torch import Tensor, nn
from transformers import AttentionInterface

from deconiep_lm_eval import Checkpoint, DeconIEPError, Method, Tuning, UnsupportedError
from deconiep_lm_eval.backends.perturbation import input_device

log = logging.getLogger(__name__)

_KERNEL = "deconiep_identity"


def _identity(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
    """An attention kernel that gives each token its value vector alone. This pass's are the last in the cache."""
    module.short_circuited = True
    values = value[:, :, -query.shape[2] :].repeat_interleave(query.shape[1] // value.shape[1], dim=1)
    return values.transpose(1, 2).contiguous(), None


AttentionInterface.register(_KERNEL, _identity)


def attention_blocks(model: Any) -> dict[int, nn.Module]:
    """The attention modules whose kernel transformers lets us choose, by layer."""
    text = model.config.get_text_config()
    blocks = {
        module.layer_idx: module
        for module in model.modules()
        if type(module).__name__.endswith("Attention")
        and getattr(module, "config", None) is text
        and isinstance(getattr(module, "layer_idx", None), int)
    }
    if not blocks:
        raise _unsupported(model)
    return blocks


@contextmanager
def short_circuited(model: Any, block: int) -> Iterator[Any]:
    blocks = attention_blocks(model)
    if block not in blocks:
        raise DeconIEPError(f"This model has no attention in block {block}. Use one of {', '.join(map(str, blocks))}.")
    module: Any = blocks[block]
    config = copy.deepcopy(module.config)  # All blocks share the original.
    config._attn_implementation, module.short_circuited = _KERNEL, False
    # A static cache does not end with the newest token.
    with patch.object(module, "config", config), patch.object(model.generation_config, "cache_implementation", None):
        yield module


@dataclass(frozen=True, kw_only=True)
class ShortCircuit(Method):
    """Replaces the attention of one `block`, counted from 0, with the identity."""

    name = "short-circuit"
    position = 7

    block: int | None = None

    @torch.no_grad()
    def check(self, checkpoint: Checkpoint) -> None:
        model = checkpoint.lm.model
        with short_circuited(model, self._block(model)) as module:
            try:
                model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=input_device(model)), use_cache=False)
            except (KeyError, ValueError):  # It has its own table of kernels.
                raise _unsupported(model) from None
        if not module.short_circuited:
            raise _unsupported(model)

    def tuned(self, tuning: Tuning) -> Self:
        if self.block is not None:
            return self
        blocks = _last_quarter(tuning.checkpoint.lm.model)
        return tuning.best([dataclasses.replace(self, block=block) for block in blocks])

    def beside(self, generator: object) -> Self:
        if self.block is None:
            log.warning("short-circuit was not tuned, and takes the middle of the last quarter. Add block= or tuned=.")
        return self

    def respond(self, checkpoint: Checkpoint, requests: Sequence[Any]) -> list[Any]:
        with short_circuited(checkpoint.lm.model, self._block(checkpoint.lm.model)):
            return checkpoint.answer(requests)

    def _block(self, model: Any) -> int:
        deep = _last_quarter(model)
        return deep[len(deep) // 2] if self.block is None else self.block


def _last_quarter(model: Any) -> list[int]:
    blocks = sorted(attention_blocks(model))
    return blocks[len(blocks) * 3 // 4 :]


def _unsupported(model: Any) -> UnsupportedError:
    return UnsupportedError(
        f"short-circuit cannot run on {model.config.model_type}: it has no attention block that takes its kernel "
        "from transformers' attention interface. Use another method."
    )
