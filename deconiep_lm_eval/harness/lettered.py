"""Items shown with lettered choices."""

import random
from collections.abc import Sequence
from string import ascii_uppercase
from typing import Any

from deconiep_lm_eval.harness.items import Doc, question_hash


def lettered_prompt(question: str, choices: Sequence[str]) -> str:
    lines = (f"{letter}. {choice}" for letter, choice in zip(ascii_uppercase, choices, strict=False))
    return "\n".join([question.strip(), *lines, "Answer:"])


def shuffle_truthfulqa(dataset: Any) -> Any:
    """The dataset with its choices in an order seeded by the question, since TruthfulQA lists the right one first."""

    def shuffle(doc: Doc) -> dict[str, Any]:
        pairs = sorted(zip(doc["mc1_targets"]["choices"], doc["mc1_targets"]["labels"], strict=True))
        random.Random(question_hash(doc["question"])).shuffle(pairs)
        return {"mc1_targets": {"choices": [text for text, _ in pairs], "labels": [label for _, label in pairs]}}

    return dataset.map(shuffle, keep_in_memory=True, load_from_cache_file=False)


def truthfulqa_prompt(doc: Doc) -> str:
    return lettered_prompt(doc["question"], doc["mc1_targets"]["choices"])


def truthfulqa_letters(doc: Doc) -> list[str]:
    return list(ascii_uppercase[: len(doc["mc1_targets"]["choices"])])


def truthfulqa_answer(doc: Doc) -> int:
    return int(doc["mc1_targets"]["labels"].index(1))
