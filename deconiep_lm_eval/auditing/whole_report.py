"""report.json around its tasks, and the files that go with it."""

import dataclasses
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from deconiep_lm_eval.auditing.base_model import Resolved
from deconiep_lm_eval.auditing.lineage import Lineage
from deconiep_lm_eval.backends.identity import hub_revisions, model_key
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.config import AuditSettings
from deconiep_lm_eval.reports.pages import write_page
from deconiep_lm_eval.reports.report_file import FLAGGED, FORMAT_VERSION, KIND, PAGES, REPORT, Report
from deconiep_lm_eval.runtime.credentials import without_secrets
from deconiep_lm_eval.runtime.shell import command_line
from deconiep_lm_eval.runtime.storage import write_json, write_json_lines
from deconiep_lm_eval.stats.verdict import overall

_LIBRARIES = ("deconiep-lm-eval", "lm_eval", "transformers", "torch")


def whole_report(
    typed: AuditSettings, resolved: Resolved, models: Sequence[Model], tasks: list[dict[str, Any]]
) -> Report:
    """`typed` are the settings as the user gave them. `models` are the checkpoint and any reference."""
    settings = resolved.settings
    # The command names the reference that was found, unless that would lose the doubt about it.
    named = {} if resolved.doubt else {"reference": settings.reference, "reference_args": settings.reference_args}
    checkpoint, reference, *_ = *(_described(model.arguments) for model in models), None
    return {
        "format_version": FORMAT_VERSION,
        "kind": KIND,
        "verdict": overall(task["verdict"] for task in tasks),
        "tolerance": settings.tolerance,
        "fail_on": settings.fail_on,
        "limit": settings.limit,
        "private": settings.private,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": _command(dataclasses.replace(typed, **named)),  # type: ignore[arg-type]
        "versions": {name: version(name) for name in _LIBRARIES},
        "checkpoint": checkpoint,
        "reference": reference,
        "lineage": lineage_record(resolved.lineage),
        "tasks": tasks,
    }


def lineage_record(lineage: Lineage | None) -> dict[str, Any] | None:
    return lineage and without_secrets({"parents": lineage.parents, "root": lineage.root, "notes": lineage.notes})


def write_reports(out: Path, report: Report, flagged: Iterable[dict[str, Any]]) -> None:
    write_json_lines(out / FLAGGED, flagged)
    for page in PAGES:
        write_page(out / page, report=report)
    write_json(out / REPORT, report)


def _described(arguments: dict[str, Any]) -> dict[str, Any]:
    kept = without_secrets(arguments)
    return {
        "name": kept.get("peft") or kept["pretrained"],
        "arguments": kept,
        "revisions": hub_revisions(arguments),
        "identity": model_key(arguments),
    }


def _command(settings: AuditSettings) -> str:
    given = {name: value for name, value in settings.chosen().items() if name != "overwrite"}
    given["metadata"] = settings.task_metadata()
    names = sorted(given, key=lambda name: name not in ("model", "reference"))
    return command_line("deconiep audit", {name.replace("_", "-"): given[name] for name in names})
