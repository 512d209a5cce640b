"""What a stored result depends on. Every key is a `digest`, in which a file or a model stands as its `content_of`."""

import hashlib
import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import Any

from deconiep_lm_eval.runtime.storage import shared_cache

# What a trainer leaves beside the weights. An optimiser's state is several times their size.
_NOT_THE_MODEL = re.compile(r"\..*|(optimizer|rng_state|scheduler|train(er|ing)_|events\.out).*|.*\.(md|log)")
_REMEMBERED_FROM = 2**25
_SAMPLED_BLOCKS = 64


def digest(value: Any) -> str:
    """A short, stable hash of anything JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


class DatedPrompt(str):
    """A prompt in which the chat template printed today's date. `undated` is the same on every day."""

    undated: str


def undated(text: Any) -> Any:
    """What stands for a prompt in a key, so that stored work outlives midnight."""
    return text.undated if isinstance(text, DatedPrompt) else text


def content_of(name: Any) -> Any:
    """What a setting stands for: a file's bytes, those of a model's folder, or else just the name."""
    if not isinstance(name, str | Path):
        return name
    if os.path.isfile(name):  # noqa: PTH113  (A long text is no error.)
        return file_hash(Path(name))
    if not (os.path.isdir(name) and any(Path(name).glob("*config.json"))):  # noqa: PTH112  (No model's folder.)
        return name
    files = sorted(file for file in Path(name).iterdir() if file.is_file() and not _NOT_THE_MODEL.fullmatch(file.name))
    with ThreadPoolExecutor(8) as threads:
        return dict(zip((file.name for file in files), threads.map(file_hash, files), strict=True))


def file_hash(path: Path) -> str:
    """The SHA-256 of the file's bytes. That of a large file is cached until the file changes."""
    with path.open("rb") as file:
        status = os.fstat(file.fileno())
        if status.st_size < _REMEMBERED_FROM:
            return hashlib.file_digest(file, "sha256").hexdigest()
        # No program can set a file's ctime. The samples are for file systems that do not keep one.
        state = hashlib.sha256(str([path.resolve(), status.st_ino, status.st_ctime_ns, status.st_mtime_ns]).encode())
        for block in range(_SAMPLED_BLOCKS):
            file.seek(status.st_size * block // _SAMPLED_BLOCKS)
            state.update(file.read(4096))
        note = shared_cache() / "hashes" / state.hexdigest()
        with suppress(OSError):
            if len(known := note.read_text(errors="replace")) == 64:
                return known
        file.seek(0)
        file_sha256 = hashlib.file_digest(file, "sha256").hexdigest()
    with suppress(OSError):
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(file_sha256)
    return file_sha256
