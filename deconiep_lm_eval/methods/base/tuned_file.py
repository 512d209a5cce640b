"""A method's tuned settings on disk."""

import dataclasses
from pathlib import Path
from typing import Any

from deconiep_lm_eval.harness.files.tables import read_json
from deconiep_lm_eval.methods.base.method import Method
from deconiep_lm_eval.runtime.credentials import without_secrets
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.storage import check_format_version, write_json

FORMAT_VERSION = 2
KIND = "deconiep-method"


def write_tuned(path: Path, method: Method, models: dict[str, Any], seconds: float) -> None:
    """`models` says which checkpoint it is for, and how to find the reference again."""
    header = {"format_version": FORMAT_VERSION, "kind": KIND, "method": method.name, "seconds": seconds}
    write_json(path, header | {"settings": without_secrets(dataclasses.asdict(method))} | models)


def read_tuned(source: Path, name: str) -> dict[str, Any]:
    """From the file, or from the folder that `compare` wrote."""
    path = source / "tuned" / f"{name}.json" if source.is_dir() else source
    if not path.is_file():
        raise DeconIEPError(f"{path} was not found. Make it with `deconiep compare --methods {name} --out DIR`.")
    record = read_json(path)
    check_format_version(record, FORMAT_VERSION, path, "a tuned method")
    if record.get("kind") != KIND or record.get("method") != name or not isinstance(record.get("settings"), dict):
        raise DeconIEPError(f"{path} holds no settings of {name}. Give the folder that `deconiep compare` wrote.")
    return dict(record)
