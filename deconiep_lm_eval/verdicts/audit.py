"""`deconiep audit`: from a checkpoint and tasks to a verdict and its reports."""

import dataclasses
import json
import logging
import os
import shlex
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from deconiep_lm_eval.credentials import without_secrets
from deconiep_lm_eval.errors import DeconIEPError, did_you_mean
from deconiep_lm_eval.harness.catalogue import task_names
from deconiep_lm_eval.harness.reader import hub_revisions, model_identity
from deconiep_lm_eval.settings import AuditSettings, FittingSettings, TrainSettings
from deconiep_lm_eval.storage import digest, file_name, write_json
from deconiep_lm_eval.training.job import Job
from deconiep_lm_eval.training.survey import questions_of
from deconiep_lm_eval.verdicts.base_model import with_reference
from deconiep_lm_eval.verdicts.measurement import Scoring, limited, measure
from deconiep_lm_eval.verdicts.outcomes import item_metrics
from deconiep_lm_eval.verdicts.pages import write_page
from deconiep_lm_eval.verdicts.report_file import FORMAT_VERSION, KIND, REPORT, Report, read_report
from deconiep_lm_eval.verdicts.task_report import task_report
from deconiep_lm_eval.verdicts.verdict import overall

log = logging.getLogger(__name__)

_LIBRARIES = ("deconiep-lm-eval", "lm_eval", "transformers", "torch")


def audit(settings: AuditSettings) -> Report:
    """Audit a checkpoint on each task, write report.json, .md and .html, and return the first as a dict.

    Its `verdict` is "pass", "inflated" or "inconclusive". Finished work in `out` is reused, so a killed run
    goes on when it is repeated. Raises `DeconIEPError` on bad input.
    """
    if int(os.environ.get("WORLD_SIZE", "1")) > 1:
        raise DeconIEPError(
            "An audit runs in one process. For several devices, put parallelize=True in --model-args and "
            "--reference-args."
        )
    out = Path(settings.out).expanduser()
    resolved = with_reference(settings)
    _check_room(out, resolved)
    jobs = {name: task_job(resolved, name, out) for name in dict.fromkeys(task_names(settings))}
    scoring = Scoring(
        out / "scores", settings.limit, settings.metric, settings.confirm_run_unsafe_code, settings.refine_steps
    )
    scoring.scores.mkdir(parents=True, exist_ok=True)
    tasks = []
    for number, (name, job) in enumerate(jobs.items(), 1):
        log.info(f"Task {number} of {len(jobs)}: {name}, {len(job.pool)} items.")
        generator = Path(job.settings.out)
        found = task_report(measure(job, scoring), settings, len(jobs))
        tasks.append(
            {"task": name, "generator": f"generators/{generator.name}" if generator.exists() else None, **found}
        )

    first = next(iter(jobs.values()))
    report = {
        "format_version": FORMAT_VERSION,
        "kind": KIND,
        "verdict": overall(task["verdict"] for task in tasks),
        "tolerance": settings.tolerance,
        "limit": settings.limit,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": _command(dataclasses.replace(resolved, model=settings.model, model_args=settings.model_args)),
        "versions": {name: version(name) for name in _LIBRARIES},
        "checkpoint": _described(first.arguments),
        "reference": _described(first.reference_arguments),
        "tasks": tasks,
    }
    for page in ("report.md", "report.html"):
        write_page(out / page, report=report)
    write_json(out / REPORT, report)
    return report


def _check_room(out: Path, settings: AuditSettings) -> None:
    if out.is_file():
        raise DeconIEPError(f"{out} is a file. Give a folder as --out.")
    if (out / REPORT).exists() and not settings.overwrite:
        earlier = read_report(out)["checkpoint"]["arguments"]
        adapter = earlier.get("peft")
        if earlier["pretrained"] != settings.model or (adapter and f"peft={adapter}" not in settings.model_args):
            raise DeconIEPError(
                f"{out} holds the audit of {adapter or earlier['pretrained']}. "
                "Choose another --out, or pass --overwrite."
            )


def task_job(settings: AuditSettings, task: str, out: Path) -> Job:
    """Everything that can be refused is refused here, before any task is scored."""
    shared = {field.name: getattr(settings, field.name) for field in dataclasses.fields(FittingSettings)}
    shared.update(
        tasks=task, model=settings.model, reference=settings.reference, reference_args=settings.reference_args
    )
    job = limited(Job.of(TrainSettings(**shared)), settings.limit)
    if job.selection.names_a_split or "splits" in job.arguments | job.selection.metadata:
        raise DeconIEPError(f"An audit takes whole benchmarks and needs no splits. Name the one behind '{task}'.")
    if not job.pool:
        raise DeconIEPError(f"The task '{task}' has no items. Check its data.")
    for leaf in job.selection.benchmarks:
        usable, asked = item_metrics(leaf), (settings.metric or "").partition(",")[0]
        if asked and asked not in usable and not any(callable(m["metric"]) for m in leaf.config.metric_list or ()):
            raise DeconIEPError(
                f"{task} has no metric '{asked}', only {', '.join(usable)}.{did_you_mean(asked, usable)}"
            )
        if getattr(leaf, "UNSAFE_CODE", False) and not settings.confirm_run_unsafe_code:
            raise DeconIEPError(f"{task} runs the code that a model writes. Allow it with --confirm_run_unsafe_code.")
    # Named after all that decides it, so that a changed model or task never meets a stale generator.
    decisive = [
        *map(model_identity, (job.arguments, job.reference_arguments)),
        job.settings.affecting_result(),
        [question.content for question in questions_of(job, job.pool)],
    ]
    folder = out / "generators" / f"{file_name(Path(task).stem)}-{digest(decisive)[:8]}"
    return dataclasses.replace(job, settings=dataclasses.replace(job.settings, out=folder))


def _described(arguments: dict[str, Any]) -> dict[str, Any]:
    kept = without_secrets(arguments)
    return {
        "name": kept.get("peft") or kept["pretrained"],
        "arguments": kept,
        "revisions": hub_revisions(arguments),
        "identity": model_identity(arguments),
    }


def _command(settings: AuditSettings) -> str:
    words = ["deconiep", "audit"]
    for field in sorted(dataclasses.fields(settings), key=lambda field: field.name not in ("model", "reference")):
        if (value := getattr(settings, field.name)) != field.default and field.name != "overwrite":
            text = json.dumps(without_secrets(settings.task_metadata())) if field.name == "metadata" else str(value)
            flag = "--" + field.name.replace("_", "-")
            if isinstance(value, bool):
                words.append(flag if value else f"{flag}=false")
            elif text := without_secrets(text):
                words += [flag, text]
    return shlex.join(words)
