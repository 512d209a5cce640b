"""Keeping a backward pass within memory."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from deconiep_lm_eval.backends.scoring.request import Request
from deconiep_lm_eval.backends.scoring.scorer import Scorer
from deconiep_lm_eval.backends.scoring.tree import PrefixTree
from deconiep_lm_eval.runtime.errors import DeconIEPError

T = TypeVar("T")


def checkpoint_layers(model: Any) -> None:
    """Turn on gradient checkpointing. transformers' switch needs training mode, which would turn on dropout."""
    layers = [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]
    if not layers:
        raise DeconIEPError(f"{type(model).__name__} has no layers to checkpoint. Drop --gradient-checkpointing.")
    for layer in layers:
        layer.forward = partial(_checkpointed, layer.forward)


def _checkpointed(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=False)


def pass_budget(scorer: Scorer) -> int:
    return 2 * scorer.pass_tokens if scorer.forward.device.type == "cpu" else scorer.pass_tokens


def in_passes(
    items: Sequence[T], requests: Callable[[T], Sequence[Request]], scorer: Scorer, items_per_pass: int | None
) -> Iterator[list[T]]:
    """Yield groups of `items_per_pass` items or, with None, of as many as keep the device busy."""

    def tokens(group: list[T]) -> int:
        flat = [request for item in group for request in requests(item)]
        if scorer.unshared_because or any(request.length > scorer.span for request in flat):
            return len(flat) * max(request.length for request in flat)
        # The first item's prompt is paid for anyway, so a long shared prefix does not end the group.
        return len(PrefixTree(dict(enumerate(flat)))) - len(flat[0].prompt)

    group: list[T] = []
    for item in items:
        full = len(group) == items_per_pass if items_per_pass else tokens([*group, item]) > pass_budget(scorer)
        if group and full:
            yield group
            group = []
        group.append(item)
    if group:
        yield group
