"""Data parallelism under `accelerate launch`. With one process, all of this does nothing."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch
from accelerate import PartialState
from torch import Tensor

T = TypeVar("T")


def several_processes() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1


def is_main() -> bool:
    return bool(PartialState().is_main_process)


def rank() -> int:
    return int(PartialState().process_index)


def my_share(work: Sequence[T]) -> Sequence[T]:
    state = PartialState()
    return work[state.process_index :: state.num_processes]


def sum_in_place(tensor: Tensor) -> Tensor:
    if PartialState().num_processes > 1:
        torch.distributed.all_reduce(tensor)
    return tensor


def wait() -> None:
    PartialState().wait_for_everyone()


@contextmanager
def all_wait() -> Iterator[bool]:
    """Yields whether this is the main process. No process enters or leaves before the others."""
    wait()
    yield is_main()
    wait()
