"""What is scored, and what a forward pass gives back."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

Tokens = tuple[int, ...]
KeysAndValues = list[tuple[Tensor, Tensor]]


class Request(NamedTuple):
    """The model reads `prompt + rest`; its last outputs predict `targets`. Only `prompt` gets δ.

    Its first `plain` tokens get none either, and the generator does not see them. `guide`, if there is one, has a token
    for each that gets δ.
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
        """Cut on the left as the harness does, so that δ is computed on what the model sees."""
        inputs = (*context, *continuation)[-(max_length + 1) : -1]
        boundary = len(inputs) if perturb_all else len(inputs) - len(continuation) + 1
        return cls(inputs[:boundary], inputs[boundary:], tuple(continuation))

    def without_plain(self) -> "Request":
        """What is left to read once the plain tokens are in a cache."""
        return Request(self.prompt[self.plain :], self.rest, self.targets, 0, self.guide)

    @property
    def length(self) -> int:
        return len(self.prompt) + len(self.rest)


class Readout(NamedTuple):
    """Logits at the scored positions of one pass. Read i is target `offset[i]` of request `request[i]`,
    the token `token[i]`, predicted by `logits[row[i]]`."""

    logits: Tensor
    row: Tensor
    request: Tensor
    offset: Tensor
    token: Tensor
