"""A leaderboard's rows: for each checkpoint, its reference, its tasks, and where the result of each is kept."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deconiep_lm_eval.auditing.audit_folder import check_holds_no_text
from deconiep_lm_eval.auditing.audit_run import AuditRun, check_task
from deconiep_lm_eval.auditing.base_model import Resolved, adapter_on_its_base, against_root, traced
from deconiep_lm_eval.auditing.lineage import Cards, Lineage, same_model_key
from deconiep_lm_eval.auditing.suite import PlannedTask, blamed_on, suite_of
from deconiep_lm_eval.backends.arguments import both_arguments
from deconiep_lm_eval.backends.engines import identified
from deconiep_lm_eval.backends.identity import hub_revisions, model_key
from deconiep_lm_eval.config import NONE, AuditSettings, LeaderboardSettings, VerdictSettings
from deconiep_lm_eval.harness.benchmark import Benchmark
from deconiep_lm_eval.harness.controls import controls_for
from deconiep_lm_eval.leaderboards.entrants import IDENTIFYING, Entrant, listed_entrants
from deconiep_lm_eval.leaderboards.published import Published, published_results
from deconiep_lm_eval.leaderboards.stored_tasks import StoredTask
from deconiep_lm_eval.reports.report_file import FORMAT_VERSION
from deconiep_lm_eval.runtime.errors import DeconIEPError, problem_text
from deconiep_lm_eval.runtime.keys import content_of, digest
from deconiep_lm_eval.runtime.storage import file_name

_DECIDES_THE_ITEMS = ("tasks", "num_fewshot", "limit", "controls", "include_path", "metadata", "gen_kwargs")
# The Hub is asked for each model's commit and card, and most of that time is waiting.
_AT_ONCE = 8


@dataclass
class BoardRow:
    """With an `error`, the fields after it may be unset."""

    entrant: Entrant
    published: Published
    error: str | None = None
    resolved: Resolved = field(init=False)
    keys: list[str] = field(default_factory=list)
    """The `model_key` of the checkpoint, and of any reference."""
    model_name: str | None = None
    reference_name: str | None = None
    """Both as a model card would name them. None if none could, as at an earlier revision."""
    folder: Path = Path()
    tasks: list[tuple[PlannedTask, StoredTask]] = field(default_factory=list)

    @property
    def lineage(self) -> Lineage:
        return self.resolved.lineage or Lineage({}, None, False, [])

    @property
    def names_itself(self) -> bool:
        """As its reference. On a server, a name need not stand for the weights."""
        is_local = set(self.resolved.settings.engines) <= {"hf", "vllm"}
        return is_local and self.model_name is not None and self.model_name == self.reference_name

    def logged(self) -> dict[str, list[Path]]:
        runs = self.published.runs
        return {task.name: runs[task.settings.tasks].samples for task, _ in self.tasks if task.settings.tasks in runs}


def _card_name(arguments: dict[str, Any]) -> str | None:
    if any(arguments.get(name) for name in IDENTIFYING if name not in ("peft", "revision")):
        return None
    if arguments.get("revision") not in (None, "main"):
        try:
            if hub_revisions(arguments) != hub_revisions(arguments | {"revision": None}):
                return None
        except DeconIEPError:  # Offline, the cache may hold the one revision alone.
            return None
    return same_model_key(str(arguments.get("peft") or arguments["pretrained"]))


class Board:
    """Making one loads no weights, and writes nothing to --out."""

    def __init__(self, settings: LeaderboardSettings) -> None:
        self._suite = suite_of(settings)
        self.settings = settings = self._suite.applied_to(settings)
        self.out = Path(settings.out).expanduser()
        if settings.results and self.out.resolve().is_relative_to(Path(settings.results).resolve()):
            raise DeconIEPError("--out is inside --results, which is never written to. Choose a folder beside it.")
        if settings.private:
            check_holds_no_text(self.out, ["audits/*-????????"])
        self._cards, self._items_keys, self._model_keys = Cards(), dict[str, str](), dict[str, str]()
        self._references: set[str] = set()

    def rows(self) -> list[BoardRow]:
        settings = self.settings
        published = published_results(Path(settings.results)) if settings.results else {}
        entrants = listed_entrants(settings.models) if settings.models else [own.entrant for own in published.values()]
        if not entrants:
            raise DeconIEPError(
                f"{settings.models or settings.results} names no checkpoint. Check --models and --results."
            )
        rows = [BoardRow(each, published.get(each.weights) or Published(each)) for each in entrants]
        # A wrong task is one error, not one for each checkpoint.
        for task in self._suite.plan(self._settings_of(BoardRow(entrants[0], Published(entrants[0])))):
            self._items_key(task)
        engines = {engine for each in entrants for engine in (each.settings.engine, each.settings.reference_engine)}
        asks_servers = engines.union(settings.engines) - {None, "hf", "vllm"}
        with ThreadPoolExecutor(1 if asks_servers else _AT_ONCE) as threads:
            list(threads.map(self._find_models, rows))
        for row in rows:
            self._plan(row)
        self._references = {key for row in rows for key in row.keys[1:]}
        return rows

    def waiting(self, row: BoardRow) -> list[tuple[PlannedTask, StoredTask]]:
        """The tasks that it has yet to be audited on."""
        return [pair for pair in row.tasks if not row.error and (self.settings.overwrite or not pair[1].seal)]

    def run_of(self, row: BoardRow) -> AuditRun:
        tasks = [task for task, _ in self.waiting(row)]
        return AuditRun(row.resolved.settings, tasks, row.folder, row.keys[0] in self._references)

    def _settings_of(self, row: BoardRow) -> AuditSettings:
        entrant, given = row.entrant, vars(self.settings)
        shared = {each.name: given[each.name] for each in dataclasses.fields(VerdictSettings)} | entrant.settings.given
        model_args = ",".join(filter(None, [row.published.prompt_args, self.settings.model_args, entrant.model_args]))
        reference = entrant.reference or self.settings.reference
        shared.update(model=entrant.model, model_args=model_args, reference=reference)
        return AuditSettings(**shared)

    def _find_models(self, row: BoardRow) -> None:
        try:
            settings = adapter_on_its_base(self._settings_of(row))
            row.resolved = self._with_reference(settings)
            own = row.resolved.settings
            models = both_arguments(own)[: 1 + own.has_reference]
            row.keys = [*map(self._key_of, models)]
            row.model_name, row.reference_name, *_ = *map(_card_name, models), None
            if own.has_reference and (row.keys[0] == row.keys[1] or row.names_itself):
                lineage = row.lineage._replace(notes=["It is the reference itself, so it is audited with none."])
                row.resolved = Resolved(dataclasses.replace(settings, reference=NONE, reference_args=""), lineage)
                row.keys, row.reference_name = row.keys[:1], None
        except Exception as error:  # A stranger's checkpoint can raise anything.
            row.error = problem_text(error)

    def _with_reference(self, settings: AuditSettings) -> Resolved:
        try:
            lineage = traced(settings, self._cards)
        except DeconIEPError:
            if not settings.reference:
                raise
            return Resolved(settings)  # A served model need not be found here.
        return (
            Resolved(settings, lineage._replace(root=None)) if settings.reference else against_root(settings, lineage)
        )

    def _key_of(self, arguments: dict[str, Any]) -> str:
        if (asked := digest(arguments)) not in self._model_keys:
            self._model_keys[asked] = model_key(identified(arguments))
        return self._model_keys[asked]

    def _plan(self, row: BoardRow) -> None:
        if row.error:
            return
        name = f"{file_name(row.entrant.label)}-{digest([row.entrant.label, row.keys])[:8]}"
        row.folder = self.out / "audits" / (name + "-private" * self.settings.private)
        published = {task: run.settings for task, run in row.published.runs.items()}
        try:
            for task in self._suite.plan(row.resolved.settings, published, row.entrant.settings.given):
                run = row.published.runs.get(task.settings.tasks)
                logs = list(map(content_of, run.samples)) if run else []
                key = digest([FORMAT_VERSION, task.name, task.settings.affecting_result(), self._items_key(task), logs])
                folder = row.folder / "tasks" / f"{file_name(Path(task.name).name)}-{key[:8]}"
                row.tasks.append((task, StoredTask(folder)))
        except DeconIEPError as error:
            row.error = problem_text(error)

    def _items_key(self, task: PlannedTask) -> str:
        """Changes with the task's data and definition. A model's template is in its own key."""
        asked = json.dumps([getattr(task.settings, name) for name in (*_DECIDES_THE_ITEMS, "metric")])
        if asked not in self._items_keys:
            own = dataclasses.replace(task.settings, system_instruction=None)
            with blamed_on(task.place):
                check_task(benchmark := Benchmark.of(own, limit=own.limit), own)
                self._items_keys[asked] = digest([benchmark.key, controls_for(benchmark, own, None).key])
        return self._items_keys[asked]
