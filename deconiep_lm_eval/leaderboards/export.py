"""`deconiep export`: reports in the formats that leaderboards read.

Each reader keys a score on a task's name, so ours always has a name of its own.
"""

import re
from collections.abc import Callable
from datetime import datetime
from hashlib import sha256
from pathlib import Path
from typing import Any
from uuid import UUID

import yaml
from huggingface_hub import EvalResult, EvalResultEntry, ModelCardData, eval_result_entries_to_yaml

from deconiep_lm_eval.config import NONE, ExportSettings
from deconiep_lm_eval.harness.files.tables import is_table
from deconiep_lm_eval.reports.pages import coverage_text
from deconiep_lm_eval.reports.report_file import Report, clean_score_name, read_report
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.storage import file_name, json_text, write_text

# For each kind of clean score: the ending of its names, and what it is called.
_NAMES = {"decontaminated": ("deconiep", "decontaminated"), "estimated_clean": ("estimated_clean", "estimated clean")}
_EVERY_EVAL_EVER = "0.3.0"
_RESERVED = re.compile(r"|data|(?i:unknown|(con|prn|aux|nul|com\d|lpt\d)(\..*)?)")

Task = dict[str, Any]
Files = dict[str, str]


def export(settings: ExportSettings) -> list[Path]:
    """Write each report's decontaminated or estimated clean scores under `out`, and return the files.

    Raises `DeconIEPError`, before it writes any, if a report is damaged or a file would be replaced.
    """
    files: dict[Path, str] = {}
    for report in map(_with_names, map(read_report, settings.reports)):
        for name in _FORMATS if settings.format == "all" else [settings.format]:
            for relative, text in _FORMATS[name](report).items():
                if files.setdefault(path := Path(settings.out) / name / relative, text) != text:
                    raise DeconIEPError(f"Two reports would both be written to {path}. Export them to two folders.")
    for path, text in files.items():
        if path.exists() and not settings.overwrite and path.read_bytes() != text.encode():
            raise DeconIEPError(f"{path} already exists. Choose another --out, or pass --overwrite.")
    if not files:
        raise DeconIEPError("Nothing to export: eval-results takes only tasks whose dataset is on the Hub.")
    for path, text in files.items():
        write_text(path, text)
    return list(files)


def _with_names(report: Report) -> Report:
    """A file goes by its stem, unless another task does too."""
    given = [task["task"] for task in report["tasks"]]
    short = [file_name(Path(name).stem if is_table(name) else name) for name in given]
    for task, name in zip(report["tasks"], short, strict=True):
        (task["suffix"], task["label"]), task["score"] = _NAMES[clean_score_name(task)], task[clean_score_name(task)]
        task["name"] = f"{name if short.count(name) == 1 else file_name(task['task'])}_{task['suffix']}"
    return report


def _folder(report: Report) -> str:
    """Nothing is left of the name `.`, and an empty one would make the path absolute."""
    return file_name(report["checkpoint"]["name"]) or "model"


def _metric(task: Task) -> str:
    return f"{task['metric'].partition(',')[0]}_{task['suffix']}"


def _standing(report: Report, task: Task) -> dict[str, str]:
    return {"verdict": task["verdict"], "reference": report["reference"]["name"] if report["reference"] else NONE}


def _mark(task: Task) -> str:
    """For the name that a reader shows beside the score."""
    return " (inconclusive)" * (task["verdict"] == "inconclusive")


def _note(report: Report, task: Task) -> str:
    made = f"An estimate of the clean score, made with no δ (reference: {_standing(report, task)['reference']})"
    if task["decontaminated"]:
        made = f"Decontaminated by DeconIEP against {report['reference']['name']}"
    coverage = f" {coverage_text(task)}" if "looked_for" in task else ""
    return (
        f"{made}; not the plain score, which is {task['plain']['value']:.4f}. {task['items']} items; verdict: "
        f"{task['verdict']}.{coverage}"
    )


def _samples(report: Report, task: Task) -> dict[str, int]:
    """Under a limit, a report of format 1 does not say how many items there were."""
    original = task["dataset"].get("items", task["items"] if report["limit"] is None else None)
    return ({} if original is None else {"original": original}) | {"effective": task["items"]}


def _harness(report: Report) -> Files:
    source, tasks = report["tasks"][0]["suffix"], {task["name"]: task for task in report["tasks"]}
    model = f"{report['checkpoint']['name']}-{source}"
    created = datetime.fromisoformat(report["created"])

    def scores(name: str, task: Task) -> dict[str, Any]:
        value, (metric, _, chosen_filter) = task["score"]["value"], task["metric"].partition(",")
        error = (value * (1 - value) / max(1, task["items"] - 1)) ** 0.5
        figures = {task["metric"]: value, f"{metric}_stderr,{chosen_filter}": error}
        return {"name": name, "alias": name + _mark(task), "sample_len": task["items"], **figures}

    arguments = report["checkpoint"]["arguments"] | {"pretrained": model}  # Some readers take the name from here.
    record = {
        "results": {name: scores(name, task) for name, task in tasks.items()},
        "group_subtasks": {},
        "configs": {
            name: {"task": name, "metadata": {"note": _note(report, task), **_standing(report, task)}}
            for name, task in tasks.items()
        },
        "versions": dict.fromkeys(tasks, 1),
        "n-shot": {name: task["dataset"]["num_fewshot"] for name, task in tasks.items()},
        "higher_is_better": {name: {task["metric"].partition(",")[0]: True} for name, task in tasks.items()},
        "n-samples": {name: _samples(report, task) for name, task in tasks.items()},
        "config": {"model": source, "model_args": arguments, "limit": report["limit"]},
        "date": created.timestamp(),
        "lm_eval_version": report["versions"]["lm_eval"],
        "model_source": source,
        "model_name": model,
        "model_name_sanitized": file_name(model),
    }
    return {f"{file_name(model)}/results_{created:%Y-%m-%dT%H-%M-%S.%f}.json": json_text(record)}


def _model_index(report: Report) -> Files:
    results = [
        EvalResult(
            task_type="text-generation",
            dataset_type=task["dataset"]["path"] or "custom",
            dataset_name=f"{task['name']} ({task['label']})",
            dataset_config=task["name"],
            dataset_split=task["dataset"]["split"],
            dataset_args={
                "num_few_shot": task["dataset"]["num_fewshot"],
                "items": task["items"],
                **_standing(report, task),
            },
            metric_type=_metric(task),
            metric_name=f"{task['metric']}, {task['label']}{' by DeconIEP' * bool(task['decontaminated'])}"
            + _mark(task),
            metric_value=task["score"]["value"],
        )
        for task in report["tasks"]
    ]
    card = ModelCardData(model_name=report["checkpoint"]["name"], eval_results=results)
    return {f"{_folder(report)}/model-index.md": f"---\n{card.to_yaml()}\n---\n"}


def _eval_results(report: Report) -> Files:
    files = {}
    for task in report["tasks"]:
        if dataset := task["dataset"]["path"]:
            value, note = task["score"]["value"], _note(report, task)
            entry = EvalResultEntry(dataset, task["name"], value, date=report["created"], notes=note)
            path = f"{_folder(report)}/.eval_results/{task['name']}.yaml"
            files[path] = yaml.safe_dump(eval_result_entries_to_yaml([entry]), sort_keys=False)
    return files


def _datastore_name(name: str) -> str:
    """Every Eval Ever refuses a few names as folders."""
    part = file_name(name)
    return f"_{part}" if _RESERVED.fullmatch(part) else part


def _datastore_id(checkpoint: dict[str, Any]) -> str:
    """As developer/model. Only a Hub id names its developer."""
    on_hub = ("peft" if checkpoint["arguments"].get("peft") else "pretrained") in checkpoint["revisions"]
    developer, _, model = checkpoint["name"].replace("\\", "/").rstrip("/").rpartition("/")
    return f"{_datastore_name((on_hub and developer) or 'unspecified')}/{_datastore_name(model)}"


def _every_eval_ever(report: Report) -> Files:
    model, moment = report["checkpoint"]["name"], str(datetime.fromisoformat(report["created"]).timestamp())
    files, model_id = {}, _datastore_id(report["checkpoint"])
    for task in report["tasks"]:
        score, dataset = task["score"], task["dataset"]["path"]
        source = {"source_type": "hf_dataset", "hf_repo": dataset} if dataset else {"source_type": "other"}
        method = "Wilson" if task["decontaminated"] else "Wilson, widened by the inflation's"
        interval = {"lower": score["low"], "upper": score["high"], "confidence_level": 0.95, "method": method}
        metric = {
            "metric_id": _metric(task),
            "metric_name": _metric(task) + _mark(task),
            "evaluation_description": _note(report, task),
        }
        scale = {"lower_is_better": False, "score_type": "continuous", "min_score": 0, "max_score": 1}
        uncertainty = {"confidence_interval": interval, "num_samples": task["items"]}
        result = {
            "evaluation_name": task["name"],
            "source_data": {"dataset_name": task["name"], **source},
            "metric_config": metric | scale,
            "score_details": {"score": score["value"], "uncertainty": uncertainty, "details": _standing(report, task)},
        }
        unknown = dict.fromkeys(("deployment_type", "model_availability"), "unknown")
        record = {
            "schema_version": _EVERY_EVAL_EVER,
            "evaluation_id": f"{task['name']}/{model}/{moment}",
            "retrieved_timestamp": moment,
            "source_metadata": {
                "source_type": "evaluation_run",
                "source_organization_name": "unknown",
                "evaluator_relationship": "other",
            },
            "eval_library": {"name": "deconiep-lm-eval", "version": report["versions"]["deconiep-lm-eval"]},
            "model_info": {"name": model, "id": model_id, "additional_details": unknown},
            "evaluation_results": [result],
        }
        # Not a random one, so that a second export finds the first's file.
        name = UUID(bytes=sha256(str(record["evaluation_id"]).encode()).digest()[:16], version=4)
        files[f"data/{_datastore_name(task['name'])}/{model_id}/{name}.json"] = json_text(record)
    return files


_FORMATS: dict[str, Callable[[Report], Files]] = {
    "harness": _harness,
    "model-index": _model_index,
    "eval-results": _eval_results,
    "every-eval-ever": _every_eval_ever,
}
