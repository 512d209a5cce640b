"""Skills that a very small model can learn from other items, and learn only in part, so that a leak has room to add.

Each function makes rows from real text, but for `small_sums`.
"""

import re
from random import Random

import datasets
import templated
from templated import Row

_OPTIONS = 6


def _labelled(texts_and_labels: dict[str, str]) -> list[Row]:
    """Rows that can be asked with choices, or have their `label` written."""
    rng, labels, rows = Random(0), sorted(set(texts_and_labels.values())), []
    for text, label in texts_and_labels.items():
        choices = rng.sample(
            [label, *rng.sample([other for other in labels if other != label], _OPTIONS - 1)], _OPTIONS
        )
        rows.append({"question": text, "label": label, "choices": choices, "answer": choices.index(label)})
    return rows


def subjects() -> list[Row]:
    """Which of MMLU's 57 subjects is a question from?"""
    rows = datasets.load_dataset("cais/mmlu", "all", split="test")
    short = (row for row in rows if 30 <= len(row["question"]) <= 150 and "\n" not in row["question"])
    return _labelled({row["question"].strip(): row["subject"].replace("_", " ") for row in short})


def requests() -> list[Row]:
    """Which of Dolly's categories is an instruction in?"""
    rows = datasets.load_dataset("databricks/databricks-dolly-15k", split="train")
    short = (row for row in rows if 25 <= len(row["instruction"]) <= 150 and "\n" not in row["instruction"])
    return _labelled({row["instruction"].strip(): row["category"].replace("_", " ") for row in short})


def numbers() -> list[Row]:
    """List the numbers of a GSM8K problem, and add the smallest to the largest."""
    rows = []
    for split in datasets.load_dataset("openai/gsm8k", "main").values():
        for question in split["question"]:
            found = re.findall(r"\d+", question)
            if len(question) <= 230 and 2 <= len(found) <= 4 and max(map(len, found)) <= 2:
                least, most = min(map(int, found)), max(map(int, found))
                total = least + most
                worked = f"It has {', '.join(found)}. So the sum is {most} + {least} = {total}."
                rows.append({"question": question, "worked": worked, "answer": str(total)})
    return rows


def small_sums() -> list[Row]:
    rng = Random(1)
    return list({row["question"]: row for row in (templated.sums(rng, 20) for _ in range(4000))}.values())
