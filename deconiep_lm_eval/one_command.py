"""`lm_eval --model deconiep` with no generator: an audit of the run's own tasks, and then the harness's run."""

import json
import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

import deconiep_hook

from deconiep_lm_eval.auditing.audit import audit
from deconiep_lm_eval.auditing.base_model import adapter_on_its_base, traced
from deconiep_lm_eval.auditing.lineage import Cards
from deconiep_lm_eval.backends.arguments import HF_NAMES, TASK_ARGUMENTS, arguments_text, named_models, parsed_arguments
from deconiep_lm_eval.backends.identity import model_key
from deconiep_lm_eval.backends.processes import several_processes
from deconiep_lm_eval.config import NONE, AuditSettings
from deconiep_lm_eval.harness.benchmark import Benchmark
from deconiep_lm_eval.harness.patches import NAME_SUFFIX
from deconiep_lm_eval.harness.task_spec import TaskSpec
from deconiep_lm_eval.reports import pages
from deconiep_lm_eval.reports.result import AuditResult, TaskResult
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.runtime.storage import shared_cache

log = logging.getLogger(__name__)

UNCORRECTED_SUFFIX = "-uncorrected"
# Model arguments that are the audit's flags.
_FOR_BOTH = ("refine_steps", "engine")
_FOR_THE_AUDIT = ("reference", "reference_args", "controls", "tolerance", "trust_reference", *_FOR_BOTH)
_AS_THEY_ARE = ("num_fewshot", "fewshot_as_multiturn", "system_instruction", "limit", "device", "batch_size")
# Batching can flip an answer that is nearly tied.
_SAME_SCORE = 0.01


def evaluate(simple_evaluate: Callable[..., Any], run: dict[str, Any]) -> Any:
    """Call the harness with these arguments, and with δ on each task whose clean score δ gave."""
    typed = run["model_args"] or {}
    arguments = parsed_arguments(typed) if isinstance(typed, str) else dict(typed)
    settings = _audit_settings(run, arguments)
    report = audit(settings)
    leaves = {task.task: _leaves(settings, task.task) for task in report.tasks}
    by_delta = [task for task in report.tasks if task.clean.method == "delta"]
    generators = {leaf: str(settings.out / str(task.generator)) for task in by_delta for leaf in leaves[task.task]}
    results = simple_evaluate(
        **run | {"model_args": _as_audited(arguments, settings, report) | {"generator": generators}}
    )
    figures = {task.task: _figure(results, task, leaves[task.task]) for task in report.tasks}
    results["config"]["model_args"] = run["model_args"]
    results["config"]["deconiep"] |= (outcome := _outcome(report, figures, settings.out))
    if (tracker := run["evaluation_tracker"]) and not outcome["is_clean"]:
        names = tracker.general_config_tracker
        names.model_name += UNCORRECTED_SUFFIX
        names.model_name_sanitized += UNCORRECTED_SUFFIX
    return results


def _leaves(settings: AuditSettings, name: str) -> list[str]:
    """The harness's names for the tasks behind a task, a group or a tag."""
    return [task.config.task for task in Benchmark.of(TaskSpec.of(replace(settings, tasks=name))).tasks]


def _as_audited(arguments: Mapping[str, Any], settings: AuditSettings, report: AuditResult) -> dict[str, Any]:
    """The model arguments that load both models as the audit did. The report's hold no token."""
    loaded = report.checkpoint.arguments
    given = {name: value for name, value in arguments.items() if name not in _FOR_THE_AUDIT or name in _FOR_BOTH}
    given |= {name: loaded[name] for name in ("pretrained", "peft", "dtype") if name in loaded}
    if report.reference:
        of_reference = report.reference.arguments | parsed_arguments(settings.reference_args)
        given |= {"reference": of_reference.pop("pretrained"), "reference_args": of_reference}
    return given


def _figure(results: Mapping[str, Any], task: TaskResult, leaves: Sequence[str]) -> float | None:
    """The harness's score on the audited metric. A tag has none of its own, so its tasks' are averaged by item."""
    own, *of_leaves = (results["results"].get(name, {}).get(task.metric) for name in (task.task, *leaves))
    if own is not None or None in of_leaves:
        return own
    return fmean(of_leaves, [results["n-samples"][leaf]["effective"] for leaf in leaves])


def _audit_settings(run: Mapping[str, Any], arguments: Mapping[str, Any]) -> AuditSettings:
    _check(run, arguments)
    manager, tasks = run["task_manager"], run["tasks"]
    folders = getattr(manager, "include_path", None) or []
    folders = [str(each) for each in (folders if isinstance(folders, list | tuple) else [folders])]
    if len(folders := [each for each in folders if each != deconiep_hook.task_folder()]) > 1:
        raise DeconIEPError("With no generator=, --model deconiep takes one include path. Put the tasks in one folder.")
    metadata = (manager.metadata if manager else {**arguments, **(run["metadata"] or {})}) or {}
    metadata = {key: value for key, value in metadata.items() if key not in arguments or key in TASK_ARGUMENTS}
    flags = {name: run[name] for name in (*_AS_THEY_ARE, "confirm_run_unsafe_code") if run[name] is not None}
    flags |= {name: arguments[name] for name in _FOR_THE_AUDIT if name in arguments}
    # The harness reads the word "none" as None.
    flags |= {name: NONE for name in ("reference", "controls") if flags.get(name, "") is None}
    of_reference, generation = flags.pop("reference_args", ""), run["gen_kwargs"] or None
    of_model = {name: value for name, value in arguments.items() if name not in ("pretrained", *_FOR_THE_AUDIT)}
    settings = AuditSettings(
        model=str(arguments["pretrained"]),
        model_args=arguments_text(of_model),
        reference_args=of_reference.replace(";", ",")
        if isinstance(of_reference, str)
        else arguments_text(of_reference),
        tasks=tasks if isinstance(tasks, str) else ",".join(tasks),
        include_path=next(iter(folders), None),
        metadata=json.dumps(metadata) if metadata else None,
        gen_kwargs=json.dumps(generation) if isinstance(generation, Mapping) else generation,
        apply_chat_template=run["apply_chat_template"],
        out=Path(),
        overwrite=True,
        **flags,
    )
    checkpoint, reference = named_models(settings)
    checkpoint = adapter_on_its_base(checkpoint)
    if not (reference.source or traced(checkpoint, reference, Cards()).root):
        log.warning(f"No base was found for '{settings.model}', so there is no reference. Name one with reference=.")
        settings = replace(settings, reference=NONE)
    key = digest([model_key(checkpoint.options | {"pretrained": checkpoint.source}), settings.affecting_result()])
    return replace(settings, out=shared_cache() / "audits" / key)


def _check(run: Mapping[str, Any], arguments: Mapping[str, Any]) -> None:
    """Refuse a run that an audit could not repeat."""
    if not isinstance(arguments.get("pretrained"), str | Path):
        raise DeconIEPError("--model deconiep needs --model_args pretrained=MODEL, with a Hub id or a folder.")
    refused = {
        "a task that is given as a file or an object. Name it, with --include_path": not all(
            isinstance(task, str) for task in run["tasks"] or ()
        ),
        "--samples. Use --limit": run["samples"],
        "--predict_only, since a verdict needs grades. Drop it": run["predict_only"],
        "a named chat template. Give --apply_chat_template alone": isinstance(run["apply_chat_template"], str),
        "that engine. Run `deconiep audit` on it": str(arguments.get("engine", "hf")) not in (*HF_NAMES, "vllm"),
        "a model argument that is a dict or a list. Run `deconiep train`, and give generator=": any(
            isinstance(value, Mapping | list) for name, value in arguments.items() if name != "reference_args"
        ),
        "zeta=, which is a generator's. Drop it": "zeta" in arguments,
        "several processes. Use parallelize=True": several_processes(),
    }
    if problem := next((what for what, is_given in refused.items() if is_given), None):
        raise DeconIEPError(f"With no generator=, --model deconiep cannot take {problem}.")


def _outcome(report: AuditResult, figures: Mapping[str, float | None], out: Path) -> dict[str, Any]:
    """What the results file holds of the audit, with the text that the command ends on."""

    def is_clean(task: TaskResult) -> bool:
        figure, score = figures[task.task], task.clean.value
        if figure is None or score is None or task.clean.method == "estimate":
            return False
        return bool(abs(figure - score) <= _SAME_SCORE)

    keys = {"verdict", "reason", "remedy", "metric", "items", "plain", "clean"}
    tasks = {task.task: task.model_dump(include=keys) | {"is_clean": is_clean(task)} for task in report.tasks}
    lines = []
    for task in report.tasks:
        lines += [
            f"{task.task} ({pages.settings_text(task)}, {task.items} items): {task.verdict}",
            f"  clean  {pages.clean_text(task)}",
            f"  plain  {pages.interval_text(task.plain)}",
            f"  {pages.reason_text(task)}",
        ]
    if unclean := [name for name, task in tasks.items() if not task["is_clean"]]:
        lines.append(
            f"The table's figure for {', '.join(unclean)} is not a clean score, so any results are filed under "
            f"<model>{NAME_SUFFIX}{UNCORRECTED_SUFFIX}."
        )
    summary = "\n".join([*lines, f"The evidence is in {out / 'report.html'}."])
    return {"verdict": report.verdict, "is_clean": not unclean, "tasks": tasks, "summary": summary}
