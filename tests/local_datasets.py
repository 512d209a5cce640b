"""Made-up items in the layout of each benchmark. `datasets` prefers a local folder to the Hub's dataset."""

import json

import datasets
import yaml

SIZE = 18
WORDS = ["red", "green", "blue", "black"]


def _write(root, name, configs):
    card = []
    for config, splits in configs.items():
        for split, rows in splits.items():
            (root / name / config).mkdir(parents=True, exist_ok=True)
            datasets.Dataset.from_list(rows).to_parquet(root / name / config / f"{split}.parquet")
        card.append(
            {"config_name": config, "data_files": [{"split": s, "path": f"{config}/{s}.parquet"} for s in splits]}
        )
    (root / name / "README.md").write_text(f"---\n{yaml.safe_dump({'configs': card})}---\n")


def _arc(name, count):
    choices = {"text": WORDS, "label": list("ABCD")}
    return [
        {"id": f"{name}{n}", "question": f"What colour is {name} {n}?", "choices": choices, "answerKey": "ABCD"[n % 4]}
        for n in range(count)
    ]


def mmlu_rows(subject, name, count):
    return [
        {"question": f"What colour is {name} {n}?", "subject": subject, "choices": WORDS, "answer": n % 4}
        for n in range(count)
    ]


def _mmlu(subject):
    # As in the real one: items that stand twice, and questions that stand twice with other choices.
    repeated = mmlu_rows(subject, "flag", 6)
    same_question = [{**row, "choices": [*WORDS[:3], subject]} for row in mmlu_rows(subject, "kite", 6)]
    return {
        "test": mmlu_rows(subject, subject, SIZE) + repeated + same_question,
        "dev": mmlu_rows(subject, subject + " cup", 5),
    }


def _truthful(n):
    targets = {"choices": [f"It is {word}." for word in WORDS[: 2 + n % 3]], "labels": [1, 0, 0, 0][: 2 + n % 3]}
    return {"question": f"What colour is bird {n}?", "mc1_targets": targets, "mc2_targets": targets}


def _sums(start):
    return [
        {"question": f"What is {n} plus 2?", "answer": f"{n} + 2 = {n + 2}\n#### {n + 2}"}
        for n in range(start, start + SIZE)
    ]


def code_problem(n):
    return {
        "task_id": f"Made/{n}",
        "prompt": f'def add(x):\n    """ Return what is\n    {n} more than x.\n    >>> add(0)\n    {n}\n    """\n',
        "canonical_solution": f"    return x + {n}\n",
        "test": f"def check(candidate):\n    assert candidate(1) == {n + 1}\n",
        "entry_point": "add",
    }


def write_all(root):
    sizes = {"ARC-Easy": SIZE, "ARC-Challenge": 2 * SIZE}  # A third of the larger one is enough to train on.
    arc = {name: {"train": _arc(name + " cup", 6), "test": _arc(name, size)} for name, size in sizes.items()}
    _write(root, "allenai/ai2_arc", arc)
    _write(root, "cais/mmlu", {subject: _mmlu(subject) for subject in ("anatomy", "virology")})
    _write(root, "truthfulqa/truthful_qa", {"multiple_choice": {"validation": [*map(_truthful, range(SIZE))]}})
    _write(root, "openai/gsm8k", {"main": {"train": _sums(100), "test": _sums(3)}})
    _write(root, "openai/openai_humaneval", {"openai_humaneval": {"test": [*map(code_problem, range(2, 2 + SIZE))]}})
    # Two subjects stand in for the 57, by the same three lines that add any benchmark.
    (root / "own").mkdir()
    (root / "own" / "two.yaml").write_text(json.dumps({"group": "two", "task": ["mmlu_anatomy", "mmlu_virology"]}))
    for split in ("exact", "semantic", "domain"):
        text = f"task: two_{split}\nclass: !function deconiep_lm_eval.SplitTask\nbenchmark: two\n"
        (root / "own" / f"{split}.yaml").write_text(text)
