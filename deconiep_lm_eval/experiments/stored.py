"""Work that is done once: versioned records, and the locks that let several processes share a folder."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from deconiep_lm_eval.credentials import without_secrets
from deconiep_lm_eval.data.tables import read_json
from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.storage import check_format_version, folder_stamp, write_json

FORMAT_VERSION = 1
RESULTS, REPORT = "results.json", "report.md"


def lock_for(path: Path) -> Any:
    """The system frees it when its process dies. One process may take it again."""
    path.parent.mkdir(parents=True, exist_ok=True)
    return FileLock(path.resolve().with_name(f".{path.name}.lock"), is_singleton=True)


def read_record(path: Path) -> dict[str, Any]:
    record = read_json(path)
    check_format_version(record, FORMAT_VERSION, path, "a stored result")
    return dict(record)


def write_record(path: Path, record: dict[str, Any]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION} | record)


def once(path: Path, compute: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    with lock_for(path):
        if not path.exists():
            write_record(path, compute())
    return read_record(path)


def content_of(name: object) -> Any:
    """What a setting stands for: a file's bytes, a model folder's files, or else just the name."""
    path = Path(str(name))
    if os.path.isfile(path):  # noqa: PTH113  (A long text is no error.)
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    return folder_stamp(str(name)) if os.path.isdir(path) and any(path.glob("*config.json")) else name  # noqa: PTH112


def set_fields(settings: Any) -> dict[str, Any]:
    """Those that are not at their default, so that a setting which a later release adds renames no folder."""
    values = without_secrets(dataclasses.asdict(settings))
    given = {f.name: values[f.name] for f in dataclasses.fields(settings) if values[f.name] != f.default}
    return {name: content_of(value) if isinstance(value, str) else value for name, value in given.items()}


def check_out(out: Path, kind: str) -> None:
    """Before any work: that the folder can be written, and holds no one else's results."""
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise DeconIEPError(
            "This command runs without `accelerate launch`. For several devices, start `deconiep study` once for "
            "each, with its --device, or put parallelize=True in the model's arguments."
        )
    if out.is_file():
        raise DeconIEPError(f"{out} is a file. Give a folder as --out.")
    ours = (out / RESULTS).is_file() and f'"kind": "{kind}"'.encode() in (out / RESULTS).read_bytes()
    if ours:
        read_record(out / RESULTS)
    elif taken := [file.name for file in (out / RESULTS, out / REPORT, *out.glob("*.png")) if file.exists()]:
        raise DeconIEPError(f"{out} holds a {taken[0]} that this command did not write. Choose another --out.")
