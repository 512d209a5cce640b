"""A finished scan on disk."""

import json
from pathlib import Path
from typing import Final

from pydantic import ValidationError

from deconiep_lm_eval.harness.files.text_files import read_json
from deconiep_lm_eval.reports.scan_result import SCAN_VERSION, Match, ScanResult
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.keys import file_hash
from deconiep_lm_eval.runtime.storage import check_format_version

SCAN, MATCHES, PAGE, WORK = "scan.json", "matches.jsonl", "scan.html", ".scan-work"
KIND: Final = "deconiep-scan"


def is_a_scan(folder: Path) -> bool:
    """Whether a scan has written to the folder, or has begun to."""
    return (folder / WORK).is_dir() or ((folder / SCAN).is_file() and KIND.encode() in _head(folder / SCAN))


def _head(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(200)


def read_scan(folder: Path, as_written: bool = True) -> tuple[ScanResult, list[Match]]:
    """A scan and its matches. With `as_written`, an edited matches.jsonl is refused."""
    if not (folder / SCAN).is_file():
        raise DeconIEPError(f"{folder} holds no finished scan. Give the --out of `deconiep scan`, or let that finish.")
    check_format_version(stored := read_json(folder / SCAN), SCAN_VERSION, folder / SCAN, "a scan")
    try:
        result = ScanResult.model_validate(stored)
        lines = (folder / MATCHES).read_text(encoding="utf-8-sig").split("\n")
        matches = [Match.model_validate(json.loads(line)) for line in lines if line.strip()]
    except (ValidationError, ValueError, OSError) as error:
        raise DeconIEPError(f"The scan in {folder} is damaged ({type(error).__name__}). Run it again.") from None
    if as_written and file_hash(folder / MATCHES) != result.matches_hash:
        raise DeconIEPError(f"{folder / MATCHES} was edited, and so proves nothing. Run the scan again.")
    return result, matches
