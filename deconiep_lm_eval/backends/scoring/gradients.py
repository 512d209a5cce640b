"""Whether gradients reach the embeddings through every layer. The model is asked by running it, not by its name.

A kernel with no backward raises nothing: the residual stream still carries a gradient around it, a wrong one.
"""

from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from accelerate.utils.memory import should_reduce_batch_size
from torch import Tensor, nn

from deconiep_lm_eval.backends.scoring.exactness import sample_tokens
from deconiep_lm_eval.backends.scoring.forward import Forward
from deconiep_lm_eval.runtime.errors import UnsupportedError


def check_gradients(forward: Forward, alternative: str = "") -> None:
    """Raise `UnsupportedError` at the first layer that passes no gradient. `alternative` ends the message."""
    probing = False

    def probe(name: str, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> None:
        nonlocal probing
        if probing or not torch.is_grad_enabled():
            return
        probing = True
        if _cuts(layer.forward, args, kwargs, output):
            raise UnsupportedError(
                f"The layer {name} ({type(layer).__name__}) passes no gradient back, as with FP8 and other kernels "
                "that are made for inference alone, so δ cannot be fitted. Give the weights from before quantising, "
                f"or a dequantised copy{alternative}."
            )
        probing = False

    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as hooks:
        for name, layer in forward.model.named_modules():
            hooks.enter_context(layer.register_forward_hook(partial(probe, name), with_kwargs=True))
        ids, first = torch.tensor([sample_tokens(forward.model, 8)]), torch.zeros(1, dtype=torch.long)
        forward(ids, first, first + 7, lambda _, e: e.detach().requires_grad_().clone(), use_cache=False)


def _cuts(call: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], output: Any) -> bool:
    """Whether a layer's output depends on its inputs and yet passes them no gradient."""
    inputs, outputs = list(filter(_is_traced, (*args, *kwargs.values()))), _floats(output)
    if not inputs or not outputs or _has_gradient(inputs, list(filter(_is_traced, outputs))):
        return False

    def changed(value: Any) -> Any:
        return value.flip(-1) if _is_traced(value) else value

    # Some layers, such as rotary positions, use only the shape of what they are given.
    others = _floats(call(*map(changed, args), **{name: changed(value) for name, value in kwargs.items()}))
    return not all(map(torch.equal, outputs, others))


def _has_gradient(inputs: list[Tensor], outputs: list[Tensor]) -> bool:
    # Uneven weights, since the plain sum of a softmax or a normalisation is constant.
    weights = [torch.arange(out.numel(), device=out.device).cos().view(out.shape).to(out) for out in outputs]
    try:
        grads = torch.autograd.grad(outputs, inputs, weights, retain_graph=True, allow_unused=True) if outputs else ()
    except RuntimeError as error:  # An operator with no derivative.
        if should_reduce_batch_size(error):
            raise
        return False
    return any(grad is not None and bool(grad.float().any()) for grad in grads)


def _is_traced(value: Any) -> bool:
    return isinstance(value, Tensor) and value.requires_grad


def _floats(output: Any) -> list[Tensor]:
    parts = output.values() if isinstance(output, dict) else output if isinstance(output, tuple | list) else [output]
    return [part for part in parts if isinstance(part, Tensor) and part.is_floating_point()]
