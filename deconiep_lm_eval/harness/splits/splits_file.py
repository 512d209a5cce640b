"""Splits on disk: the splits.json of `simulate`, or a user's list of leaked questions."""

import logging
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from deconiep_lm_eval.harness.files.tables import Row, read_json, read_lines, read_table
from deconiep_lm_eval.harness.item_ids import question_hash
from deconiep_lm_eval.harness.items import Item
from deconiep_lm_eval.harness.splits.partition import Splits, fixed_splits, splits_around
from deconiep_lm_eval.runtime.errors import DeconIEPError, excerpt
from deconiep_lm_eval.runtime.storage import check_format_version, write_json

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
KIND = "deconiep-splits"
_SETS = ("leaked", "auxiliary", "untouched")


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


def _listed_rows(path: Path) -> list[Row]:
    if path.suffix.lower() == ".txt":
        return [Row(f"{path}, line {number}", {"question": line}) for number, line in read_lines(path)]
    return read_table(path, required=["question"], bare="question")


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
