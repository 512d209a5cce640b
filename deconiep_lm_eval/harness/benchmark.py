"""The items that --tasks stands for, asked as `lm_eval` would ask them."""

import dataclasses
import json
import logging
import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from lm_eval.defaults import DEFAULT_OTHER_SEED, DEFAULT_RANDOM_SEED

from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.config import MIN_ITEMS, AnsweringSettings, FittingSettings
from deconiep_lm_eval.harness.catalogue import Selection, select_tasks
from deconiep_lm_eval.harness.generation_settings import generation_settings
from deconiep_lm_eval.harness.items import Item, PromptFormat, Question, distinct, items_of
from deconiep_lm_eval.harness.splits.partition import fixed_splits
from deconiep_lm_eval.harness.splits.splits_file import load_splits
from deconiep_lm_eval.runtime.errors import DeconIEPError, excerpt, problem_text
from deconiep_lm_eval.runtime.keys import content_of, digest

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Benchmark:
    """Tasks such as GPQA shuffle with the global random state. `random_state` is that of `lm_eval` once they load."""

    selection: Selection
    prompt: PromptFormat
    items: list[Item]
    random_state: tuple[Any, Any] = dataclasses.field(
        default_factory=lambda: (random.getstate(), np.random.get_state())
    )

    @classmethod
    def of(cls, settings: FittingSettings, model: Model | None = None, limit: float | None = None) -> "Benchmark":
        """`limit` is as in `lm_eval`. `model` lays out the chats."""
        random.seed(DEFAULT_RANDOM_SEED)
        np.random.seed(DEFAULT_OTHER_SEED)
        generation = generation_settings(settings.gen_kwargs) if isinstance(settings, AnsweringSettings) else {}
        selection = select_tasks(settings, model.arguments if model else {})
        for task in selection.benchmarks:
            if generation and task.get_config("output_type") == "generate_until":
                # A new dict: the task's own is shared with each later load of it.
                task.set_config(key="generation_kwargs", value=task.get_config("generation_kwargs") | generation)
            if settings.num_fewshot is not None and task.get_config("num_fewshot") != 0:
                task.set_config(key="num_fewshot", value=settings.num_fewshot)
        template = model.engine.chat_template() if model and settings.apply_chat_template else None
        prompt = PromptFormat(settings.system_instruction, template, settings.fewshot_as_multiturn)
        benchmark = cls(selection, prompt, [])
        benchmark.items.extend(items_of(selection.benchmarks, limit))
        benchmark.reseed_shots()
        return benchmark

    @property
    def tasks(self) -> list[Any]:
        return self.selection.benchmarks

    @cached_property
    def key(self) -> str:
        """Changes with the items, their prompts, and how they are graded."""
        contents = [digest(question.content) for question in self.all_questions]
        return digest([contents, [*map(_definition, self.tasks)], self.selection.aggregations])

    @cached_property
    def all_questions(self) -> list[Question]:
        return self.questions()

    def reseed_shots(self) -> None:
        """The next prompts draw the shots that a fresh `lm_eval` run would."""
        random.setstate(self.random_state[0])
        np.random.set_state(self.random_state[1])
        for task in self.tasks:
            task.set_fewshot_seed(seed=DEFAULT_OTHER_SEED)

    def questions(self, items: Sequence[Item] | None = None) -> list[Question]:
        """Shots are drawn in the harness's order, so that scoring finds the reference's readings in the cache."""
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
        """The first that a group reports. The harness passes over one that the group's tasks lack."""
        held = set.intersection(*(set(task.aggregation()) for task in self.tasks))
        first = next((each for each in self.selection.aggregations if each.metric in held), None)
        return first and ",".join([first.metric, *(first.filter_list or [])[:1]])

    def weights(self, metric: str) -> np.ndarray:
        """Each item's share of the score. A group may weigh its tasks alike, whatever their sizes."""
        own = (each for each in self.selection.aggregations if each.metric == metric.partition(",")[0])
        by_size = next((each.weight_by_size for each in own), True)
        sizes = Counter(item.task_name for item in self.items)
        weights = np.array([1.0 if by_size else 1 / sizes[item.task_name] for item in self.items])
        return weights / weights.sum()


def _definition(task: Any) -> str:
    """A function of the task's stands for the file that holds it, since it may call others there."""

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
