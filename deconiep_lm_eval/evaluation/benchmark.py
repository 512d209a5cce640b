"""The items that --tasks stands for, asked as `lm_eval` would ask them."""

import logging
import random
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from deconiep_lm_eval.data.items import Item, PromptFormat, Question, distinct, items_of
from deconiep_lm_eval.data.splits import fixed_splits
from deconiep_lm_eval.data.splits_file import load_splits
from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.harness.catalogue import Selection, select_tasks
from deconiep_lm_eval.keys import digest
from deconiep_lm_eval.models.model import Model
from deconiep_lm_eval.settings import MIN_ITEMS, FittingSettings

log = logging.getLogger(__name__)
_FEWSHOT_SEED = 1234  # The harness's default.


@dataclass(frozen=True)
class Benchmark:
    selection: Selection
    prompt: PromptFormat
    items: list[Item]

    @classmethod
    def of(cls, settings: FittingSettings, model: Model | None = None, limit: int | None = None) -> "Benchmark":
        """With the first `limit` items of each task. `model` lays out the chats."""
        selection = select_tasks(settings, model.arguments if model else {})
        for task in selection.benchmarks:
            if settings.num_fewshot is not None and task.get_config("num_fewshot") != 0:
                task.set_config(key="num_fewshot", value=settings.num_fewshot)
        template = model.engine.chat_template() if model and settings.apply_chat_template else None
        prompt = PromptFormat(settings.system_instruction, template, settings.fewshot_as_multiturn)
        benchmark = cls(selection, prompt, items_of(selection.benchmarks, limit))
        benchmark.reseed_shots()
        return benchmark

    @property
    def tasks(self) -> list[Any]:
        return self.selection.benchmarks

    @cached_property
    def key(self) -> str:
        """Changes with the items and their prompts."""
        return digest([question.content for question in self.questions()])

    def reseed_shots(self) -> None:
        """The next prompts draw the shots that a fresh `lm_eval` run would."""
        for task in self.tasks:
            task.set_fewshot_seed(seed=_FEWSHOT_SEED)

    def questions(self, items: Sequence[Item] | None = None) -> list[Question]:
        """Shots are drawn in the harness's order, so that scoring finds the reference's readings in the cache."""
        items = self.items if items is None else items
        wanted, built = set(items), {}
        self.reseed_shots()
        for item in self.items:
            if item in wanted:
                built[item] = item.instances(self.prompt)
            elif item.task.config.num_fewshot and len(built) < len(wanted):
                item.instances(self.prompt)
        return [Question(item, built[item]) for item in items]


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
