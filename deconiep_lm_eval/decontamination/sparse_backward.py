"""A backward pass that leaves out the tokens that no gradient reaches.

Items share a pass, and those that have met their goal need no gradient. Nor do the choices that a goal ignores.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn


class _ThroughLinear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, outputs: list[Tensor]) -> Tensor:
        """Return the layer's output. It comes in a list, or autograd would take it for a view of an argument."""
        context.save_for_backward(weight)
        return outputs[0]

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        (gradient,), (weight,) = gradients, context.saved_tensors
        rows = gradient.reshape(-1, gradient.shape[-1])
        reached = rows.abs().amax(-1).nonzero()[:, 0]
        product = rows.index_select(0, reached) @ weight.to(rows.dtype)  # Under autocast, the two types differ.
        whole = product.new_zeros(len(rows), product.shape[-1]).index_copy_(0, reached, product)
        return whole.view(*gradient.shape[:-1], -1), None, None


def _is_plain_linear(layer: nn.Module) -> bool:
    """Whether it is an unquantised `nn.Linear`. accelerate wraps `forward`, and keeps the old one."""
    forward = getattr(layer, "_old_forward", layer.forward)
    return getattr(forward, "__func__", None) is nn.Linear.forward and type(layer.weight) is nn.Parameter


def _reroute(layer: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor | None:
    # An offloaded weight has left the device by now.
    if args and output.requires_grad and output.numel() and args[0].device == layer.weight.device == output.device:
        return _ThroughLinear.apply(args[0], layer.weight, [output.detach()])
    return None


@contextmanager
def sparse_backward(model: nn.Module) -> Iterator[None]:
    """Skip zero gradients in frozen linear layers. Include the backward pass, where checkpointing runs them again."""
    with ExitStack() as hooks:
        for layer in model.modules():
            if _is_plain_linear(layer):
                hooks.enter_context(layer.register_forward_hook(_reroute, prepend=True))
        yield
