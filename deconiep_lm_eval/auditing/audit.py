"""`deconiep audit`: from a checkpoint and tasks to a verdict and its reports."""

import dataclasses
import logging
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

from deconiep_lm_eval.auditing.audit_folder import audit_folder
from deconiep_lm_eval.auditing.base_model import with_reference
from deconiep_lm_eval.auditing.measurement import corrected, draft_targets, measure, read_in_turns
from deconiep_lm_eval.auditing.pages import write_page
from deconiep_lm_eval.auditing.report_file import FORMAT_VERSION, KIND, REPORT, Report
from deconiep_lm_eval.auditing.task_report import task_report
from deconiep_lm_eval.auditing.verdict import overall
from deconiep_lm_eval.credentials import without_secrets
from deconiep_lm_eval.detection.gate import Gate
from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.evaluation.benchmark import Benchmark
from deconiep_lm_eval.evaluation.controls import controls_for, controls_of_each
from deconiep_lm_eval.evaluation.grading import check_gradable, check_metric
from deconiep_lm_eval.harness.catalogue import task_names
from deconiep_lm_eval.keys import digest
from deconiep_lm_eval.models.arguments import several_processes
from deconiep_lm_eval.models.engines import checkpoint_of, reference_of
from deconiep_lm_eval.models.identity import hub_revisions, model_key
from deconiep_lm_eval.models.model import Model
from deconiep_lm_eval.settings import AuditSettings
from deconiep_lm_eval.shell import command_line
from deconiep_lm_eval.storage import file_name, write_json

log = logging.getLogger(__name__)

_LIBRARIES = ("deconiep-lm-eval", "lm_eval", "transformers", "torch")


def audit(settings: AuditSettings) -> Report:
    """Audit a checkpoint on each task, write report.json, .md and .html, and return the first as a dict.

    Its `verdict` is "pass", "inflated" or "inconclusive". Finished work in `out` is reused, so a killed run
    goes on when it is repeated. Raises `DeconIEPError` on bad input.
    """
    with audit_folder(settings) as out:
        return _audit_into(out, settings)


def _audit_into(out: Path, settings: AuditSettings) -> Report:
    if several_processes():
        raise DeconIEPError(
            "An audit runs in one process. For several devices, use --engine vllm, or put parallelize=True in "
            "--model-args and --reference-args."
        )
    resolved = with_reference(settings)
    checkpoint = checkpoint_of(resolved, out / "scores")
    reference = reference_of(resolved, checkpoint) if resolved.has_reference else None
    models = [model for model in (checkpoint, reference) if model]
    each_task = settings_of_each_task(resolved)
    benchmarks = [checked_benchmark(own, *models) for own in each_task]
    each_controls = [controls_for(*pair, checkpoint) for pair in zip(benchmarks, each_task, strict=True)]
    for number, (own, benchmark, controls) in enumerate(zip(each_task, benchmarks, each_controls, strict=True), 1):
        log.info(
            f"Task {number} of {len(each_task)}: {own.tasks}, {len(benchmark.items)} items and "
            f"{len(controls.questions) or 'no'} controls."
        )
    if reference:
        read_in_turns(list(zip(benchmarks, each_controls, strict=True)), checkpoint, reference, settings.seed)
    measurements = [
        measure(benchmark, controls, checkpoint, reference, own, len(each_task))
        for own, benchmark, controls in zip(each_task, benchmarks, each_controls, strict=True)
    ]
    for measured in measurements:
        if reference and checkpoint.engine.white_box:
            draft_targets(measured, reference)
    tasks = []
    for own, benchmark, measured in zip(each_task, benchmarks, measurements, strict=True):
        generator = None
        if reference:
            generator = generator_folder(own, benchmark, measured.gate, *models)
            measured = corrected(measured, benchmark, checkpoint, reference, own, out / generator)
        saved = generator if generator and (out / generator).exists() else None
        tasks.append({"task": own.tasks, "generator": saved, **task_report(measured, settings)})
    for model in models:
        model.engine.unload()
    report = {
        "format_version": FORMAT_VERSION,
        "kind": KIND,
        "verdict": overall(task["verdict"] for task in tasks),
        "tolerance": settings.tolerance,
        "fail_on": settings.fail_on,
        "limit": settings.limit,
        "created": datetime.now(UTC).isoformat(timespec="seconds"),
        "command": _command(dataclasses.replace(resolved, model=settings.model, model_args=settings.model_args)),
        "versions": {name: version(name) for name in _LIBRARIES},
        "checkpoint": _described(checkpoint.arguments),
        "reference": _described(reference.arguments) if reference else None,
        "tasks": tasks,
    }
    for page in ("report.md", "report.html"):
        write_page(out / page, report=report)
    write_json(out / REPORT, report)
    return report


def settings_of_each_task(settings: AuditSettings) -> list[AuditSettings]:
    controls = dict(zip(task_names(settings), controls_of_each(settings), strict=True))
    return [dataclasses.replace(settings, tasks=name, controls=own) for name, own in controls.items()]


def checked_benchmark(settings: AuditSettings, checkpoint: Model, *others: Model) -> Benchmark:
    """Everything that can be refused is refused here, before any weights load."""
    benchmark = Benchmark.of(settings, checkpoint, settings.limit)
    if benchmark.selection.names_a_split or "splits" in checkpoint.arguments | benchmark.selection.metadata:
        raise DeconIEPError(
            f"An audit takes whole benchmarks and needs no splits. Name the one behind '{settings.tasks}'."
        )
    if not benchmark.items:
        raise DeconIEPError(f"The task '{settings.tasks}' has no items. Check its data.")
    check_gradable(benchmark.tasks, settings.confirm_run_unsafe_code, settings.metric)
    samples = list({question.item.task_name: question for question in benchmark.all_questions}.values())
    for question in samples:
        if getattr(question.item.task, "MULTIMODAL", False):
            raise DeconIEPError(f"{question.item.task_name} shows images or sound, and an audit reads text alone.")
        for model in (checkpoint, *others):
            model.engine.check(question.requests[0])
    check_metric(samples, settings.metric or benchmark.default_metric())
    return benchmark


def generator_folder(settings: AuditSettings, benchmark: Benchmark, gate: Gate, *models: Model) -> str:
    """Named after all that decides it, so that a changed model or task never meets a stale generator."""
    training = settings.for_training(settings.out).affecting_result()
    key = digest([[model_key(model.arguments) for model in models], training, benchmark.key, gate.record()])
    return f"generators/{file_name(Path(settings.tasks).stem)}-{key[:8]}"


def _described(arguments: dict[str, Any]) -> dict[str, Any]:
    kept = without_secrets(arguments)
    return {
        "name": kept.get("peft") or kept["pretrained"],
        "arguments": kept,
        "revisions": hub_revisions(arguments),
        "identity": model_key(arguments),
    }


def _command(settings: AuditSettings) -> str:
    fields = sorted(dataclasses.fields(settings), key=lambda field: field.name not in ("model", "reference"))
    given = vars(settings) | {"metadata": settings.task_metadata(), "overwrite": False}
    changed = {
        field.name.replace("_", "-"): given[field.name] for field in fields if given[field.name] != field.default
    }
    return command_line("deconiep audit", changed)
