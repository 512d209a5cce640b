"""How large a user's file may be."""

from pathlib import Path

from deconiep_lm_eval.runtime.errors import DeconIEPError

MAX_BYTES = 256 * 2**20
LIMITS = {"bytes": MAX_BYTES, "bytes unpacked": MAX_BYTES, "rows": 500_000, "columns": 1_000, "values": 20_000_000}


def check_limit(path: Path | str, size: int, unit: str) -> None:
    if size > LIMITS[unit]:
        raise DeconIEPError(
            f"{path} is over the limit of {LIMITS[unit]:,} {unit}. Split it, or make it a harness task."
        )


def check_file(path: Path) -> None:
    if not path.is_file():
        raise DeconIEPError(f"The file {path} was not found. Check the path, which is relative to {Path.cwd()}.")
    check_limit(path, path.stat().st_size, "bytes")
