"""How many planted items a scan finds, and how many others it matches wrongly.

    python benchmarks/scan_accuracy.py --work WORK [--seed 2] [--paraphrases gsm8k.jsonl]

A fifth of each benchmark is planted in each file, every item with one of the edits. The seeds 0 and 1, and the
paraphrases on even lines, were used to develop the scan, so the figures to report are from others. Those are from
lm-sys/llm-decontaminator, as rows of `question` and `paraphrase`.
"""

import argparse
import json
from collections import defaultdict
from pathlib import Path
from random import Random

import datasets
from planting import EDITS, FILES, instructions, planted, write

from deconiep_lm_eval import ScanSettings, scan
from deconiep_lm_eval.auditing.scan_command import all_items
from deconiep_lm_eval.harness.items import distinct
from deconiep_lm_eval.harness.task_spec import TaskSpec
from deconiep_lm_eval.reports.scan_result import Match
from deconiep_lm_eval.runtime.storage import write_json_lines
from deconiep_lm_eval.runtime.text_table import Table
from deconiep_lm_eval.scanning.scan_folder import read_scan
from deconiep_lm_eval.scanning.sought import sought

TASKS = ("gsm8k", "arc_easy", "mmlu", "humaneval")


def share(count: int, of: int) -> str:
    return f"{count:,} of {of:,} ({count / of:.2%})"


def scanned(tasks: str, data: Path, out: Path, rewordings: bool = False) -> list[Match]:
    scan(ScanSettings(tasks=tasks, training_data=[str(data)], out=out, rewordings="always" if rewordings else "never"))
    result, matches = read_scan(out)
    assert not result.problems, result.problems
    return matches


def copies(work: Path, seed: int) -> Table:
    """Each benchmark is planted in files of its own, so that an item which two of them have is no error."""
    rng, general, rows, by_way = Random(seed), instructions(), [], defaultdict(list)
    for task in TASKS:
        items = [sought(item, task) for item in distinct(all_items(TaskSpec([task], {}, {})))]
        wanted: dict[tuple[str, str], str] = {}
        for name in FILES:
            chosen = {item: rng.choice(list(EDITS)) for item in rng.sample(items, len(items) // 5)}
            pairs = general + [planted(item, edit, rng) for item, edit in chosen.items()]
            file = str(write(rng.sample(pairs, len(pairs)), work / task / name))
            wanted |= {(file, item.id): edit for item, edit in chosen.items()}
        found = {(each.file, each.id): each.has_answer for each in scanned(task, work / task, work / f"{task}-scan")}
        for (file, id_), edit in wanted.items():
            for way in (edit, Path(file).name):
                by_way[way].append((file, id_) in found)
        hits, others = wanted.keys() & found.keys(), len(FILES) * len(items) - len(wanted)
        answered = share(sum(found[each] for each in hits), len(hits))
        rows.append([task, share(len(hits), len(wanted)), share(len(found) - len(hits), others), answered])
    worst = min(by_way, key=lambda way: sum(by_way[way]) / len(by_way[way]))
    note = f"The edit or file with the fewest found is {worst}: {share(sum(by_way[worst]), len(by_way[worst]))}."
    return Table("", ["Verbatim or edited", "Found", "Other items wrongly matched", "Answer seen"], rows, note)


def rewordings(work: Path, paraphrases: Path) -> Table:
    """Every other item is planted as a paraphrase, among GSM8K's train split."""
    items = all_items(TaskSpec(["gsm8k"], {}, {}))
    reworded = {
        row["question"]: row["paraphrase"] for row in map(json.loads, paraphrases.read_text().splitlines()[1::2])
    }
    train = [(row["question"], row["answer"]) for row in datasets.load_dataset("openai/gsm8k", "main", split="train")]
    chosen = [item for item in items if item.question in reworded]
    pairs = [*((reworded[item.question], item.answer()) for item in chosen), *train]
    write_json_lines(file := work / "reworded.jsonl", ({"prompt": p, "response": r} for p, r in pairs))
    matches, ids = scanned("gsm8k", file, work / "reworded-scan", rewordings=True), [item.id for item in chosen]
    found = {each.id for each in matches if ids[each.row : each.row + 1] == [each.id]}
    # Of the items that the threshold was not chosen on, those that any other row matches.
    wrong = {each.id for each in matches if each.id in ids and ids[each.row : each.row + 1] != [each.id]}
    unplanted = {each.id for each in matches} - set(ids)
    row = [share(len(found), len(ids)), share(len(wrong), len(ids)), share(len(unplanted), len(items) - len(ids))]
    return Table(
        "", ["Reworded", "Found", "Also matched by a wrong row", "Other items wrongly matched"], [["gsm8k", *row]]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--paraphrases", type=Path)
    given = parser.parse_args()
    print(copies(given.work.resolve(), given.seed).markdown())
    if given.paraphrases:
        print("\n" + rewordings(given.work.resolve(), given.paraphrases).markdown())


if __name__ == "__main__":
    main()
