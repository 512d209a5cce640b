"""A case's readings and plain scores, made by the audit's own code, as numbers with no text."""

from pathlib import Path
from statistics import fmean
from typing import Any

import rivals
from cases import Case
from sources import task_folder
from tuning import answers_of, checkpoint_of, leaked_ids

from deconiep_lm_eval import AuditSettings
from deconiep_lm_eval.auditing.base_model import models_of
from deconiep_lm_eval.auditing.collect import collect
from deconiep_lm_eval.auditing.plan import AuditPlan, plan_audit
from deconiep_lm_eval.auditing.suite import PlannedTask
from deconiep_lm_eval.backends.item_scoring import once_each
from deconiep_lm_eval.harness.benchmark import Benchmark
from deconiep_lm_eval.harness.items import Item
from deconiep_lm_eval.runtime.progress import RunProgress
from deconiep_lm_eval.stats.item_scores import ItemScores, Observation
from deconiep_lm_eval.stats.likelihoods import ItemLikelihoods


def settings_of(case: Case, reference: str, work: Path) -> AuditSettings:
    return AuditSettings(
        model=checkpoint_of(case, work),
        reference=reference,
        tasks=f"case_{case.source}",
        include_path=str(task_folder(work, case.source)),
        out=work / "audits" / case.name,
        batch_size=32,
        overwrite=True,
    )


def plan_of(case: Case, settings: AuditSettings, is_also_reference: bool = False) -> AuditPlan:
    planned = [PlannedTask(case.name, settings)]
    return plan_audit(models_of(settings), planned, settings.out, is_also_reference=is_also_reference)


def _rounded(total: float) -> float:
    """To two places, or to two figures near 0, where a sure answer's margin lies."""
    return round(total, 2) if total < -1 else float(f"{total:.2g}")


def _numbers(reading: ItemLikelihoods) -> list[Any]:
    return [[[_rounded(each.total), each.tokens, _rounded(each.opening)] for each in part] for part in reading]


def _observations(scores: ItemScores) -> list[Observation]:
    return [*scores.items, *(item for controls in scores.controls for item in controls.items)]


def _by_reference(scores: ItemScores) -> dict[str, Any]:
    return {
        "own_base": scores.same_family,
        "readings": [_numbers(each.baseline) for each in _observations(scores)],
        "scores": [*scores.grades.reference],
    }


def _on_the_third_set(model: str, benchmark: Benchmark) -> float:
    items = [Item.of(task, doc) for task in benchmark.tasks for doc in task.dataset["third"]]
    return fmean(answer.score for answer in answers_of(model, benchmark, items))


def read(case: Case, work: Path) -> dict[str, Any]:
    """Each list has the items and then each set of controls. A case with a third set has no foreign reference."""
    references, found = {"own": case.base} if case.has_own_base else {}, dict[str, Any]()
    has_third = (task_folder(work, case.source) / f"{case.source}-third.jsonl").exists()
    for kind, name in (references | ({} if has_third else {"foreign": case.foreign})).items():
        settings = settings_of(case, name, work)
        plan = plan_of(case, settings, is_also_reference=True)  # A public model may be a reference too.
        (collected,) = collect(plan, RunProgress(1))
        found[kind] = _by_reference(scores := collected.scores)
    everything, benchmark = _observations(scores), plan.tasks[0].benchmark
    found |= {"third": _on_the_third_set(settings.model, benchmark)} if has_third else {}
    leaked, numbers = leaked_ids(case, benchmark.items), dict[str, int]()
    return found | {
        "leaked": [int(each.item.id in leaked) for each in once_each(collected.rows)],
        "controls": [(each.source, len(each.items), each.looks_alike) for each in scores.controls],
        "tasks": [each.task for each in everything],
        "answers": [[numbers.setdefault(answer, len(numbers)) for answer in each.answers] for each in everything],
        "right": [[*map(int, each.right)] if each.right else None for each in everything],
        "template": [_numbers(each.template) for each in everything],
        "checkpoint": [_numbers(each.checkpoint) for each in everything],
        "reordered": [
            each.reordered and [each.reordered.shift, [round(total, 2) for total in each.reordered.totals]]
            for each in everything
        ],
        "scores": [*scores.grades.plain, *(grade for each in scores.controls for grade in each.grades)],
        "rivals": rivals.statistics(collected, plan.checkpoint),
    }
