"""`deconiep scrub`: the training data written again, without the rows that a scan matched."""

import os
import shutil
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from deconiep_lm_eval.runtime import progress
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.output_folder import locked
from deconiep_lm_eval.runtime.storage import replacing
from deconiep_lm_eval.scanning.data_files import DataFile
from deconiep_lm_eval.scanning.formats import format_of
from deconiep_lm_eval.scanning.scan_folder import read_scan

_HUB = "hf://datasets/"


@dataclass(frozen=True)
class ScrubResult:
    """What `scrub` wrote: the new `files`, and how many rows they lack of those that were read."""

    files: list[Path]
    rows_read: int
    rows_dropped: int


def scrub(scan: Path | str, out: Path | str) -> ScrubResult:
    """Write every file of a scan again, in its own format, without the rows in the scan's matches.jsonl.

    To keep a row, delete its lines from matches.jsonl first. The training data itself is never changed.

    Args:
        scan: The folder that `scan` wrote.
        out: A new or empty folder. The files keep their places below the folder that they have in common.

    Raises:
        DeconIEPError: If the scan could not read all of the data, a file has changed since, or `out` holds anything.
    """
    (result, matches), out = read_scan(Path(scan).expanduser(), as_written=False), Path(out).expanduser()
    if result.problems:
        raise DeconIEPError(f"The scan could not read {result.problems[0]}. Mend that, and scan again.")
    dropped: dict[str, set[int]] = defaultdict(set)
    for match in matches:
        dropped[match.file].update(range(match.row, match.last_row + 1))
    files = [
        DataFile(each.file, each.bytes, each.hash if each.file.startswith(_HUB) else None) for each in result.files
    ]
    with locked(out):
        if out.exists() and (out.is_file() or any(out.iterdir())):
            raise DeconIEPError(f"--out {out} is not empty, and nothing in it is replaced. Give a new folder.")
        for file, scanned in zip(files, result.files, strict=True):
            if file.hashed() != scanned.hash:
                raise DeconIEPError(f"{file.name} has changed since the scan, so its rows have moved. Scan again.")
        # Half of the data must never pass for all of it, so the folder appears only when it is whole.
        places, unfinished = _places(files), out.with_name(f".{out.name}.scrubbing")
        shutil.rmtree(unfinished, ignore_errors=True)
        with progress.bytes_step("Writing", sum(file.size for file in files)) as advance:
            for file, place in zip(files, places, strict=True):
                _write(file, unfinished / place, dropped[file.name])
                advance(file.size)
        unfinished.replace(out)
    rows = sum(each.rows for each in result.files), sum(len(dropped[file.name]) for file in files)
    return ScrubResult([out / place for place in places], *rows)


def _places(files: list[DataFile]) -> list[Path]:
    # As absolute paths with no "..", so that an edited scan cannot lead out of the folder.
    paths = [Path(os.path.normpath(Path("/", file.name.removeprefix(_HUB)))) for file in files]
    common = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(common) for path in paths]


def _write(file: DataFile, target: Path, dropped: set[int]) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    with file.on_disk() as path, replacing(target) as scratch:
        if dropped and (form := format_of(path)):
            form.rewrite(path, scratch, dropped)
        else:
            shutil.copyfile(path, scratch)
