"""report.json on disk."""

from pathlib import Path

from pydantic import ValidationError

from deconiep_lm_eval.harness.files.text_files import read_json
from deconiep_lm_eval.reports.result import FORMAT_VERSION, AuditResult
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.migrations import migrated

REPORT, FLAGGED, PAGES = "report.json", "flagged.jsonl", ("report.md", "report.html")


def read_report(source: Path | str) -> AuditResult:
    """Load a report of any release, migrated to the current format. The file stays as it is.

    Args:
        source: A report.json, or the folder that `audit` wrote it to.

    Raises:
        DeconIEPError: If the file is missing, damaged, or from a later release.
    """
    path = Path(source) / REPORT if Path(source).is_dir() else Path(source)
    stored = read_json(path)
    try:
        record = migrated(stored, "an audit's report", FORMAT_VERSION, path)
        return AuditResult.model_validate(record, context=stored["format_version"])
    except DeconIEPError:
        raise
    except ValidationError as error:
        fault = error.errors()[0]
        place = "".join(f"[{at}]" if isinstance(at, int) else f".{at}" for at in fault["loc"])
        problem = f"at ${place}, {fault['msg']}"
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        problem = f"its format {stored['format_version']} cannot be migrated ({error!r})"
    raise DeconIEPError(
        f"{path} is not a whole report of `deconiep audit`: {problem[:200]}. Check the path, or run the audit again."
    )
