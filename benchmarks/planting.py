"""Benchmark items planted among real instructions, in each layout and file format that a scan reads."""

import csv
import html
import json
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from random import Random
from typing import Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from deconiep_lm_eval.scanning.item_index import Sought

Pair = tuple[str, str]


def instructions() -> list[Pair]:
    dolly = datasets.load_dataset("databricks/databricks-dolly-15k", split="train")
    orca = datasets.load_dataset("Open-Orca/OpenOrca", split="train", streaming=True).take(5000)
    pairs = [(f"{row['context']}\n{row['instruction']}".strip(), row["response"]) for row in dolly]
    return pairs + [(row["question"], row["response"]) for row in orca]


def _marked_up(text: str) -> str:
    return re.sub(r"\b[A-Za-z]{6,}\b", r"<b>\g<0></b>", html.escape(text), count=3).replace("\n", "<br>")


EDITS: dict[str, Callable[[str], str]] = {
    "verbatim": str,
    "case": str.upper,
    "spacing": lambda text: re.sub(r"([.,?()])", r" \1 ", "  ".join(text.split())),
    "escapes": lambda text: json.dumps(text.replace("'", "’"))[1:-1],
    "markup": lambda text: f"<p>{_marked_up(text)}</p>",
    "wrapper": lambda text: "### Task\nSolve this, step by step:\n> " + text.replace("\n", "\n> ") + "\nThank you!",
    "reordered": str,
}


def planted(item: Sought, edit: str, rng: Random) -> Pair:
    options = rng.sample(item.options, len(item.options)) if edit == "reordered" else item.options
    lines = [item.question, *(f"{letter}. {option}" for letter, option in zip("ABCDE", options, strict=False))]
    return EDITS[edit]("\n".join(lines)), EDITS[edit](item.answers[0])


def _chat(prompt: str, response: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}]


def _lines(rows: Sequence[Any], path: Path) -> None:
    with pa.output_stream(str(path)) as stream:
        stream.write("".join(json.dumps(row) + "\n" for row in rows).encode())


def _csv(rows: Sequence[Any], path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([rows[0], *map(dict.values, rows)])


def _arrow(rows: Sequence[Any], path: Path) -> None:
    table = pa.Table.from_pylist(rows)
    with pa.ipc.new_stream(str(path), table.schema) as writer:
        writer.write_table(table, 1000)


# Each file's row, and what writes such rows.
FILES: dict[str, tuple[Callable[[str, str], Any], Callable[[Sequence[Any], Path], Any]]] = {
    "text.jsonl": (lambda p, r: {"text": f"{p}\n{r}"}, _lines),
    "messages.jsonl.gz": (lambda p, r: {"messages": _chat(p, r)}, _lines),
    "sharegpt.jsonl.zst": (
        lambda p, r: {"conversations": [{"from": "human", "value": p}, {"from": "gpt", "value": r}]},
        _lines,
    ),
    "list.json": (lambda p, r: {"instruction": p, "output": r}, lambda rows, path: path.write_text(json.dumps(rows))),
    "preferences.parquet": (
        lambda p, r: {"chosen": _chat(p, r), "rejected": _chat(p, "I do not know.")},
        lambda rows, path: pq.write_table(pa.Table.from_pylist(rows), path),
    ),
    "responses.arrow": (lambda p, r: {"prompt": p, "response": r}, _arrow),
    "responses.csv": (lambda p, r: {"prompt": p, "response": r}, _csv),
    "plain.txt": (lambda p, r: f"{p}\n{r}\n\n", lambda rows, path: path.write_text("".join(rows), encoding="utf-8")),
}


def write(pairs: Sequence[Pair], path: Path) -> Path:
    row, save = FILES[path.name]
    path.parent.mkdir(parents=True, exist_ok=True)
    save([row(*pair) for pair in pairs], path)
    return path
