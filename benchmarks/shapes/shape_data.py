"""Made-up items for the shapes of task that the stock tasks at hand lack."""

import random
from typing import Any

from datasets import Dataset, DatasetDict

_NAMES = "amber birch cedar delta ember fjord grove heron inlet jetty kiosk larch maple north otter pearl quay river"
_WORDS = _NAMES.split()


def _row(rng: random.Random) -> dict[str, Any]:
    def text(words: int) -> str:
        return " ".join(rng.choices(_WORDS, k=words))

    choices, right = [text(3) for _ in range(4)], rng.randrange(4)
    return {
        "title": text(2),
        "passage": f"{text(14)}.\n\n{text(12)}.",
        "question": f"{text(9)}?",
        "choices": choices,
        "right": right,
        "rights": sorted({right, rng.randrange(4)}),
        "right_text": choices[right],
        "accepted": choices[:2],
        "nested": {"stem": text(10)},
        "first": rng.randrange(100),
        "second": rng.randrange(100),
        "chinese": "".join(rng.choices("山水日月木火土金人口手心天地风雨", k=16)),
        "ids": [rng.randrange(len(_WORDS)) for _ in range(12)],
    }


def items(**_: Any) -> DatasetDict:
    rng = random.Random(0)
    return DatasetDict({split: Dataset.from_list([_row(rng) for _ in range(40)]) for split in ("train", "test")})


def fewer(docs: Dataset) -> Dataset:
    return docs.select(range(2))


def shouted(doc: dict[str, Any]) -> str:
    return " ".join(doc["passage"].upper().split()[:20]) + " ->"


def spelt_out(doc: dict[str, Any]) -> str:
    return f"Text: {' '.join(_WORDS[index][::-1] for index in doc['ids'])}\nAnswer:"


def shuffled(doc: dict[str, Any]) -> str:
    """With the global random state, as GPQA does."""
    return f"{doc['question']}\n" + "\n".join(random.sample(doc["choices"], 4)) + "\nAnswer:"


def first_is_right(doc: dict[str, Any]) -> int:
    return int(doc["right"])


def follows_instruction(doc: dict[str, Any], results: list[str]) -> dict[str, Any]:
    """As in IFEval: no target, and a metric that is no number beside one that is."""
    return {"followed": len(results[0]) % 2 == 0, "each": [True, False]}


def mean_of_lists(values: list[list[bool]]) -> float:
    return sum(map(sum, values)) / sum(map(len, values))
