"""An audit's training data: the scan that it runs or is given, and that scan's part of the report."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np

from deconiep_lm_eval.auditing.plan import AuditPlan
from deconiep_lm_eval.auditing.scan_command import all_items
from deconiep_lm_eval.config import AuditSettings
from deconiep_lm_eval.reports.scan_result import Match, ScanResult
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.scanning.data_files import data_files, holds_data
from deconiep_lm_eval.scanning.scan import scan_items
from deconiep_lm_eval.scanning.scan_folder import is_a_scan, read_scan
from deconiep_lm_eval.stats.item_scores import Exposure

SCAN_FOLDER = "scan"


@dataclass(frozen=True)
class TrainingData:
    """A finished scan. `folder` is where it is, as the report names it."""

    scan: ScanResult
    matches: Sequence[Match]
    folder: str | None

    @cached_property
    def by_item(self) -> dict[str, list[Match]]:
        found = defaultdict(list)
        for match in self.matches:
            found[match.id].append(match)
        return dict(found)

    def exposure(self, copies: Sequence[Sequence[str]]) -> Exposure:
        """Of distinct items, each with the ids of its copies."""
        searched = {each for task in self.scan.tasks for each in task.searched}
        rows = sum(file.rows for file in self.scan.files)
        return Exposure(
            matched=np.array([any(each in self.by_item for each in ids) for ids in copies]),
            unsearched=np.array([searched.isdisjoint(ids) for ids in copies]),
            # No rows at all are a failed export, and not what a checkpoint was trained on.
            is_complete=bool(self.scan.embedding_model and not self.scan.problems and rows),
        )


def checked_data(settings: AuditSettings, plan: AuditPlan) -> TrainingData | None:
    """The finished scan that the settings name, if they do. Refuses any data that a scan would refuse."""
    scans = [
        each for each in settings.training_data if is_a_scan(path := Path(each).expanduser()) and not holds_data(path)
    ]
    if not scans:
        data_files(settings.training_data, Path(settings.out).expanduser())
        return None
    if len(settings.training_data) > 1:
        raise DeconIEPError(f"--training-data takes the scan {scans[0]} alone. Scan all of the data in one run.")
    scan, matches = read_scan(Path(scans[0]).expanduser())
    known = {each for task in scan.tasks for each in (*task.searched, *task.too_short)}
    for task in plan.tasks:
        if missing := sum(item.id not in known for item in task.benchmark.items):
            raise DeconIEPError(
                f"The scan {scans[0]} did not look for {missing} items of {task.name}. Scan with the audit's tasks, "
                "or give the data itself."
            )
    return TrainingData(scan, matches, scans[0])


def training_data(settings: AuditSettings, plan: AuditPlan) -> TrainingData | None:
    if not settings.training_data:
        return None
    if finished := checked_data(settings, plan):
        return finished
    benchmarks = {
        task.name: all_items(task.benchmark.spec) if task.benchmark.spec.limit else task.benchmark.items
        for task in plan.tasks
    }
    # Its page quotes the items, so under --private it is in the cache, with the rest of the work.
    found = scan_items(benchmarks, settings, plan.work / SCAN_FOLDER, settings.device, Path(settings.out).expanduser())
    return TrainingData(*found, None if settings.private else SCAN_FOLDER)
