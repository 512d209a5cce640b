"""Overwriting some of a model's MLP neurons with those of a donor that reads the same input."""

import copy
import functools
import inspect
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn

from deconiep_lm_eval.backends.perturbation import input_device
from deconiep_lm_eval.backends.scoring.forward import without_adapter
from deconiep_lm_eval.runtime.errors import UnsupportedError

_DOWN_PROJECTION = re.compile(r".*\.\d+\.((mlp|feed_forward|ffn)\.(down_proj|c_proj|dense_4h_to_h|fc_out|w2|fc2)|fc2)")


def down_projections(model: Any) -> list[nn.Module]:
    """Each layer's MLP output projection, whose inputs are the neurons."""
    config = model.config.get_text_config()
    named = [(name, module) for name, module in model.named_modules() if _DOWN_PROJECTION.fullmatch(name)]
    layers = [module for name, module in named if not re.search("vision|visual|audio", name)]
    if len(layers) != config.num_hidden_layers:
        raise UnsupportedError(
            f"shortcut-neuron cannot run on {config.model_type}: it patches one dense MLP in each layer, and found "
            f"{len(layers)} in {config.num_hidden_layers} layers. Use another method."
        )
    return layers


@torch.no_grad()
def last_token_activations(model: Any, prompts: Sequence[Sequence[int]]) -> list[Tensor]:
    """The neurons' activations at each prompt's last token: for each layer, [prompts, neurons]."""
    layers = down_projections(model)
    rows: list[list[Tensor]] = [[] for _ in layers]

    def keep(layer: int, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        rows[layer].append(args[0].flatten(0, -2)[-1].to("cpu", torch.float32, copy=True))

    with ExitStack() as stack:
        for layer, module in enumerate(layers):
            stack.enter_context(module.register_forward_pre_hook(functools.partial(keep, layer)))
        for prompt in prompts:
            ids = torch.tensor([prompt], device=input_device(model))
            model(input_ids=ids, use_cache=False, **_without_logits(model))
    return [torch.stack(of_layer) for of_layer in rows]


@contextmanager
def patched(model: Any, donor: Any, neurons: Mapping[int, Sequence[int]], cache_argument: str) -> Iterator[None]:
    """In this block the donor runs before each pass of `model`, which then takes these neurons from it."""
    donated: dict[int, Tensor] = {}
    channels = {layer: torch.tensor(indices, dtype=torch.long) for layer, indices in neurons.items()}

    def give(layer: int, _: nn.Module, args: tuple[Tensor, ...]) -> None:
        donated[layer] = args[0][..., channels[layer].to(args[0].device)]

    def take(layer: int, _: nn.Module, args: tuple[Tensor, ...]) -> tuple[Tensor]:
        return (args[0].index_copy(-1, channels[layer].to(args[0].device), donated.pop(layer).to(args[0])),)

    # Not a hook: an adapter calls its model's `forward` directly.
    inner = without_adapter(model)
    forward = inner.forward

    @functools.wraps(forward)
    def in_step(*args: Any, **kwargs: Any) -> Any:
        with _donor_cache(kwargs.get(cache_argument)) as donor_cache:
            moved = {name: _on(value, donor) for name, value in kwargs.items()} | _without_logits(donor)
            cache = {} if donor_cache is None else {cache_argument: donor_cache}
            donor(*(_on(value, donor) for value in args), **moved | cache)
            return forward(*args, **kwargs)

    with ExitStack() as stack:
        for source, hook in ((donor, give), (model, take)):
            layers = down_projections(source)
            for layer in channels:
                stack.enter_context(layers[layer].register_forward_pre_hook(functools.partial(hook, layer)))
        stack.enter_context(patch.object(inner, "forward", in_step))
        yield


@contextmanager
def _donor_cache(cache: Any) -> Iterator[Any]:
    """The donor's cache. Between passes it rides at the end of the model's, to be pruned and reordered with it."""
    if cache is None:
        yield None
        return
    donors = copy.copy(cache)
    if cache.layers and cache.get_seq_length():
        half = len(cache.layers) // 2
        cache.layers, donors.layers = cache.layers[:half], cache.layers[half:]
    else:
        donors.layers = copy.deepcopy(cache.layers)
    yield donors
    cache.layers = cache.layers + donors.layers


def _on(value: Any, model: Any) -> Any:
    return value.to(input_device(model)) if isinstance(value, Tensor) else value


def _without_logits(model: Any) -> dict[str, int]:
    takes = inspect.signature(without_adapter(model).forward).parameters
    return {"logits_to_keep": 1} if "logits_to_keep" in takes else {}
