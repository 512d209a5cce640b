"""The `collect` step: both models' plain log-likelihoods, answers and grades on every task."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from deconiep_lm_eval.auditing.logged_answers import adopt_logged
from deconiep_lm_eval.auditing.plan import AuditPlan, AuditTask
from deconiep_lm_eval.auditing.training_data import TrainingData
from deconiep_lm_eval.auditing.workload import expect_scoring
from deconiep_lm_eval.backends import item_scoring
from deconiep_lm_eval.backends.item_scoring import ModelScores, ScoredItem, in_scoring_order, score_with
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.backends.weight_change import differ_by_noise
from deconiep_lm_eval.decontamination.graded_rows import GradedAnswer, GradedRows, graded_answers
from deconiep_lm_eval.harness.grading import Responses, item_metrics
from deconiep_lm_eval.runtime.progress import RunProgress
from deconiep_lm_eval.stats.item_scores import Grades, ItemScores


class Copies(NamedTuple):
    """The rows of each distinct item, and each row's share of the score."""

    rows: list[list[int]]
    weights: np.ndarray

    def by_row(self, values: np.ndarray) -> np.ndarray:
        """Each row's value, from that of each distinct item."""
        return np.repeat(values, [*map(len, self.rows)])[np.argsort(np.concatenate(self.rows))]

    def summed(self, values: Sequence[float] | float) -> np.ndarray:
        """Σ weight × value over the rows of each distinct item."""
        starts = np.cumsum([0, *map(len, self.rows[:-1])])
        return np.add.reduceat((self.weights * values)[np.concatenate(self.rows)], starts)

    def mean_scores(self, answers: Sequence[GradedAnswer] | None) -> np.ndarray:
        """Each distinct item's score, which is 0 with no answers."""
        return self.summed([answer.score for answer in answers] if answers else 0) / self.summed(1)


@dataclass(frozen=True)
class Collected:
    """One task's `scores`, which are all that `test` takes, and each row of the benchmark that they come from."""

    scores: ItemScores
    metric: str
    rows: list[ScoredItem]
    copies: Copies
    responses: list[Responses]
    plain: list[GradedAnswer]
    reference: list[GradedAnswer] | None
    reused_generations: int
    controls: dict[str, GradedRows]
    """By their source."""
    data: TrainingData | None = None

    @property
    def graded(self) -> GradedRows:
        return GradedRows(self.rows, self.responses, self.metric, self.plain)

    def joined_to(self, data: TrainingData) -> "Collected":
        exposure = data.exposure([[self.rows[at].item.id for at in rows] for rows in self.copies.rows])
        return replace(self, scores=replace(self.scores, exposure=exposure), data=data)


def collect(plan: AuditPlan, progress: RunProgress, data: TrainingData | None = None) -> list[Collected]:
    """Score every task. Each model does all of them while it is loaded."""
    for task in plan.tasks:
        expect_scoring(task, plan.models, progress)
    reused = [adopt_logged(task.logged, task.texts.items, plan.checkpoint) for task in plan.in_turn(progress)]
    scores: dict[Model | None, dict[str, ModelScores]] = defaultdict(dict)
    for model in in_scoring_order([task.texts for task in plan.tasks], plan.checkpoint, plan.reference):
        for task in plan.in_turn(progress):
            scores[model][task.name] = score_with(model, task.texts, task.texts.answered_by(model))
    progress.expect_no_more()
    same_family = plan.checkpoint.is_of_the_family_of(plan.reference)
    is_copy = same_family and differ_by_noise(*(model.arguments for model in plan.models))
    mine, its = scores[plan.checkpoint], scores[plan.reference]
    collected = [
        _graded(task, mine[task.name], its.get(task.name), same_family, is_copy, count)
        for task, count in zip(plan.in_turn(progress), reused, strict=True)
    ]
    return [each.joined_to(data) for each in collected] if data else collected


def _graded(
    task: AuditTask,
    checkpoint: ModelScores,
    reference: ModelScores | None,
    same_family: bool,
    is_copy: bool,
    reused: int,
) -> Collected:
    benchmark, questions = task.benchmark, task.texts.items
    rows, controls = item_scoring.joined(task.texts, checkpoint, reference)
    _, responses, metric, plain = GradedRows.of(rows, checkpoint, benchmark.spec.metric or benchmark.default_metric())
    by_reference = reference and graded_answers(questions, [reference.responses[row.item] for row in rows], metric)[1]
    copies = Copies(item_scoring.copies_in(rows), benchmark.weights(metric))
    sets = list(item_scoring.control_sets(task.controls, controls))
    graded = {each.source: _graded_controls(task, its_rows, checkpoint, metric) for each, its_rows in sets}
    scores = ItemScores(
        items=[rows[first].observation for first, *_ in copies.rows],
        grades=Grades(copies.mean_scores(plain), copies.mean_scores(by_reference), copies.summed(1)),
        controls=[replace(each, grades=np.array([a.score for a in graded[each.source].plain])) for each, _ in sets],
        same_family=same_family,
        is_noised_copy=is_copy,
    )
    return Collected(scores, metric, rows, copies, responses, plain, by_reference, reused, graded)


def _graded_controls(task: AuditTask, controls: list[ScoredItem], model: ModelScores, metric: str) -> GradedRows:
    """Those of another task have other filters, and may lack the metric."""
    source, name = controls[0].item.task, metric.partition(",")[0]
    wanted = metric if source in task.benchmark.tasks else name if name in item_metrics(source) else None
    return GradedRows.of(controls, model, wanted)
