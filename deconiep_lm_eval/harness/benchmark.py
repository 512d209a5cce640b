"""The items that --tasks stands for, asked as `lm_eval` would ask them."""

import json
import logging
import random
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

from deconiep_lm_eval.config import MIN_ITEMS
from deconiep_lm_eval.harness.catalogue import Selection, select_tasks
from deconiep_lm_eval.harness.items import Item, PromptFormat, Question, distinct, items_of
from deconiep_lm_eval.harness.splits.partition import fixed_splits, load_splits
from deconiep_lm_eval.harness.task_spec import TaskSpec
from deconiep_lm_eval.runtime.errors import DeconIEPError, excerpt, problem_text
from deconiep_lm_eval.runtime.keys import content_of, digest

log = logging.getLogger(__name__)


class Prompted(Protocol):
    """What a task needs of the model that it is put to."""

    arguments: dict[str, Any]

    def chat_template(self) -> Callable[..., str]: ...


@dataclass(frozen=True)
class Benchmark:
    """Loaded tasks and their items."""

    spec: TaskSpec
    selection: Selection
    prompt: PromptFormat
    items: list[Item]
    random_state: tuple[Any, Any]
    """The global one, as `lm_eval` has it once the tasks load. Tasks such as GPQA shuffle with it."""

    @classmethod
    def of(cls, spec: TaskSpec, model: Prompted | None = None) -> "Benchmark":
        """Load the tasks of `spec`. With no `model`, there is no chat template."""
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        selection = select_tasks(spec, model.arguments if model else {})
        for task in selection.benchmarks:
            if spec.generation and task.get_config("output_type") == "generate_until":
                # A new dict: the task's own is shared with each later load of it.
                task.set_config(key="generation_kwargs", value=task.get_config("generation_kwargs") | spec.generation)
            if spec.num_fewshot is not None and task.get_config("num_fewshot") != 0:
                task.set_config(key="num_fewshot", value=spec.num_fewshot)
        template = model.chat_template() if model and spec.apply_chat_template else None
        prompt = PromptFormat(spec.system_instruction, template, spec.fewshot_as_multiturn)
        random_state = random.getstate(), np.random.get_state()
        benchmark = cls(spec, selection, prompt, items_of(selection.benchmarks, spec.limit), random_state)
        benchmark.reseed_shots()
        return benchmark

    @property
    def tasks(self) -> list[Any]:
        return self.selection.benchmarks

    @cached_property
    def key(self) -> str:
        """A hash that changes with the items, their prompts, and how they are graded."""
        contents = [digest(question.content) for question in self.all_questions]
        return digest([contents, [*map(_definition, self.tasks)], self.selection.aggregations])

    @cached_property
    def all_questions(self) -> list[Question]:
        return self.questions()

    def reseed_shots(self) -> None:
        """Make the next prompts draw the shots that a fresh `lm_eval` run would."""
        random.setstate(self.random_state[0])
        np.random.set_state(self.random_state[1])
        for task in self.tasks:
            task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)

    def questions(self, items: Sequence[Item] | None = None) -> list[Question]:
        """The items with their requests. Shots are drawn in the harness's order, so prompts are those of `lm_eval`."""
        items = self.items if items is None else items
        wanted, built = set(items), {}
        self.reseed_shots()
        for item in self.items:
            if item in wanted:
                built[item] = self._requests(item)
            elif item.task.config.num_fewshot and len(built) < len(wanted):
                self._requests(item)
        return [Question(item, built[item]) for item in items]

    def _requests(self, item: Item) -> list[Any]:
        try:
            return item.instances(self.prompt)
        except Exception as error:  # A task's own code, or a chat template, can raise anything.
            raise DeconIEPError(
                f"{item.task_name} cannot make a prompt of {excerpt(item.question)} ({problem_text(error)}). "
                "Check that `lm_eval` runs it with these shots and this template."
            ) from error

    def default_metric(self) -> str | None:
        """The first metric that a group reports. The harness passes over one that the group's tasks lack."""
        held = set.intersection(*(set(task.aggregation()) for task in self.tasks))
        first = next((each for each in self.selection.aggregations if each.metric in held), None)
        return first and ",".join([first.metric, *(first.filter_list or [])[:1]])

    def weights(self, metric: str) -> np.ndarray:
        """Each item's share of the score. A group may weigh its tasks alike, whatever their sizes."""
        name = metric.partition(",")[0]
        by_size = next((each.weight_by_size for each in self.selection.aggregations if each.metric == name), True)
        sizes = Counter(item.task_name for item in self.items)
        weights = np.array([1.0 if by_size else 1 / sizes[item.task_name] for item in self.items])
        return weights / weights.sum()


def _definition(task: Any) -> str:
    """The task's config as text. A function stands for the file that holds it, since it may call others there."""

    def described(value: Any) -> Any:
        if not callable(value):
            return getattr(value, "__dict__", None) or str(value)
        code = getattr(value, "__code__", None) or getattr(value.__init__, "__code__", None)
        return [getattr(value, "__qualname__", ""), code and content_of(code.co_filename)]

    # The metadata holds the model's arguments, and the prompts show all that it does.
    config = {name: value for name, value in vars(task.config).items() if name != "metadata"}
    return json.dumps([type(task), config], default=described)


def choose_items(items: Sequence[Item], splits: Path | None, only_auxiliary: bool, size: int, seed: int) -> list[Item]:
    """Up to `size` items, in random order. Those that the split tasks score are taken last, or never."""
    pool = sorted(distinct(items), key=lambda item: item.id)
    random.Random(seed).shuffle(pool)
    if splits or only_auxiliary:
        auxiliary = load_splits(splits, items).auxiliary
        chosen = [item for item in pool if item.id in auxiliary][:size]
    else:
        thirds = fixed_splits(items)
        chosen = sorted(pool, key=lambda item: (item.id not in thirds.auxiliary, item.id in thirds.leaked))[:size]
        random.Random(seed).shuffle(chosen)
    kind = "auxiliary" if splits or only_auxiliary else "distinct"
    if len(chosen) < MIN_ITEMS:
        raise DeconIEPError(
            f"Too few items: the tasks have {len(chosen)} {kind} items and training needs {MIN_ITEMS} or more. "
            "Add items or tasks."
        )
    if len(chosen) < size:
        log.warning(f"The tasks have only {len(chosen)} {kind} items, fewer than --aux-size {size}. Using them all.")
    return chosen
