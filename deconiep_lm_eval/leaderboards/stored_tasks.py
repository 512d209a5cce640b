"""A checkpoint's audit on a leaderboard. Each task is kept on its own, and the report is put together from them."""

import hashlib
import json
import logging
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from deconiep_lm_eval.auditing.whole_report import write_reports
from deconiep_lm_eval.reports.report_file import FLAGGED, PAGES, REPORT, Report
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.runtime.storage import write_json_lines, write_text
from deconiep_lm_eval.stats.verdict import overall, with_doubt

log = logging.getLogger(__name__)

_TASK, _SEAL = "task.json", ".seal"


def _seal_of(folder: Path, names: Sequence[str], made_from: object = None) -> str | None:
    """Checking files against their hash is far quicker than against the schema, and also shows an edit."""
    try:
        return digest([made_from, [hashlib.sha256((folder / name).read_bytes()).hexdigest() for name in names]])
    except FileNotFoundError:
        return None


def _is_sealed(folder: Path, seal: str | None) -> bool:
    return bool(seal) and (folder / _SEAL).exists() and (folder / _SEAL).read_text(errors="replace") == seal


class StoredTask:
    """A report of one task, and its flagged items. The folder's name holds the key of all that decides them."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @cached_property
    def seal(self) -> str | None:
        """None until it is finished."""
        if _is_sealed(self.folder, seal := _seal_of(self.folder, (_TASK, FLAGGED))):
            return seal
        if (self.folder / _SEAL).exists():
            log.warning(f"{self.folder} is damaged, so that task is audited again.")
        return None

    @cached_property
    def report(self) -> Report:
        return dict(json.loads((self.folder / _TASK).read_bytes()))

    def flagged(self) -> list[dict[str, Any]]:
        return list(map(json.loads, (self.folder / FLAGGED).read_bytes().splitlines()))

    def keep(self, report: Report, flagged: list[dict[str, Any]]) -> None:
        write_json_lines(self.folder / FLAGGED, flagged)
        write_text(self.folder / _TASK, json.dumps(report, default=str))
        self.seal = _seal_of(self.folder, (_TASK, FLAGGED))
        write_text(self.folder / _SEAL, str(self.seal))


def joined_report(
    folder: Path, stored: Sequence[StoredTask], doubts: Sequence[str | None], lineage: dict[str, Any] | None
) -> Report:
    """Its files in `folder` are written only if they would change."""
    newest = max((each.report for each in stored), key=lambda report: report["created"])
    tasks = [with_doubt(each.report["tasks"][0], doubt) for each, doubt in zip(stored, doubts, strict=True)]
    report = newest | {name: stored[0].report[name] for name in ("tolerance", "limit")}
    report |= {"verdict": overall(task["verdict"] for task in tasks), "lineage": lineage, "tasks": tasks}
    report["command"] = "; ".join(each.report["command"] for each in stored)
    files, made_from = (REPORT, FLAGGED, *PAGES), [[each.seal for each in stored], doubts, lineage]
    if not _is_sealed(folder, _seal_of(folder, files, made_from)):
        write_reports(folder, report, (row for each in stored for row in each.flagged()))
        write_text(folder / _SEAL, str(_seal_of(folder, files, made_from)))
    return report
