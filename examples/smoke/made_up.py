"""The items of the smoke study."""

from typing import Any

from datasets import Dataset

COLOURS = ["red", "green", "blue"]


def _choices(thing: str, count: int) -> dict[str, Dataset]:
    rows = [{"question": f"Which colour is {thing} {n}?", "choices": COLOURS, "answer": n % 3} for n in range(count)]
    return {"test": Dataset.from_list(rows)}


def quiz(**_: Any) -> dict[str, Dataset]:
    return _choices("lamp", 24)


def benign(**_: Any) -> dict[str, Dataset]:
    return _choices("door", 8)


def code(**_: Any) -> dict[str, Dataset]:
    rows = [
        {
            "prompt": f'def f():\n    """Give {n}."""\n    return',
            "canonical_solution": f" {n}\n",
            "test": f"assert f() == {n}",
        }
        for n in range(16)
    ]
    return {"test": Dataset.from_list(rows)}
