"""A case's readings and plain scores, made by the audit's own code, as numbers with no text."""

from pathlib import Path
from typing import Any

import rivals
from cases import Case
from sources import task_folder
from tuning import checkpoint_of, leaked_items

from deconiep_lm_eval import AuditSettings
from deconiep_lm_eval.auditing.base_model import models_of
from deconiep_lm_eval.auditing.collect import collect
from deconiep_lm_eval.auditing.plan import plan_audit
from deconiep_lm_eval.auditing.suite import PlannedTask
from deconiep_lm_eval.backends.item_scoring import once_each
from deconiep_lm_eval.runtime.progress import RunProgress
from deconiep_lm_eval.stats.item_scores import ItemScores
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


def _numbers(reading: ItemLikelihoods) -> list[Any]:
    return [[[round(each.total, 2), each.tokens, round(each.opening, 1)] for each in part] for part in reading]


def _by_reference(scores: ItemScores) -> dict[str, Any]:
    return {
        "own_base": scores.own_base,
        "readings": [_numbers(each.baseline) for each in [*scores.items, *scores.controls]],
        "scores": [*scores.grades.reference, *scores.control_grades.reference],
    }


def read(case: Case, work: Path) -> dict[str, Any]:
    """Each list has the items and then the controls."""
    references, found = {"own": case.base} if case.has_own_base else {}, {}
    for kind, name in (references | {"foreign": case.foreign}).items():
        settings = settings_of(case, name, work)
        # A public model may be a reference too.
        plan = plan_audit(models_of(settings), [PlannedTask(case.name, settings)], settings.out, is_also_reference=True)
        (collected,) = collect(plan, RunProgress(1))
        found[kind] = _by_reference(scores := collected.scores)
    everything, benchmark = [*scores.items, *scores.controls], plan.tasks[0].benchmark
    leaked = {item.id for item in leaked_items(case, benchmark.items)}
    numbers: dict[str, int] = {}
    rows = once_each(collected.rows)
    return found | {
        "leaked": [int(each.item.id in leaked) for each in rows],
        "tasks": [each.task for each in everything],
        "answers": [[numbers.setdefault(answer, len(numbers)) for answer in each.answers] for each in everything],
        "right": [[*map(int, each.right)] if each.right else None for each in everything],
        "in_question": [int(each.answer_in_question) for each in everything],
        "template": [_numbers(each.template) for each in everything],
        "checkpoint": [_numbers(each.checkpoint) for each in everything],
        "reordered": [
            each.reordered and [each.reordered.shift, [round(total, 2) for total in each.reordered.totals]]
            for each in everything
        ],
        "scores": [*scores.grades.plain, *scores.control_grades.plain],
        "rivals": rivals.statistics(collected, plan.checkpoint),
    }
