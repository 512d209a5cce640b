"""report.json on disk."""

import json
from pathlib import Path
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match

from deconiep_lm_eval.harness.files.tables import read_json
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.storage import check_format_version

FORMAT_VERSION = 4
KIND = "deconiep-audit"
REPORT, FLAGGED, PAGES = "report.json", "flagged.jsonl", ("report.md", "report.html")
SCHEMA = Path(__file__).with_name("report.schema.json")

Report = dict[str, Any]


def clean_score_name(task: dict[str, Any]) -> str:
    """The field with the best score that the audit has for a checkpoint with no leak. Only the first is DeconIEP's."""
    return "decontaminated" if task["decontaminated"] else "estimated_clean"


def read_report(source: Path | str) -> Report:
    """Read a report.json, or the one in a folder, and check it against its schema."""
    path = Path(source) / REPORT if Path(source).is_dir() else Path(source)
    report = read_json(path)
    check_format_version(report, FORMAT_VERSION, path, "an audit's report")
    validator = Draft202012Validator(json.loads(SCHEMA.read_text(encoding="utf-8")))
    if error := best_match(validator.iter_errors(report)):
        raise DeconIEPError(
            f"{path} is not a whole report of `deconiep audit`: at {error.json_path}, {error.message[:200]}. "
            "Check the path, or run the audit again."
        )
    return dict(report)
