"""The parts of ARC-Easy that the measurements use."""

from datasets import Dataset


def first_2000(docs: Dataset) -> Dataset:
    return docs.select(range(2000))


def first_800(docs: Dataset) -> Dataset:
    return docs.select(range(800))


def first_600(docs: Dataset) -> Dataset:
    return docs.select(range(600))


def after_600(docs: Dataset) -> Dataset:
    return docs.select(range(600, len(docs)))


def short_answers(docs: Dataset) -> Dataset:
    """Items that can be answered in a word or two, without seeing the choices."""

    def is_short(doc: dict) -> bool:
        answer = doc["choices"]["text"][doc["choices"]["label"].index(doc["answerKey"])]
        return len(answer.split()) <= 2 and not any(word in doc["question"] for word in ("these", "following"))

    return docs.filter(is_short).select(range(400))
