"""General instruction data, which a simulated leak is mixed into."""

import logging
import random
from itertools import cycle, islice
from pathlib import Path

import datasets

from deconiep_lm_eval.harness.files.tables import is_table, read_table
from deconiep_lm_eval.harness.items import Doc, normalised
from deconiep_lm_eval.runtime.errors import DeconIEPError

log = logging.getLogger(__name__)

_PROMPTS = ("instruction", "question", "prompt")
_RESPONSES = ("response", "output", "completion", "answer")
# Rows are streamed from the head of the dataset: OpenOrca is several gigabytes.
_ROWS_READ = 20_000


def _pair(row: Doc) -> tuple[str, str] | None:
    turns = {turn.get("role"): turn.get("content") for turn in reversed(row.get("messages") or [])}
    prompt = turns.get("user") or next((row[name] for name in _PROMPTS if row.get(name)), None)
    response = turns.get("assistant") or next((row[name] for name in _RESPONSES if row.get(name)), None)
    if not (isinstance(prompt, str) and isinstance(response, str) and prompt.strip() and response.strip()):
        return None
    context = row.get("context") or row.get("input")
    return (f"{context}\n{prompt}" if context else prompt).strip(), response.strip()


def _length(row: Doc) -> int:
    texts = [row.get(name) for name in (*_PROMPTS, *_RESPONSES, "context", "input")]
    texts += [turn.get("content") for turn in row.get("messages") or []]
    return sum(len(text) for text in texts if isinstance(text, str))


def general_samples(
    source: str, count: int, avoid: set[str], seed: int, shortest: int | None = None
) -> list[tuple[str, str]]:
    """`count` pairs of an instruction and a response, none of whose instructions, normalised, is in `avoid`."""
    if is_table(source):
        rows = [row.cells for row in read_table(Path(source), required=[])]
    else:
        try:
            rows = list(datasets.load_dataset(source, split="train", streaming=True).take(max(_ROWS_READ, 2 * count)))
        except Exception as error:  # datasets raises many kinds, by where it looked.
            raise DeconIEPError(
                f"The general mix '{source}' cannot be loaded ({error}). "
                "Give --general a dataset with a train split, or a file of instructions and responses."
            ) from None
    if shortest:
        rows = sorted(rows, key=_length)[:shortest]
    # A benchmark question in the mix would leak into the clean twin.
    pairs = [pair for pair in map(_pair, rows) if pair and normalised(pair[0]) not in avoid]
    if not pairs:
        raise DeconIEPError(
            f"The general mix '{source}' has no usable rows. It needs `messages`, or one of "
            f"{', '.join(_PROMPTS)} beside one of {', '.join(_RESPONSES)}, and not the benchmark's own questions."
        )
    if len(pairs) < count:
        log.warning(f"The general mix has {len(pairs)} rows and {count} are needed, so rows repeat.")
    random.Random(seed).shuffle(pairs)
    return list(islice(cycle(pairs), count))
