"""One call of the model: δ going in, and the vocabulary head only where a token is scored."""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from deconiep_lm_eval.backends.perturbation import Edit, editing_embeddings, input_device


def without_adapter(model: Any) -> Any:
    """The model inside PEFT's wrapper, which hands generation to it. The adapter's layers stay in it."""
    return model.get_base_model() if hasattr(model, "get_base_model") else model


class Forward:
    def __init__(self, model: Any, autocast: torch.dtype | None = None) -> None:
        self.model = model
        self.autocast = autocast
        self.device = input_device(model)
        self.narrow_head = True
        # transformers is renaming this argument, and a model's own code may have either name.
        parameters = inspect.signature(without_adapter(model).forward).parameters
        self.cache_argument = "cache" if "cache" in parameters else "past_key_values"
        self.tokens_computed = 0

    def __call__(self, ids: Tensor, rows: Tensor, columns: Tensor, edit: Edit | None, **inputs: Any) -> Tensor:
        """The logits at `[rows, columns]` of `ids`."""
        self.tokens_computed += ids.numel()
        # Counted from the right, because prompt tuning puts virtual tokens in front.
        columns = columns - ids.shape[1]
        narrowed = False

        def pick(states: Tensor) -> Tensor:
            return states[rows.to(states.device), columns.to(states.device)]

        def narrow(_: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
            nonlocal narrowed
            if not args or args[0].ndim != 3 or len(args[0]) != len(ids) or args[0].shape[1] < ids.shape[1]:
                return None
            narrowed = True
            return (pick(args[0])[None], *args[1:])

        with ExitStack() as stack:
            stack.enter_context(torch.autocast(self.device.type, self.autocast, enabled=self.autocast is not None))
            # The head's input is narrowed in place of calling the head ourselves, so that whatever the
            # model does after it, such as scaling or soft-capping, still happens.
            if self.narrow_head and (head := self.model.get_output_embeddings()) is not None:
                stack.enter_context(head.register_forward_pre_hook(narrow))
            if edit is not None:
                stack.enter_context(
                    editing_embeddings(self.model, lambda seen, e: edit(seen, e) if seen.shape == ids.shape else None)
                )
            logits = self.model(input_ids=ids.to(self.device), **inputs).logits
        return logits[0] if narrowed else pick(logits)

    def embed(self, ids: Tensor) -> Tensor:
        """The embeddings of `ids`, bypassing the hook that adds δ."""
        return self.model.get_input_embeddings().forward(ids[None].to(self.device))[0]

    def filled(self, cache: Any, tokens: Sequence[int], edit: Edit | None = None) -> Any:
        """Add the keys and values of `tokens` to `cache`, and return it."""
        first = torch.zeros(1, dtype=torch.long)
        self(torch.tensor([tokens]), first, first, edit, use_cache=True, **{self.cache_argument: cache})
        return cache
