"""Paraphrases on disk: what `deconiep paraphrase` wrote, or plain {question, paraphrase} rows."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from deconiep_lm_eval.harness.files.tables import read_table
from deconiep_lm_eval.harness.item_ids import question_hash
from deconiep_lm_eval.harness.items import Item
from deconiep_lm_eval.harness.splits.paraphrase_checks import CHANGES_CODE, EMPTY, words
from deconiep_lm_eval.harness.splits.rewording import Rewording
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.storage import check_format_version

log = logging.getLogger(__name__)

FORMAT_VERSION = 1


def read_paraphrases(path: Path) -> dict[str, str]:
    """Paraphrases by their question's hash. Of several rows for one question, the first with a paraphrase counts."""
    paraphrases: dict[str, str] = {}
    for row in read_table(path, required=["question|question_hash", "paraphrase"]):
        if version := row.text("format_version"):
            record = {"format_version": int(version) if version.isdecimal() else None}
            check_format_version(record, FORMAT_VERSION, row.place, "a row of paraphrases")
        if not (row.text("question") or row.text("question_hash")):
            raise DeconIEPError(f"{row.place}: the question is empty. Give the original beside its paraphrase.")
        key = row.text("question_hash") or question_hash(row.text("question"))
        paraphrases[key] = paraphrases.get(key) or row.text("paraphrase")
    return paraphrases


def reworded_items(path: Path, items: Sequence[Item]) -> list[Item]:
    """The items that have a paraphrase, with it in place of their question."""
    paraphrases = read_paraphrases(path)
    reworded, fault_counts = [], Counter[str]()
    for item in items:
        text = paraphrases.get(question_hash(item.question), "")
        if not text or words(text) == words(item.question):
            continue
        rewording = Rewording.of(item)
        prose = rewording.prose_in(text)
        faults = rewording.faults(prose)
        if prose is not None and not {EMPTY, CHANGES_CODE}.intersection(faults):
            reworded.append(item.reworded(rewording.before + prose + rewording.after))
            fault_counts.update(faults)
    if not reworded:
        raise DeconIEPError(
            f"{path} has a paraphrase for none of the {len(items)} items. "
            "Make one for this benchmark and these splits with `deconiep paraphrase`."
        )
    if len(reworded) < len(items):
        log.warning(
            f"{len(items) - len(reworded)} of {len(items)} items have no paraphrase in {path} and are left out."
        )
    if fault_counts:
        log.warning(
            f"Some paraphrases in {path} fail our checks but are used as given: "
            f"{'; '.join(f'{reason}: {count}' for reason, count in fault_counts.items())}. "
            "`deconiep paraphrase --rewrites FILE` writes a copy without them."
        )
    return reworded
