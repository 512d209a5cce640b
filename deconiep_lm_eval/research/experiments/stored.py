"""Work that is done once: versioned records, and the locks that let several processes share a folder."""

import dataclasses
import logging
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

from filelock import FileLock, Timeout

from deconiep_lm_eval.backends.arguments import several_processes
from deconiep_lm_eval.harness.files.tables import read_json
from deconiep_lm_eval.runtime.credentials import without_secrets
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.keys import content_of, digest, is_model_folder
from deconiep_lm_eval.runtime.storage import check_format_version, write_json

log = logging.getLogger(__name__)
T = TypeVar("T")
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


def work_folder(parent: Path, name: str, describe: Callable[[Callable[[Any], Any]], Any]) -> Path:
    """Named after all that decides its work. `describe` is given the function that stands for a file's content."""
    released = parent / f"{name}-{digest(describe(_sizes_and_times))[:8]}"
    current = parent / f"{name}-{digest(describe(content_of))[:8]}"
    if released == current or not released.exists():
        return current
    log.warning(
        f"Going on from {released}, which version 0.1.0 began. It knew weights by their files' sizes and times, and "
        "read only an item's last paragraph. If either matters here, delete that folder."
    )
    return released


def _sizes_and_times(name: Any) -> Any:
    """Version 0.1.0 knew a model's folder by these, and the studies that it began must go on."""
    if not (isinstance(name, str) and is_model_folder(name)):
        return content_of(name)
    files = (file for file in sorted(Path(name).iterdir()) if file.is_file())
    return [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in files]


def set_fields(settings: Any, content: Callable[[Any], Any] = content_of) -> dict[str, Any]:
    """Those that are not at their default, so that a setting which a later release adds renames no folder."""
    values = without_secrets(dataclasses.asdict(settings))
    given = {f.name: values[f.name] for f in dataclasses.fields(settings) if values[f.name] != f.default}
    return {name: content(value) if isinstance(value, str) else value for name, value in given.items()}


def check_out(out: Path, kind: str) -> None:
    """Before any work: that the folder can be written, and holds no one else's results."""
    if several_processes():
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


def claimed(work: Sequence[T], path_of: Callable[[T], Path]) -> Iterator[T]:
    """Each piece under its lock. Those that another process holds are passed over, and waited for at the end."""
    queue = [(piece, False) for piece in work]
    for piece, wait in queue:
        try:
            held = lock_for(path_of(piece)).acquire(blocking=wait)
        except Timeout:
            queue.append((piece, True))
            continue
        with held:
            yield piece
