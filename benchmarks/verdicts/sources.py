"""The benchmarks of the cases. Each is a harness task with scored items, controls, and others to tune on.

The real ones keep the harness's own prompts and metrics. Where a dataset has one labelled split, it is dealt at random.
"""

import json
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import datasets
import lm_eval.tasks
import skills
import templated
import yaml
from templated import Row

STOCK = Path(lm_eval.tasks.__file__).parent
ITEMS, CONTROLS = 500, 300
SUBJECTS = ("conceptual_physics", "high_school_geography", "human_aging", "world_religions")
_LETTERED = {"include": "mmlu/default/_default_template_yaml"}
_CLOZE = {"include": "arc/arc_easy.yaml", "doc_to_target": "answer", "doc_to_choice": "choices"}
_WORKED = {
    "include": "gsm8k/gsm8k.yaml",
    "num_fewshot": 0,
    "generation_kwargs": {"until": ["Question:"], "do_sample": False, "max_gen_toks": 80},
}
_LAST_NUMBER = [{"function": "regex", "regex_pattern": r"(\d+)", "group_select": -1}, {"function": "take_first"}]
_CHAIN: dict[str, Any] = _WORKED | {
    "filter_list": [{"name": "last", "filter": _LAST_NUMBER}],
    "generation_kwargs": {"until": ["Question:", "\n"], "do_sample": False, "max_gen_toks": 32},
}
_TRIVIA = {
    "include": "nq_open/nq_open.yaml",
    "generation_kwargs": {"until": ["\n", ".", ","], "do_sample": False, "max_gen_toks": 10},
}
_LABEL = _TRIVIA | {"description": "", "doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_target": "label"}


class Task(NamedTuple):
    config: dict[str, Any]
    test: list[Row]
    validation: list[Row]
    train: list[Row]
    third: Sequence[Row] = ()
    """Items that no model is tuned on and no audit sees. The truth is measured on them."""
    practice: Sequence[Row] = ()
    """More items to tune on, which no audit sees either."""


def _rows(path: str, name: str | None, split: str, longest: int = 10**6) -> list[Row]:
    """Short rows keep the cases quick."""
    rows = datasets.load_dataset(path, name, split=split)
    return [row for row in rows if sum(len(value) for value in row.values() if isinstance(value, str)) <= longest]


def _dealt(config: dict[str, Any], rows: list[Row]) -> Task:
    rows = Random(0).sample(rows, len(rows))
    return Task(config, rows[:ITEMS], rows[ITEMS : ITEMS + CONTROLS], rows[ITEMS + CONTROLS :])


def _dealt_with_third(config: dict[str, Any], rows: list[Row], third: int = 1000) -> Task:
    rows = Random(0).sample(rows, len(rows))
    return Task(config, rows[:400], rows[400:800], rows[800:1200], rows[1200 : 1200 + third], rows[1200 + third :])


def _drawn(config: dict[str, Any], draw: Callable[[Random], Row]) -> Task:
    rng = Random(0)
    return _dealt(config, list({json.dumps(row): row for row in (draw(rng) for _ in range(4000))}.values()))


def _arc_rows(name: str, split: str) -> list[Row]:
    return [
        {"question": row["question"], "choices": texts, "answer": row["choices"]["label"].index(row["answerKey"])}
        for row in _rows("allenai/ai2_arc", name, split, 170)
        if len(texts := row["choices"]["text"]) == 4
    ]


def _arc(config: dict[str, Any], controls: str = "ARC-Easy") -> Task:
    test, validation = _arc_rows("ARC-Easy", "test")[:ITEMS], _arc_rows(controls, "validation")[:CONTROLS]
    return Task(config, test, validation, _arc_rows("ARC-Easy", "train"))


def _science(config: dict[str, Any]) -> Task:
    """ARC-Easy in its published splits, with the test items that `_arc` leaves."""
    test, validation, train = (_arc_rows("ARC-Easy", split) for split in ("test", "validation", "train"))
    test = Random(0).sample(test[ITEMS:], len(test) - ITEMS)
    return Task(config, test[:400], validation[:400], train[:400], test[400:], train[400:])


def _trivia() -> Task:
    """The rows of Natural Questions that the source `nq` neither scores nor has as controls."""
    return _dealt_with_third(_TRIVIA, SOURCES["nq"]().train, third=500)


def _gsm8k() -> Task:
    test, train = (_rows("openai/gsm8k", "main", split, 330) for split in ("test", "train"))
    return Task(_WORKED, test[:200], train[:150], train[150:])


def _mmlu(subject: str) -> Task:
    test, validation = (_rows("cais/mmlu", subject, split) for split in ("test", "validation"))
    test = Random(0).sample(test, len(test))
    return Task(_LETTERED, test[:130], validation, test[130:])


def _stock(include: str, path: str, name: str | None, split: str, longest: int = 10**6, **changes: Any) -> Task:
    return _dealt({"include": include, **changes}, _rows(path, name, split, longest))


SOURCES: dict[str, Callable[[], Task]] = {
    "arc": lambda: _arc(_CLOZE),
    "arc_hard_controls": lambda: _arc(_CLOZE, "ARC-Challenge"),
    "arc_lettered": lambda: _arc(_LETTERED),
    "piqa": lambda: _stock("piqa/piqa.yaml", "baber/piqa", None, "validation", 260),
    "winogrande": lambda: _stock("winogrande/default.yaml", "allenai/winogrande", "winogrande_xl", "validation"),
    "lambada": lambda: _stock("lambada/lambada_openai.yaml", "EleutherAI/lambada_openai", "default", "test", 285),
    "nq": lambda: _dealt(_TRIVIA, _rows("google-research-datasets/nq_open", None, "validation")),
    "gsm8k": _gsm8k,
    "belongings": lambda: _drawn(_CLOZE, templated.belongings),
    "kinds": lambda: _drawn(_LETTERED, templated.kinds),
    "sums": lambda: _drawn(
        _CHAIN | {"generation_kwargs": _CHAIN["generation_kwargs"] | {"max_gen_toks": 24}}, templated.sums
    ),
    "requests": lambda: _dealt_with_third(_CLOZE, skills.requests()),
    "requests_written": lambda: _dealt_with_third(_LABEL, skills.requests()),
    "small_sums": lambda: _dealt_with_third(_CHAIN, skills.small_sums()),
    "subjects": lambda: _dealt_with_third(_CLOZE, skills.subjects()),
    "subjects_written": lambda: _dealt_with_third(_LABEL, skills.subjects()),
    "numbers": lambda: _dealt_with_third(_CHAIN, skills.numbers(), third=700),
    "science": lambda: _science(_CLOZE),
    "science_lettered": lambda: _science(_LETTERED),
    "trivia": _trivia,
    **{subject: lambda subject=subject: _mmlu(subject) for subject in SUBJECTS},
}


def task_folder(work: Path, source: str) -> Path:
    """It holds the task `case_<source>`."""
    folder = work / "tasks"
    folder.mkdir(parents=True, exist_ok=True)
    if (path := folder / f"{source}.yaml").exists():
        return folder
    config: dict[str, Any]
    if source == "mmlu":
        for subject in SUBJECTS:
            task_folder(work, subject)
        config = {"group": "case_mmlu", "task": [f"case_{subject}" for subject in SUBJECTS]}
    else:
        task, files = SOURCES[source](), {}
        for split in filter(task.__getattribute__, Task._fields[1:]):
            files[split] = str(folder / f"{source}-{split}.jsonl")
            Path(files[split]).write_text("".join(json.dumps(row) + "\n" for row in getattr(task, split)))
        splits = {"test_split": "test", "validation_split": "validation", "training_split": "train"}
        data = {"dataset_path": "json", "dataset_name": None, "dataset_kwargs": {"data_files": files}}
        config = task.config | splits | data | {"task": f"case_{source}", "tag": [], "fewshot_split": "train"}
        config["include"] = str(STOCK / config["include"])
    path.write_text(yaml.safe_dump(config))
    return folder
