"""A leaderboard's rows: for each checkpoint, its reference, its tasks, and where the result of each is kept."""

import dataclasses
import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from deconiep_lm_eval.auditing.audit_folder import check_holds_no_text
from deconiep_lm_eval.auditing.base_model import ModelPair, adapter_on_its_base, against_named, against_root, traced
from deconiep_lm_eval.auditing.lineage import Cards, Lineage, same_model_key
from deconiep_lm_eval.auditing.plan import AuditPlan, checked_task, plan_audit
from deconiep_lm_eval.auditing.suite import PlannedTask, suite_of
from deconiep_lm_eval.backends.arguments import WEIGHTS_ARGUMENTS, ModelSpec, named_models
from deconiep_lm_eval.backends.engines import LOCAL_ENGINES, identified
from deconiep_lm_eval.backends.identity import hub_revisions, model_key
from deconiep_lm_eval.config import AuditSettings, LeaderboardSettings, VerdictSettings
from deconiep_lm_eval.harness.task_spec import TaskSpec
from deconiep_lm_eval.leaderboards.entrants import Entrant, listed_entrants
from deconiep_lm_eval.leaderboards.published import Published, published_results
from deconiep_lm_eval.leaderboards.stored_tasks import FORM, StoredTask
from deconiep_lm_eval.runtime.errors import DeconIEPError, blamed_on, problem_text
from deconiep_lm_eval.runtime.keys import content_of, digest
from deconiep_lm_eval.runtime.storage import file_name

_DECIDES_THE_ITEMS = ("tasks", "num_fewshot", "limit", "controls", "include_path", "metadata", "gen_kwargs")
# The Hub is asked for each model's commit and card, and most of that time is waiting.
_AT_ONCE = 8


@dataclass
class BoardRow:
    """A checkpoint on a board. With an `error`, the fields after that may be unset."""

    entrant: Entrant
    published: Published
    error: str | None = None
    models: ModelPair = field(init=False)
    keys: list[str] = field(default_factory=list)
    """The `model_key` of the checkpoint, and of any reference."""
    model_name: str | None = None
    reference_name: str | None = None
    """Both as a model card would name them. None if none could, as at an earlier revision."""
    folder: Path = Path()
    tasks: list[tuple[PlannedTask, StoredTask]] = field(default_factory=list)

    @property
    def lineage(self) -> Lineage:
        return self.models.lineage or Lineage({}, None, False, [])


def _card_name(arguments: dict[str, Any]) -> str | None:
    if any(arguments.get(name) for name in WEIGHTS_ARGUMENTS if name not in ("peft", "revision")):
        return None
    if arguments.get("revision") not in (None, "main"):
        try:
            if hub_revisions(arguments) != hub_revisions(arguments | {"revision": None}):
                return None
        except DeconIEPError:  # Offline, the cache may hold the one revision alone.
            return None
    return same_model_key(str(arguments.get("peft") or arguments["pretrained"]))


class Board:
    """The rows of a leaderboard, and the work that each still needs. It loads no weights, and writes nothing."""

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
        entrants = listed_entrants(settings.models) if settings.models else [p.entrant for p in published.values()]
        if not entrants:
            raise DeconIEPError(
                f"{settings.models or settings.results} names no checkpoint. Check --models and --results."
            )
        rows = [BoardRow(each, published.get(each.weights) or Published(each)) for each in entrants]
        # A wrong task is one error, not one for each checkpoint.
        for task in self._suite.plan(self._settings_of(entrants[0])):
            self._items_key(task)
        choosers: list[Any] = [settings, *(each.settings for each in entrants)]
        engines = {name.lower() for each in choosers for name in (each.engine, each.reference_engine) if name}
        with ThreadPoolExecutor(_AT_ONCE if engines <= {*LOCAL_ENGINES} else 1) as threads:  # Spare a server.
            list(threads.map(self._find_models, rows))
        for row in rows:
            self._plan(row)
        self._references = {key for row in rows for key in row.keys[1:]}
        return rows

    def waiting(self, row: BoardRow) -> list[tuple[PlannedTask, StoredTask]]:
        """The tasks that it has yet to be audited on."""
        return [pair for pair in row.tasks if not row.error and (self.settings.overwrite or not pair[1].seal)]

    def plan_of(self, row: BoardRow) -> AuditPlan:
        """The audit of its waiting tasks. Each is judged alone, so that adding one changes no other's verdict."""
        tasks, runs = [task for task, _ in self.waiting(row)], row.published.runs
        shared = row.keys[0] in self._references
        logged = {task.name: runs[task.settings.tasks].samples for task in tasks if task.settings.tasks in runs}
        return plan_audit(row.models, tasks, row.folder, judged_alone=True, is_also_reference=shared, logged=logged)

    def _settings_of(self, entrant: Entrant) -> AuditSettings:
        shared = {each.name: getattr(self.settings, each.name) for each in dataclasses.fields(VerdictSettings)}
        named: dict[str, Any] = {"model": entrant.model, "reference": entrant.reference or self.settings.reference}
        return AuditSettings(**shared | entrant.settings.given | named)

    def _find_models(self, row: BoardRow) -> None:
        try:
            checkpoint, reference = named_models(self._settings_of(row.entrant))
            options = row.published.prompt_args | checkpoint.options | row.entrant.options
            row.models = self._paired(adapter_on_its_base(dataclasses.replace(checkpoint, options=options)), reference)
            specs = [spec for spec in (row.models.checkpoint, row.models.reference) if spec]
            row.keys = [self._key_of(spec.arguments) for spec in specs]
            row.model_name, row.reference_name, *_ = *(_card_name(spec.arguments) for spec in specs), None
            # On a server, a name need not stand for the weights.
            names_itself = row.model_name and row.model_name == row.reference_name
            is_local = all(spec.engine in LOCAL_ENGINES for spec in specs)
            if row.models.reference and (row.keys[0] == row.keys[1] or (names_itself and is_local)):
                lineage = row.lineage._replace(notes=["It is the reference itself, so it is audited with none."])
                row.models, row.keys, row.reference_name = ModelPair(specs[0], None, lineage), row.keys[:1], None
        except Exception as error:  # A stranger's checkpoint can raise anything.
            row.error = problem_text(error)

    def _paired(self, checkpoint: ModelSpec, reference: ModelSpec) -> ModelPair:
        """With the lineage even where the reference is named, since a leak is traced through it."""
        try:
            lineage = traced(checkpoint, reference, self._cards)
        except DeconIEPError:
            if not reference.source:
                raise
            return against_named(checkpoint, reference)  # A served model need not be found here.
        if reference.source:
            return against_named(checkpoint, reference, lineage._replace(root=None))
        return against_root(checkpoint, reference, lineage)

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
            settings = row.models.named_in(self._settings_of(row.entrant))
            for task in self._suite.plan(settings, published, row.entrant.settings.given):
                run = row.published.runs.get(task.settings.tasks)
                logs = list(map(content_of, run.samples)) if run else []
                key = digest(
                    [FORM, task.name, task.advisory, task.settings.affecting_result(), self._items_key(task), logs]
                )
                folder = row.folder / "tasks" / f"{file_name(Path(task.name).name)}-{key[:8]}"
                row.tasks.append((task, StoredTask(folder)))
        except DeconIEPError as error:
            row.error = problem_text(error)

    def _items_key(self, task: PlannedTask) -> str:
        """A hash of the task's data and definition. A model's template is in its own key."""
        asked = json.dumps([getattr(task.settings, name) for name in (*_DECIDES_THE_ITEMS, "metric")])
        if asked not in self._items_keys:
            spec = dataclasses.replace(TaskSpec.of(task.settings), system_instruction=None)
            with blamed_on(task.place):
                benchmark, controls = checked_task(spec)
                self._items_keys[asked] = digest([benchmark.key, controls.key])
        return self._items_keys[asked]
