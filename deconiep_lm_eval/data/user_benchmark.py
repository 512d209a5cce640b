"""A user's own benchmark, from rows to documents."""

import ast
import json
import logging
import re
from collections.abc import Mapping
from itertools import takewhile
from pathlib import Path
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from deconiep_lm_eval.data.headers import MissingColumnsError
from deconiep_lm_eval.data.rows import Row, cell_text, column_name
from deconiep_lm_eval.data.tables import read_table
from deconiep_lm_eval.errors import DeconIEPError, did_you_mean, excerpt

log = logging.getLogger(__name__)

MAX_CHOICES = 26
READINGS = ("letter", "index", "text")
_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_ROLES = ("question", "choices", "answer")
_MAPPING_EXAMPLE = '{"columns": {"question": "prompt", "choices": ["first", "second"], "answer": "key"}}'


def read_benchmark(path: Path, columns: Any = None, answer_as: Any = None) -> list[dict[str, Any]]:
    """Documents with `question`, `choices` and the index `answer` or, with no choices, the text `answer`."""
    names = _checked_mapping(columns)
    if answer_as not in (None, *READINGS):
        raise DeconIEPError(f"answer_as must be one of {', '.join(READINGS)}, not {answer_as!r}.")
    question, answer, mapped = (names.get("question", "question"), names.get("answer", "answer"), names.get("choices"))
    required = [question, answer, *([mapped] if isinstance(mapped, str) else mapped or [])]
    try:
        rows = read_table(path, required)
    except MissingColumnsError as error:
        raise DeconIEPError(f"{error} Or map yours in --metadata: {_MAPPING_EXAMPLE}") from None
    if not rows:
        raise DeconIEPError(f"{path} has no items. Give one on each row, below the header.")
    present = {name for row in rows for name, value in row.cells.items() if cell_text(value).strip()}
    source = _choice_columns(path, present) if mapped is None else mapped

    docs: list[dict[str, Any]] = []
    for row in rows:
        for column in (question, answer):
            if not row.text(column):
                raise DeconIEPError(f"{row.place}: `{column}` is empty. Fill it in, or remove the row.")
        doc: dict[str, Any] = {"question": row.text(question), "answer": row.text(answer)}
        if source:
            doc["choices"] = _choices(row, source)
            doc["answer"] = _answer_index(row, doc["answer"], doc["choices"], answer_as)
        docs.append(doc)

    answers = [row.text(answer) for row in rows]
    if not source and mapped is None and _seems_to_have_choices(rows, present - {question, answer}, answers):
        raise DeconIEPError(
            f"{path}: it looks like multiple choice, but no column is named for choices. Name them A, B, …, or "
            f'map them in --metadata: {_MAPPING_EXAMPLE}. If it is a generative task, map "choices" to [].'
        )
    as_indices = source and all(text == str(doc["answer"]) for text, doc in zip(answers, docs, strict=True))
    if as_indices and len(docs) >= 10 and "0" not in answers and not answer_as:
        log.warning(f"{path}: answers are read as indices from 0, yet none is 0. If they count from 1, use letters.")
    return docs


def _seems_to_have_choices(rows: list[Row], unused: set[str], answers: list[str]) -> bool:
    if any(re.search(r"option|choice|distractor|ending|candidate", name) for name in unused):
        return True
    listed = any(isinstance(rows[0].cells.get(name), list) for name in unused)
    lettered = all(re.fullmatch("[A-Ja-j]", answer) for answer in answers)
    indexed = all(re.fullmatch("[0-9]", answer) for answer in answers)
    return (lettered and bool(unused)) or (indexed and (listed or len(unused) > 1))


def _checked_mapping(columns: Any) -> dict[str, Any]:
    if not isinstance(columns or {}, Mapping):
        raise DeconIEPError(f"`columns` must be an object, as in {_MAPPING_EXAMPLE}")
    names: dict[str, Any] = {}
    for role, value in (columns or {}).items():
        if role not in _ROLES:
            raise DeconIEPError(
                f"`columns` maps '{role}', but its keys are {', '.join(_ROLES)}.{did_you_mean(role, _ROLES)} "
                f"For example: {_MAPPING_EXAMPLE}"
            )
        several = role == "choices" and isinstance(value, list)
        names[role] = [column_name(name) for name in value] if several else column_name(value)
    return names


def _choice_columns(path: Path, present: set[str]) -> str | list[str]:
    for prefix in ("", "option_", "choice_"):
        lettered = list(takewhile(present.__contains__, (prefix + letter for letter in ascii_lowercase)))
        if len(lettered) > 1 and "choices" in present:
            raise DeconIEPError(f"{path} has both `choices` and lettered columns. Remove one, or map `choices`.")
        if len(lettered) > 1:
            if (stray := prefix + ascii_lowercase[(len(lettered) + 1) % 26]) in present - set(lettered):
                raise DeconIEPError(f"{path} has the column `{stray}` but not the letter before it. Close the gap.")
            return lettered
    return "choices" if "choices" in present else []


def _choices(row: Row, source: str | list[str]) -> list[str]:
    choices = _listed(row, source) if isinstance(source, str) else [row.text(column) for column in source]
    while choices and not choices[-1]:
        choices.pop()
    if "" in choices:
        raise DeconIEPError(
            f"{row.place}: choice {choices.index('') + 1} is empty, but a later one is not. Fill it in."
        )
    if not 2 <= len(choices) <= MAX_CHOICES:
        raise DeconIEPError(f"{row.place}: it has {len(choices)} choices. Give from 2 to {MAX_CHOICES}.")
    return choices


def _listed(row: Row, column: str) -> list[str]:
    value = row.cells.get(column) or []
    if isinstance(value, str):
        value = _parsed_list(value.strip())
    if isinstance(value, dict):  # {"text": […], "label": […]} as in ARC, or {"A": …, "B": …}.
        lettered = [str(key).lower() for key in value] == list(ascii_lowercase[: len(value)])
        value = list(value.values()) if lettered else value.get("text")
    if not isinstance(value, list) or any(isinstance(choice, list | dict) for choice in value):
        raise DeconIEPError(
            f'{row.place}: `{column}` is not a list of texts. Write it as ["first", "second"], or use columns A, B, …'
        )
    return [cell_text(choice).strip() for choice in value]


def _parsed_list(text: str) -> Any:
    """A list written in a cell as JSON, or as Python or NumPy prints it."""
    try:
        return json.loads(text, parse_int=str, parse_float=str)
    except (ValueError, RecursionError):
        # NumPy leaves out the commas, and Python would join the texts into one.
        if re.fullmatch(rf"\[\s*(?:{_QUOTED}\s*)+\]", text):
            text = f"[{','.join(re.findall(_QUOTED, text))}]"
        try:
            return [str(choice) for choice in ast.literal_eval(text)] if text.startswith("[") else None
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return None


def _answer_index(row: Row, answer: str, choices: list[str], answer_as: str | None) -> int:
    readings: dict[str, int] = {}
    if letter := re.fullmatch(r"\(?([A-Za-z])[).]?", answer):
        readings["letter"] = ascii_uppercase.index(letter[1].upper())
    if index := re.fullmatch(r"(0|[1-9]\d?)(\.0)?", answer):
        readings["index"] = int(index[1])
    same = [i for i, choice in enumerate(choices) if choice == answer]
    same = same or [i for i, choice in enumerate(choices) if choice.casefold() == answer.casefold()]
    if len(same) > 1 and answer_as in (None, "text"):
        raise DeconIEPError(
            f"{row.place}: the answer {excerpt(answer)} is the text of {len(same)} choices. Use a letter."
        )
    if same:
        readings["text"] = same[0]
    readings = {how: i for how, i in readings.items() if i < len(choices) and answer_as in (None, how)}
    if not readings:
        raise DeconIEPError(
            f"{row.place}: the answer {excerpt(answer)} names none of the {len(choices)} choices"
            + (f" when read as {answer_as}" if answer_as else "")
            + f". Write a letter (A to {ascii_uppercase[len(choices) - 1]}), an index from 0, or the choice's text."
        )
    if len(set(readings.values())) > 1:
        ways = " or ".join(f"as {how} (choice {ascii_uppercase[i]})" for how, i in readings.items())
        raise DeconIEPError(
            f"{row.place}: the answer {excerpt(answer)} is ambiguous: it can be read {ways}. "
            f'Say which in --metadata, for example {{"answer_as": "{next(iter(readings))}"}}.'
        )
    return next(iter(readings.values()))
