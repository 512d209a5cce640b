"""A case's readings and plain scores, made by the audit's own code, as numbers with no text."""

from pathlib import Path
from typing import Any

import rivals
from cases import Case
from sources import task_folder
from tuning import checkpoint_of, leaked_items

from deconiep_lm_eval import AuditSettings
from deconiep_lm_eval.auditing.measurement import Measurement, measure
from deconiep_lm_eval.backends import engines
from deconiep_lm_eval.harness.benchmark import Benchmark
from deconiep_lm_eval.harness.controls import controls_for
from deconiep_lm_eval.runtime.storage import shared_cache
from deconiep_lm_eval.stats.item_likelihoods import ItemLikelihoods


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


def _by_reference(measured: Measurement) -> dict[str, Any]:
    tests = measured.tests
    return {
        "own_base": tests.own_base,
        "readings": [_numbers(each.baseline) for each in [*tests.items, *tests.controls]],
        "scores": [*measured.assessed().scores.reference, *measured.control_scores.reference],
    }


def read(case: Case, work: Path) -> dict[str, Any]:
    """Each list has the items and then the controls."""
    references, found = {"own": case.base} if case.has_own_base else {}, {}
    settings = settings_of(case, case.foreign, work)
    checkpoint = engines.checkpoint_of(settings, shared_cache())  # A public model may be a reference too.
    benchmark = Benchmark.of(settings, checkpoint)
    controls = controls_for(benchmark, settings, checkpoint)
    for kind, name in (references | {"foreign": case.foreign}).items():
        settings = settings_of(case, name, work)
        measured = measure(benchmark, controls, checkpoint, engines.reference_of(settings, checkpoint), settings)
        found[kind] = _by_reference(measured)
    everything, scores = [*measured.tests.items, *measured.tests.controls], measured.assessed().scores
    leaked = {item.id for item in leaked_items(case, benchmark.items)}
    numbers: dict[str, int] = {}
    rows = [measured.surveyed[copies[0]] for copies in measured.copies]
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
        "scores": [*scores.plain, *measured.control_scores.plain],
        "rivals": rivals.statistics(measured, checkpoint),
    }
