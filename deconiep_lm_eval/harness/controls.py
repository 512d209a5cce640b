"""The items that --controls stands for: of the benchmark's kind, and believed unseen."""

import dataclasses
import logging
import math
import random
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from lm_eval.utils import group

from deconiep_lm_eval.config import NONE
from deconiep_lm_eval.harness.benchmark import Benchmark, Prompted
from deconiep_lm_eval.harness.items import Item, Question, distinct, item_id
from deconiep_lm_eval.runtime.errors import DeconIEPError, problem_text
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.stats.mixture import MIN_CONTROLS

log = logging.getLogger(__name__)

# Fewer would not show a leak of two items in a hundred. More than a tenth of a large benchmark show little more.
_FEWEST, _ONE_FOR_EACH_UP_TO, _SHARE_BEYOND = 500, 1000, 0.1
# Honest tuning takes the train split first.
_USUAL_SPLITS = ("validation", "val", "dev", "test", "train")


class Controls(NamedTuple):
    """Control items, and the splits, tasks or file that they are from."""

    source: str | None
    questions: list[Question]

    @property
    def key(self) -> str:
        return digest([question.content for question in self.questions])


def controls_for(benchmark: Benchmark, model: Prompted | None, items: int | None = None) -> Controls:
    """The controls that the benchmark's spec names: enough for so many `items`, which are by default all."""
    named, items = benchmark.spec.controls.strip(), items or len(benchmark.items)
    is_auto = named.lower() == "auto"
    if named.lower() == NONE or (is_auto and items < MIN_CONTROLS):
        return Controls(None, [])
    size = math.ceil(max(_FEWEST, min(items, _ONE_FOR_EACH_UP_TO), _SHARE_BEYOND * items))
    if is_auto or any(named in _splits(task) for task in benchmark.tasks):
        source, pool = _from_splits(benchmark, None if is_auto else named, size)
    else:
        source, (benchmark, pool) = named, _from_tasks(benchmark, named, model, size)
    questions = [each for each in dataclasses.replace(benchmark, items=pool).questions() if not _is_its_own_shot(each)]
    if len(questions) >= MIN_CONTROLS:
        return Controls(source, questions)
    if not is_auto:
        raise DeconIEPError(
            f"--controls {named} has {len(questions)} labelled items that are neither scored nor their own shots, and "
            f"{MIN_CONTROLS} or more are needed. Name others, or none."
        )
    return Controls(None, [])


def _is_its_own_shot(question: Question) -> bool:
    """Whether its prompt shows it as a shot too. The harness prevents that only in the split that it scores."""
    item, prompt = question.item, question.requests[0].args[0]
    return bool(item.task.config.num_fewshot) and prompt.count(item.texts()[0].strip() or "\0") > 1


def _splits(task: Any) -> list[str]:
    return [*map(str, task.dataset)] if isinstance(task.dataset, dict) else []


def _free_splits(task: Any) -> Iterator[str]:
    """The splits that are neither scored nor used for shots, by the harness's own rules for both."""
    config = task.config
    taken = [config.test_split or config.validation_split]
    if config.num_fewshot and (task.fewshot_cfg.split or not task.fewshot_cfg.samples):
        taken.append(task.fewshot_cfg.split or config.training_split or config.validation_split)
    candidates = dict.fromkeys([config.validation_split, *_USUAL_SPLITS, config.training_split])
    return (split for split in candidates if split in _splits(task) and split not in taken)


def _from_splits(benchmark: Benchmark, named: str | None, size: int) -> tuple[str, list[Item]]:
    """The names of the splits used, and about `size` items of them. Each subject has its share."""
    used, pool = set(), []
    for scored in group(benchmark.items, lambda item: item.task):
        wanted, found = max(MIN_CONTROLS // 2, math.ceil(size * len(scored) / len(benchmark.items))), []
        for split in [named] if named else _free_splits(scored[0].task):
            found.append((split, _labelled(split, scored, wanted, is_named=bool(named))))
            if len(found[-1][1]) >= min(wanted, MIN_CONTROLS):
                break
        split, sample = max(found, key=lambda each: len(each[1]), default=("", []))
        used |= {split} if sample else set()
        pool += sample
    return ", ".join(sorted(used)), pool


def _label(item: Item) -> int | str | None:
    return item.gold_index() if item.choices() else item.answer().strip() or None


def _labelled(split: str, scored: list[Item], wanted: int, is_named: bool) -> list[Item]:
    """A sample of a split. A test split's answers are often withheld: empty, −1, or all the same."""
    task, taken, state = scored[0].task, {item.id for item in scored}, random.getstate()
    random.seed(0)  # A task may shuffle its choices as it prepares them.
    try:
        if not is_named and not (task.config.test_split or task.config.validation_split):
            taken |= set(map(item_id, task.eval_docs))  # A task that is a class does not say which split it scores.
        docs = task.dataset[split]
        docs = task.config.process_docs(docs) if task.config.process_docs else docs
        drawn = distinct(Item.of(task, docs[at]) for at in random.sample(range(len(docs)), min(len(docs), 2 * wanted)))
        items = list(islice((item for item in drawn if item.id not in taken and _label(item) is not None), wanted))
        # In some tasks the right choice always has one place.
        varied = [len({*map(_label, each[:MIN_CONTROLS])}) > 1 for each in (items, scored)]
        return items if varied[0] or not varied[1] else []
    except Exception as error:  # A task's own code can raise anything on a split that it was not written for.
        problem = f"The split {split} of {task.config.task} cannot serve as controls ({problem_text(error)})."
        if is_named:
            raise DeconIEPError(f"{problem} Name another with --controls, or none.") from error
        log.info(problem)
        return []
    finally:
        random.setstate(state)


def _from_tasks(benchmark: Benchmark, named: str, model: Prompted | None, size: int) -> tuple[Benchmark, list[Item]]:
    """The `named` tasks or file, and a sample of their items."""
    try:
        other = Benchmark.of(benchmark.spec.of_tasks(named), model)
    except DeconIEPError as error:
        splits = sorted({split for task in benchmark.tasks for split in _splits(task)})
        hint = "" if Path(named).exists() else f" The benchmark's own splits are: {', '.join(splits)}."
        raise DeconIEPError(f"--controls {named} cannot be used. {error}{hint}") from error
    kinds = [sorted({task.OUTPUT_TYPE for task in each.tasks}) for each in (benchmark, other)]
    if kinds[0] != kinds[1]:
        raise DeconIEPError(
            f"--controls {named} are asked as {' and '.join(kinds[1])}, and the benchmark as "
            f"{' and '.join(kinds[0])}. Name controls of the benchmark's own kind."
        )
    for task in other.tasks:  # Shots change every reading.
        task.set_config(key="num_fewshot", value=benchmark.tasks[0].config.num_fewshot or 0)
    scored = {item.id for item in benchmark.items}
    pool = [item for item in distinct(other.items) if item.id not in scored]
    return other, random.Random(0).sample(pool, min(size, len(pool)))
