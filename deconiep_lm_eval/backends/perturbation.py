"""Adding δ to what a model's embedding layer returns.

A hook on that layer is exact on every architecture. Passing `inputs_embeds` is not: some models also read
the token ids, and some scale embeddings only when they look them up themselves.
"""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from deconiep_lm_eval.runtime.errors import DeconIEPError

log = logging.getLogger(__name__)

# Takes the token ids and their embeddings. Returns new embeddings, or None to leave them as they are.
Edit = Callable[[Tensor, Tensor], Tensor | None]
# Keys and values of earlier tokens, one pair for each block of a generator.
Memory = list[tuple[Tensor, Tensor]]


def input_device(model: Any) -> torch.device:
    """The device for token ids: the CPU if the embeddings are offloaded, since accelerate then moves them."""
    table = model.get_input_embeddings().weight
    return torch.device("cpu") if table.is_meta else table.device


@torch.no_grad()
def sample_embeddings(model: Any) -> Tensor:
    """The embedding layer's output for a sample of the vocabulary. Its width and scale may not be the table's."""
    layer = model.get_input_embeddings()
    rows = len(layer.weight)
    ids = torch.arange(0, rows, max(1, rows // 4096), device=input_device(model))
    return layer(ids[None])[0].float()


def embedding_size(model: Any) -> float:
    """The RMS of the embeddings, which ζ is set against."""
    return float(sample_embeddings(model).square().mean().sqrt())


@contextmanager
def editing_embeddings(model: Any, edit: Edit) -> Iterator[None]:
    """Apply `edit` to the embedding layer's output within the block, and raise if it never applied."""
    edited = False

    def hook(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Tensor) -> Tensor | None:
        nonlocal edited
        result = edit(args[0] if args else next(iter(kwargs.values())), output)
        edited = edited or result is not None
        return result

    with model.get_input_embeddings().register_forward_hook(hook, with_kwargs=True):
        yield
    if not edited:
        raise DeconIEPError(
            f"{type(model).__name__} did not pass the prompt through get_input_embeddings(), so δ cannot be "
            "added. This model can only be scored plainly, with --model hf."
        )


class Perturbation:
    """A generator with its bound ζ."""

    def __init__(self, generator: nn.Module, zeta: float) -> None:
        self.generator = generator
        self.zeta = zeta
        self._rounding_checked = False

    @property
    def is_guided(self) -> bool:
        return getattr(self.generator, "guided", False)

    def delta(self, embeddings: Tensor, *layout: Any) -> Tensor:
        """δ = ζ · generator(embeddings, *layout), in float32."""
        return self.zeta * self.generator(embeddings, *layout)

    def add(self, embeddings: Tensor, delta: Tensor) -> Tensor:
        """`embeddings + delta` in the embeddings' type, where even the rounded change is within ζ."""
        exact = embeddings.float() + delta
        with torch.no_grad():
            rounded = exact.to(embeddings.dtype)
            beyond = (rounded.float() - embeddings.float()).abs() > self.zeta
            rounded = torch.where(beyond, torch.nextafter(rounded, embeddings), rounded)
            self._warn_if_rounded_away(embeddings, delta, rounded)
        if not exact.requires_grad:
            return rounded
        return rounded + (exact - exact.detach()).to(embeddings.dtype)

    def _warn_if_rounded_away(self, embeddings: Tensor, delta: Tensor, rounded: Tensor) -> None:
        if self._rounding_checked or self.generator.training or not delta.any():
            return
        self._rounding_checked = True
        lost = float((rounded == embeddings)[delta != 0].float().mean())
        if lost > 0.5:
            log.warning(
                f"{lost:.0%} of δ rounds away in {embeddings.dtype} at zeta={self.zeta:g}, so scores stay close "
                "to the plain ones. Use dtype=float32 or a larger zeta."
            )


class GivenDelta(Perturbation):
    """A perturbation whose δ is set from outside, in `values`."""

    values: Tensor

    def __init__(self, zeta: float) -> None:
        super().__init__(nn.Identity().eval(), zeta)

    def delta(self, *_: Any) -> Tensor:
        return self.values
