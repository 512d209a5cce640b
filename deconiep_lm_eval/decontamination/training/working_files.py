"""What a run saves to resume from, and whether it is still as it was saved."""

import json
import logging
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from deconiep_lm_eval.backends import processes
from deconiep_lm_eval.runtime.storage import replacing

log = logging.getLogger(__name__)


def save_tensors(path: Path, tensors: Mapping[str, Tensor], **notes: str) -> None:
    whole = {name: tensor.contiguous() for name, tensor in tensors.items()}
    with replacing(path) as scratch:
        save_file(whole, scratch, metadata=notes | {"checksum": _checksum(sorted(whole.items()), notes)})


def reusable(path: Path) -> bool:
    """Whether a file, or a model's folder, is there and whole. Warns of one that is damaged."""
    if not path.exists():
        return False
    damaged = [file for file in (path.iterdir() if path.is_dir() else [path]) if not _is_whole(file)]
    if damaged and processes.is_main():
        log.warning(f"{damaged[0]} is damaged, so that work is done again.")
    return not damaged


def _is_whole(file: Path) -> bool:
    try:
        if file.suffix == ".json":
            json.loads(file.read_bytes())
        elif file.suffix == ".safetensors":
            with safe_open(file, "pt") as saved:
                notes = saved.metadata() or {}
                if checksum := notes.pop("checksum", None):  # A model's weights have none.
                    return checksum == _checksum(((key, saved.get_tensor(key)) for key in sorted(saved.keys())), notes)
    except (ValueError, SafetensorError):
        return False
    return True


def _checksum(tensors: Iterable[tuple[str, Tensor]], notes: Mapping[str, str]) -> str:
    total = zlib.crc32(json.dumps(notes, sort_keys=True).encode())
    for name, tensor in tensors:
        total = zlib.crc32(tensor.cpu().flatten().view(torch.uint8).numpy().data, zlib.crc32(name.encode(), total))
    return str(total)
