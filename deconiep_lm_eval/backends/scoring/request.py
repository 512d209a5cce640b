"""What is scored, and what a forward pass gives back."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Tokens = tuple[int, ...]
KeysAndValues = list[tuple[Tensor, Tensor]]


class Request(NamedTuple):
    """Tokens to score: the model takes `prompt + rest`, and its last outputs predict `targets`.

    Only `prompt[plain:]` gets δ, and the generator sees no other token. `guide` is empty, or has a token for each.
    """

    prompt: Tokens
    rest: Tokens
    targets: Tokens
    plain: int = 0
    guide: Tokens = ()

    @classmethod
    def fitted(
        cls, context: Sequence[int], continuation: Sequence[int], max_length: int, perturb_all: bool = False
    ) -> "Request":
        """The request for a continuation, cut on the left as in the harness, so that δ is of what the model sees."""
        inputs = (*context, *continuation)[-(max_length + 1) : -1]
        boundary = len(inputs) if perturb_all else len(inputs) - len(continuation) + 1
        return cls(inputs[:boundary], inputs[boundary:], tuple(continuation))

    def without_plain(self) -> "Request":
        """The request that is left once the plain tokens are in a cache."""
        return Request(self.prompt[self.plain :], self.rest, self.targets, 0, self.guide)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.rest)


class Readout(NamedTuple):
    """One pass's logits: `logits[row[i]]` predicts `token[i]`, which is target `offset[i]` of request `request[i]`."""

    logits: Tensor
    row: Tensor
    request: Tensor
    offset: Tensor
    token: Tensor
