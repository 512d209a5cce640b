"""From what a user gives as --tasks to the harness's task objects."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deconiep_hook
import lm_eval.tasks
from lm_eval.config.group import AggMetricConfig
from lm_eval.tasks import TaskManager
from lm_eval.tasks._index import TaskIndex
from lm_eval.utils import pattern_match

from deconiep_lm_eval.harness.files.tables import is_table
from deconiep_lm_eval.harness.patches import patch_for_our_commands
from deconiep_lm_eval.harness.task_spec import TaskSpec
from deconiep_lm_eval.runtime.credentials import without_secrets
from deconiep_lm_eval.runtime.errors import DeconIEPError, did_you_mean, problem_text

# The stock task downloads and runs its metric as it loads. Ours has the same items and prompts.
_OFFLINE_TWINS = {"humaneval": "deconiep_humaneval_all"}
# Any other key of a group overrides its members' settings.
_PLAIN_GROUP_KEYS = {"group", "group_alias", "task", "aggregate_metric_list", "metadata"}
_STOCK_FOLDER = Path(lm_eval.tasks.__file__).parent


@functools.cache
def _stock_index(folder: Path) -> dict[str, Any]:
    return dict(TaskManager(include_defaults=False, include_path=folder).task_index)


class Catalogue:
    """Tasks by name. Indexing all of the harness's YAML files takes many seconds, so it is done only if needed."""

    def __init__(self, include_path: str | Path | None, metadata: dict[str, Any]) -> None:
        if include_path and not Path(include_path).is_dir():
            raise DeconIEPError(f"--include_path {include_path} is not a folder. Check the path.")
        patch_for_our_commands()
        ours = Path(deconiep_hook.task_folder())
        users = [include_path] if include_path and not Path(include_path).is_relative_to(ours) else []
        self._manager = TaskManager(
            include_defaults=False, include_path=[ours, *users], metadata=without_secrets(metadata)
        )

    def _add_stock_tasks(self, folder: Path = _STOCK_FOLDER) -> None:
        index = self._manager.task_index
        index.update({name: entry for name, entry in _stock_index(folder).items() if name not in index})

    def leaves(self, name: str) -> list[str]:
        """The names of the tasks that a task, group, tag or pattern stands for."""
        index = self._manager.task_index
        name = _OFFLINE_TWINS.get(name, name)
        if name.endswith(".yaml"):
            self._add_stock_tasks()  # It may be a group of them.
            return [name]
        if name not in index:
            # Most tasks are in a folder that their name begins with. A tag may reach into others.
            folder = _STOCK_FOLDER / name.partition("_")[0]
            nearby = _stock_index(folder).get(name) if name.isidentifier() and folder.is_dir() else None
            self._add_stock_tasks(folder if nearby and nearby.kind.name != "TAG" else _STOCK_FOLDER)
        if name not in index:
            if matches := pattern_match([name], list(index)):
                return [leaf for match in matches for leaf in self.leaves(match)]
            raise DeconIEPError(
                f"Unknown task '{name}'.{did_you_mean(name, index)} `lm_eval ls tasks` lists the tasks; "
                "your own need --include_path, or a file of a supported type."
            )
        entry = index[name]
        if entry.kind.name == "TAG":
            return sorted(entry.tags)
        members = entry.cfg.get("task", []) if entry.kind.name == "GROUP" else None
        if members is None:
            return [name]
        if not all(isinstance(member, str) for member in members) or entry.cfg.keys() - _PLAIN_GROUP_KEYS:
            self._add_stock_tasks()
            return [name]  # Only the harness can build this group.
        return [leaf for member in members for leaf in self.leaves(member)]

    def aggregations(self, name: str) -> list[AggMetricConfig]:
        """How a group's score is made of its tasks'."""
        entry = TaskIndex.entry_from_path(Path(name)) if name.endswith(".yaml") else self._manager.task_index.get(name)
        given = (entry.cfg or {}).get("aggregate_metric_list") if entry else None
        return [AggMetricConfig(**each) for each in ([given] if isinstance(given, dict) else given or [])]

    def benchmark_of(self, name: str) -> str | None:
        """The benchmark that a split task splits, or None for any other task."""
        entry = self._manager.task_index.get(name)
        return entry.cfg.get("benchmark") if entry and entry.cfg else None

    def split_tasks_of(self, benchmark: str) -> list[str]:
        names = (name for name in self._manager.task_index if name.endswith(("_exact", "_domain")))
        return sorted((name for name in names if self.benchmark_of(name) == benchmark), reverse=True)

    def load(self, names: Sequence[str]) -> list[Any]:
        tasks = []
        for name in dict.fromkeys(leaf for given in names for leaf in self.leaves(given)):
            try:
                tasks += self._manager.load([name])["tasks"].values()
            except DeconIEPError:
                raise
            except Exception as error:  # A task's own code or its dataset can raise anything.
                raise DeconIEPError(
                    f"The task '{name}' cannot be loaded ({problem_text(error)}). "
                    "Check that its dataset is within reach and that `lm_eval` runs it."
                ) from error
        return tasks


@dataclass(frozen=True)
class Selection:
    """What --tasks stands for. A split task stands for its whole benchmark."""

    benchmarks: list[Any]
    names: list[str]
    """The names of the tasks, as the stock command takes them."""
    split_tasks: list[str]
    """The exact and domain tasks of these benchmarks, where every one has them."""
    names_a_split: bool
    metadata: dict[str, Any]
    aggregations: list[AggMetricConfig]


def select_tasks(spec: TaskSpec, model_arguments: dict[str, Any]) -> Selection:
    """Load the tasks. As in the harness, they are given the model's arguments as well as the metadata."""
    metadata = dict(spec.metadata)
    names = [_OFFLINE_TWINS.get(name, name) for name in spec.names]
    files = [name for name in names if is_table(name) or (Path(name).is_file() and not name.endswith(".yaml"))]
    if len(files) > 1:
        raise DeconIEPError(f"--tasks names {len(files)} files. Join them into one, or run them one at a time.")
    if files:
        metadata["file"] = files[0]
        names[names.index(files[0])] = "deconiep_file"
    catalogue = Catalogue(spec.include_path, model_arguments | metadata)
    split_of = {name: [catalogue.benchmark_of(leaf) for leaf in catalogue.leaves(name)] for name in names}
    names_a_split = any(any(found) for found in split_of.values())
    benchmarks = list(dict.fromkeys(benchmark or name for name in names for benchmark in split_of[name]))
    groups = [catalogue.split_tasks_of(benchmark) for benchmark in benchmarks]
    split_tasks = [name for group in groups for name in group] if all(groups) else []
    tasks = catalogue.load(benchmarks)
    aggregations = [each for name in benchmarks for each in catalogue.aggregations(name)]
    return Selection(tasks, names, split_tasks, names_a_split, metadata, aggregations)
