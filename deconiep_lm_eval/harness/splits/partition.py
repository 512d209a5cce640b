"""Which items leaked, are set aside or are untouched, and splits.json, which stores that."""

import logging
import random
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from deconiep_lm_eval.harness.files.rows import Row
from deconiep_lm_eval.harness.files.tables import read_table
from deconiep_lm_eval.harness.files.text_files import read_json, read_lines
from deconiep_lm_eval.harness.items import Item, distinct, question_hash
from deconiep_lm_eval.runtime.errors import DeconIEPError, excerpt
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.runtime.storage import check_format_version, write_json

log = logging.getLogger(__name__)
FORMAT_VERSION = 1
KIND = "deconiep-splits"
_SETS = ("leaked", "auxiliary", "untouched")


@dataclass(frozen=True)
class Splits:
    """Sets of item ids. Auxiliary items may have leaked or not; no other two sets overlap."""

    leaked: frozenset[str]
    auxiliary: frozenset[str]
    untouched: frozenset[str]

    @property
    def exact(self) -> frozenset[str]:
        return self.leaked - self.auxiliary


def families(items: Sequence[Item]) -> dict[str, list[str]]:
    """Item ids, grouped by the question that they ask. A family never straddles two splits."""
    unique = distinct(items)
    keys = [question_hash(item.question) for item in unique]
    counts = Counter(keys)
    grouped = defaultdict(list)
    for item, key in zip(unique, keys, strict=True):
        # A question that heads much of a benchmark ("Which is correct?") is only an instruction.
        is_instruction = counts[key] > max(10, len(unique) // 4)
        grouped[item.id if is_instruction else key].append(item.id)
    return dict(sorted(grouped.items()))


def _ids_in(groups: Iterable[list[str]]) -> frozenset[str]:
    return frozenset(chain.from_iterable(groups))


def fixed_splits(items: Sequence[Item]) -> Splits:
    """Thirds that carry no knowledge of a leak: auxiliary, exact and domain."""
    thirds: list[list[list[str]]] = [[], [], []]
    for family, ids in families(items).items():
        # From the content alone, so that adding or reordering items moves no other.
        thirds[int(digest(["deconiep split", family]), 16) % 3].append(ids)
    auxiliary, exact, domain = map(_ids_in, thirds)
    return Splits(exact, auxiliary, domain)


def splits_around(items: Sequence[Item], leaked: set[str], auxiliary: set[str] | None = None) -> Splits:
    """Splits for items known to have leaked.

    A generator learns only from leaked items, so unless `auxiliary` says which to use, a third of them are
    set aside, with as many others.
    """
    groups = families(items).values()
    with_leak = [ids for ids in groups if leaked.intersection(ids)]
    clean = [ids for ids in groups if not leaked.intersection(ids)]
    if auxiliary is None:
        count = len(with_leak) // 3
        auxiliary = set(_ids_in(with_leak[:count] + clean[: min(count, len(clean) // 3)]))
    set_aside = _ids_in(ids for ids in groups if auxiliary.intersection(ids))
    return Splits(frozenset(leaked), set_aside, _ids_in(clean) - set_aside)


def draw_splits(items: Sequence[Item], leakable: set[str], leak_size: int | None, aux_size: int, seed: int) -> Splits:
    """Choose items to leak, from `leakable`, and an auxiliary pool of which half leaked."""
    pool = list(families(items).values())
    random.Random(seed).shuffle(pool)
    total = sum(map(len, pool))
    candidates = [ids for ids in pool if leakable.issuperset(ids)]
    available = sum(map(len, candidates))
    if leak_size is None:
        leak_size = min(1000, total // 2, available)
    if not 0 < leak_size <= available:
        raise DeconIEPError(
            f"Too few items: {leak_size} are to leak, but {available} of the benchmark's {total} can. "
            "Lower --leak-size, or give more items (or more paraphrases, with --leak paraphrase)."
        )
    leaked = _take(candidates, leak_size)
    leaked_ids = _ids_in(leaked)
    clean = [ids for ids in pool if ids[0] not in leaked_ids]
    half = min(aux_size // 2, leak_size // 2)
    auxiliary = _ids_in(_take(leaked, half) + _take(clean, min(half, (total - leak_size) // 2)))
    return Splits(leaked_ids, auxiliary, _ids_in(clean) - auxiliary)


def _take(groups: list[list[str]], count: int) -> list[list[str]]:
    """Whole families, in order, that hold at most `count` ids in all."""
    taken = []
    for ids in groups:
        if len(ids) <= count:
            taken.append(ids)
            count -= len(ids)
    return taken


def write_splits(path: Path, splits: Splits, items: Sequence[Item], simulation: dict[str, Any]) -> None:
    by_task = defaultdict(set)
    for item in items:
        by_task[item.task_name].add(item.id)
    tasks = {task: {name: sorted(ids & getattr(splits, name)) for name in _SETS} for task, ids in by_task.items()}
    write_json(path, {"format_version": FORMAT_VERSION, "kind": KIND, "simulation": simulation, "tasks": tasks})


def recorded_tasks(path: Path) -> dict[str, dict[str, set[str]]] | None:
    """The ids in a splits.json, by task and set. None for a user's list."""
    record = read_json(path) if path.suffix.lower() == ".json" else None
    if not (isinstance(record, dict) and {"format_version", "kind"} & record.keys()):
        return None
    check_format_version(record, FORMAT_VERSION, path, "a splits file")
    try:
        return {task: {name: set(sets[name]) for name in _SETS} for task, sets in record["tasks"].items()}
    except (KeyError, TypeError, AttributeError):
        raise DeconIEPError(
            f"{path} is not a whole splits file: each task needs the lists {', '.join(_SETS)}. "
            "Give the splits.json that `deconiep simulate` wrote."
        ) from None


def load_splits(path: Path | None, items: Sequence[Item]) -> Splits:
    if path is None:
        log.warning(
            "No splits file was given, so a fixed seeded split is used. It carries no knowledge of a leak: "
            "its exact items are no more likely to have leaked than its domain items. Give one as splits=FILE."
        )
        return fixed_splits(items)
    recorded = recorded_tasks(path)
    return _from_list(path, items) if recorded is None else _from_record(path, recorded, items)


def _from_record(path: Path, recorded: dict[str, dict[str, set[str]]], items: Sequence[Item]) -> Splits:
    ids, names = {item.id for item in items}, {item.task_name for item in items}
    merged: dict[str, set[str]] = {name: set() for name in _SETS}
    for task, sets in recorded.items():
        listed = set().union(*sets.values())
        # The same items may go by another task's name, as in the lettered TruthfulQA.
        if task not in names and len(listed & ids) <= len(listed) / 2:
            continue
        if missing := listed - ids:
            raise DeconIEPError(
                f"The splits file {path} does not match the data: {len(missing)} of its {len(listed)} items for "
                f"{task} are not in the benchmark. Use the data that it was made from, or simulate again."
            )
        for name in _SETS:
            merged[name] |= sets[name]
    if not any(merged.values()):
        raise DeconIEPError(
            f"The splits file {path} does not match the data: it is for {_first_few(recorded)}, and none of those "
            f"holds the items of {_first_few(names)}. Give the splits file of this benchmark."
        )
    if overlap := merged["untouched"] & (merged["leaked"] | merged["auxiliary"]):
        raise DeconIEPError(
            f"{path} lists {len(overlap)} items as untouched and also as leaked or auxiliary. "
            "Keep each on one side only."
        )
    return Splits(*(frozenset(merged[name]) for name in _SETS))


def _first_few(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")


def _from_list(path: Path, items: Sequence[Item]) -> Splits:
    by_question = defaultdict(set)
    for item in items:
        by_question[question_hash(item.question)].add(item.id)
    if path.suffix.lower() == ".txt":
        rows = [Row(f"{path}, line {number}", {"question": line}) for number, line in read_lines(path)]
    else:
        rows = read_table(path, required=["question"], bare="question")
    if not rows:
        raise DeconIEPError(f"{path} lists no items. Give one leaked question on each line.")
    matches = [by_question.get(question_hash(row.text("question")), set()) for row in rows]
    if unknown := [row for row, ids in zip(rows, matches, strict=True) if not ids]:
        raise DeconIEPError(
            f"The splits file does not match the data: {len(unknown)} of its {len(rows)} questions are not in the "
            f"benchmark, the first at {unknown[0].place}: {excerpt(unknown[0].text('question'))}. "
            "Give each question as the benchmark words it."
        )
    roles, auxiliary = [row.text("split").lower() for row in rows], None
    if any(roles):
        for row, role in zip(rows, roles, strict=True):
            if role not in ("exact", "auxiliary"):
                raise DeconIEPError(f"{row.place}: the split is {excerpt(role)}. Write exact or auxiliary.")
        auxiliary = {id_ for ids, role in zip(matches, roles, strict=True) if role == "auxiliary" for id_ in ids}
    splits = splits_around(items, set().union(*matches), auxiliary)
    if auxiliary is None and splits.auxiliary:
        log.warning(
            f"Of the {len(splits.leaked)} leaked items in {path}, {len(splits.exact)} are the exact split. The "
            "rest are set aside to train a generator; a `split` column of exact or auxiliary decides otherwise."
        )
    return splits
