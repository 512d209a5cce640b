"""Both models and all tasks of one audit, in the order that loads their weights least often."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from deconiep_lm_eval.auditing.flagged_items import flagged_rows
from deconiep_lm_eval.auditing.logged_answers import adopt_logged
from deconiep_lm_eval.auditing.measurement import Measurement, corrected, draft_targets, measure, templates_for
from deconiep_lm_eval.auditing.suite import PlannedTask, blamed_on
from deconiep_lm_eval.auditing.task_report import task_report
from deconiep_lm_eval.auditing.workload import Workload, workload
from deconiep_lm_eval.backends.arguments import several_processes
from deconiep_lm_eval.backends.engine import DRAFT_TOKENS
from deconiep_lm_eval.backends.engines import checkpoint_of, reference_of
from deconiep_lm_eval.backends.identity import model_key
from deconiep_lm_eval.backends.item_scoring import Asked, read_ahead
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.config import AuditSettings
from deconiep_lm_eval.decontamination.gated import CORRECTING
from deconiep_lm_eval.decontamination.training.fitting import TRAINING
from deconiep_lm_eval.decontamination.training.gated import most_examples
from deconiep_lm_eval.harness.benchmark import Benchmark
from deconiep_lm_eval.harness.controls import Controls, controls_for
from deconiep_lm_eval.harness.grading import check_gradable, check_metric
from deconiep_lm_eval.harness.items import Question
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.runtime.progress import RunProgress
from deconiep_lm_eval.runtime.storage import file_name, shared_cache
from deconiep_lm_eval.stats.gate import Gate

# For the time left alone. These are in tokens read: a token that is written, and an item that is corrected or taught.
_WRITTEN, _WITH_GRADIENTS = 4, 3
_ITEMS_COUNTED = 16


@dataclass(frozen=True)
class Job:
    """A task that is checked, and ready to be read."""

    name: str
    settings: AuditSettings
    benchmark: Benchmark
    controls: Controls
    checkpoint: Model

    @cached_property
    def asked(self) -> Asked:
        templates = templates_for(self.benchmark, self.controls, self.settings.seed)
        return Asked.of(self.benchmark.all_questions, self.controls.questions, templates, self.checkpoint)

    def workload(self, model: Model, sample: int) -> Workload:
        return workload(self.asked, self.checkpoint, model, sample)


class Finished(NamedTuple):
    """`report` is its part of report.json, and `flagged` its rows of flagged.jsonl."""

    job: Job
    measured: Measurement
    report: dict[str, Any]
    flagged: list[dict[str, Any]]


class AuditRun:
    """Making one refuses all that can be refused with no weights loaded, and writes nothing."""

    def __init__(
        self, settings: AuditSettings, planned: Sequence[PlannedTask], out: Path, is_also_reference: bool = False
    ) -> None:
        if several_processes():
            raise DeconIEPError(
                "An audit runs in one process. For several devices, use --engine vllm, or put parallelize=True in "
                "--model-args and --reference-args."
            )
        # Stored answers and a generator's templates hold the benchmark's text.
        self._work = shared_cache() / "private" / digest(out.resolve()) if settings.private else out
        self.checkpoint = checkpoint_of(settings, shared_cache() if is_also_reference else self._work / "scores")
        self.reference = reference_of(settings, self.checkpoint) if settings.has_reference else None
        self.models = [model for model in (self.checkpoint, self.reference) if model]
        self.jobs = []
        for name, own, place in planned:
            with blamed_on(place):
                benchmark = checked_benchmark(own, *self.models)
                controls = controls_for(benchmark, own, self.checkpoint)
            self.jobs.append(Job(name, own, benchmark, controls, self.checkpoint))

    def finished(
        self, overall: RunProgress, audited: int, logged: Mapping[str, Sequence[Path]] | None = None
    ) -> Iterator[Finished]:
        """`audited` tasks share the risk of a false alarm. `logged` has samples files, by the name of a task."""
        try:
            tokens = {job.name: self._expect_readings(job, overall) for job in self.jobs}
            reused = {
                job.name: adopt_logged(files, job.benchmark.all_questions, self.checkpoint)
                for job in self._each(overall)
                if (files := (logged or {}).get(job.name))
            }
            measurements = self._measured(overall, audited)
            overall.expect_no_more()
            for job, measured in zip(self.jobs, measurements, strict=True):
                self._expect_correction(job, measured, tokens[job.name], overall)
            for job, measured in zip(self._each(overall), measurements, strict=True):
                measured, generator = self._corrected(job, measured)
                report = {"task": job.name, "generator": generator, **task_report(measured, job.settings)}
                report["reused_generations"] = reused.get(job.name, 0)
                yield Finished(job, measured, report, flagged_rows(job.name, measured, report, job.settings.private))
        finally:
            for model in self.models:
                model.engine.unload()

    def _each(self, overall: RunProgress) -> Iterator[Job]:
        for job in self.jobs:
            overall.task = job.name
            for model in self.models:
                model.seed = job.settings.seed
            yield job

    def _measured(self, overall: RunProgress, audited: int) -> list[Measurement]:
        """Each model reads every task while it is loaded. The checkpoint is last, for δ, unless its drafts are read."""
        checkpoint, reference = self.checkpoint, self.reference
        for model in self.models if any(job.asked.generative for job in self.jobs) else self.models[::-1]:
            for job in self._each(overall):
                read_ahead(job.asked, checkpoint, model)
        measurements = []
        for job in self._each(overall):
            given = job.benchmark, job.controls, checkpoint, reference, job.settings
            measurements.append(measure(*given, audited, asked=job.asked))
            if reference and checkpoint.engine.white_box:
                draft_targets(measurements[-1], reference)
        return measurements

    def _corrected(self, job: Job, measured: Measurement) -> tuple[Measurement, str | None]:
        """With the generator's folder, if one is in --out."""
        if not self.reference:
            return measured, None
        folder = _generator_folder(job, measured.gate, self.models)
        measured = corrected(
            measured, job.benchmark, self.checkpoint, self.reference, job.settings, self._work / folder
        )
        return measured, folder if (self._work / folder).exists() and not job.settings.private else None

    def _expect_readings(self, job: Job, overall: RunProgress) -> float:
        """Returns the cost of an item."""
        for model in self.models[::-1]:
            work = job.workload(model, _ITEMS_COUNTED)
            draft = work.tokens_each + _WRITTEN * min(work.most_written, DRAFT_TOKENS)
            # On hf, an item's two readings come with its draft.
            reads = max(0, work.reads - 2 * work.drafts) if model.engine.white_box else work.reads
            overall.expect(job.name, f"{model.label} reads", reads, work.tokens_each)
            overall.expect(job.name, f"{model.label} drafts", work.drafts, draft)
            overall.expect(job.name, f"{model.label} answers", work.writes, draft + _WRITTEN * work.most_written / 2)
        return draft

    def _expect_correction(self, job: Job, measured: Measurement, tokens: float, overall: RunProgress) -> None:
        if self.reference and self.checkpoint.engine.white_box:
            # About half are answered as the reference would already.
            items, size = sum(each.openness > 0 for each in measured.decisions) / 2, job.settings.items_per_step
            lessons = min(2 * items, most_examples(len(measured.surveyed)))
            overall.expect(job.name, TRAINING, lessons / size, _WITH_GRADIENTS * size * tokens)
            overall.expect(job.name, CORRECTING, items, _WITH_GRADIENTS * tokens)


def checked_benchmark(settings: AuditSettings, checkpoint: Model, *others: Model) -> Benchmark:
    """Everything that can be refused is refused here, before any weights load."""
    benchmark = Benchmark.of(settings, checkpoint, settings.limit)
    if benchmark.selection.names_a_split or "splits" in checkpoint.arguments | benchmark.selection.metadata:
        raise DeconIEPError(
            f"An audit takes whole benchmarks and needs no splits. Name the one behind '{settings.tasks}'."
        )
    for question in check_task(benchmark, settings):
        for model in (checkpoint, *others):
            model.engine.check(question.requests[0])
    return benchmark


def check_task(benchmark: Benchmark, settings: AuditSettings) -> list[Question]:
    """What needs no model at all. Returns a question of each of its tasks."""
    if not benchmark.items:
        raise DeconIEPError(f"The task '{settings.tasks}' has no items. Check its data.")
    check_gradable(benchmark.tasks, settings.confirm_run_unsafe_code, settings.metric)
    samples = list({question.item.task_name: question for question in benchmark.all_questions}.values())
    for question in samples:
        if getattr(question.item.task, "MULTIMODAL", False):
            raise DeconIEPError(f"{question.item.task_name} shows images or sound, and an audit reads text alone.")
    check_metric(samples, settings.metric or benchmark.default_metric())
    return samples


def _generator_folder(job: Job, gate: Gate, models: Sequence[Model]) -> str:
    """Named after all that decides it, so that a changed model or task never meets a stale generator."""
    training = job.settings.for_training(job.settings.out).affecting_result()
    key = digest([[model_key(model.arguments) for model in models], training, job.benchmark.key, gate.record()])
    return f"generators/{file_name(Path(job.settings.tasks).stem)}-{key[:8]}"
