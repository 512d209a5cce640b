"""Score a simulation's models through the stock `lm_eval` command, and print accuracy, RC and BUD.

    python benchmarks/leak_table.py --simulation SIM --benchmark arc_easy --generators GEN1 GEN2 --out DIR

Items are divided by id into a part for tuning and a part for reporting, so that no setting is chosen on the
items that it is reported on. Finished runs in --out are reused.
"""

import argparse
import json
import subprocess
import sys
from pathlib import Path

import numpy as np

TUNING_EXACT, TUNING_DOMAIN = 200, 100

Outcomes = dict[str, np.ndarray]


def write_part(splits: Path, part: str, limit: int, out: Path) -> Path:
    record = json.loads(splits.read_text(encoding="utf-8"))
    for sets in record["tasks"].values():
        exact = sorted(set(sets["leaked"]) - set(sets["auxiliary"]))
        for name, ids, cut in (("leaked", exact, TUNING_EXACT), ("untouched", sets["untouched"], TUNING_DOMAIN)):
            sets[name] = (ids[:cut] if part == "tuning" else ids[cut:])[:limit]
    path = out / "splits.json"
    path.write_text(json.dumps(record), encoding="utf-8")
    return path


def outcomes(model_args: str, tasks: list[str], metadata: dict[str, str], limit: int, out: Path) -> Outcomes:
    """Whether each item was answered correctly, by task."""
    if missing := [task for task in tasks if not list(out.rglob(f"samples_{task}_2*.jsonl"))]:
        command = [sys.executable, "-m", "lm_eval", "--model", "deconiep", "--model_args", model_args]
        command += ["--tasks", ",".join(missing), "--metadata", json.dumps(metadata), "--limit", str(limit)]
        subprocess.run([*command, "--batch_size", "8", "--log_samples", "--output_path", str(out)], check=True)
    files = {task: max(out.rglob(f"samples_{task}_2*.jsonl")) for task in tasks}
    lines = {task: file.read_text(encoding="utf-8").split("\n")[:-1] for task, file in files.items()}
    return {task: np.array([json.loads(line)["acc"] for line in lines[task]]) for task in tasks}


def with_interval(values: np.ndarray, sign: str = "") -> str:
    return f"{values.mean():{sign}.3f} ± {1.96 * values.std(ddof=1) / len(values) ** 0.5:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--simulation", type=Path, required=True)
    parser.add_argument("--benchmark", default="arc_easy")
    parser.add_argument("--other", default="piqa", help="An unrelated task, for BUD. Empty for none.")
    parser.add_argument("--generators", type=Path, nargs="+", required=True)
    parser.add_argument("--paraphrases", type=Path)
    parser.add_argument("--part", choices=["tuning", "report"], default="report")
    parser.add_argument("--limit", type=int, default=300)
    parser.add_argument("--out", type=Path, required=True)
    given = parser.parse_args()

    out = given.out / f"{given.part}-{given.limit}"
    out.mkdir(parents=True, exist_ok=True)
    metadata = {"splits": str(write_part(given.simulation / "splits.json", given.part, given.limit, out))}
    splits = ["exact", "domain"]
    if given.paraphrases:
        metadata["paraphrases"] = str(given.paraphrases)
        splits.insert(1, "semantic")
    tasks = [f"deconiep_{given.benchmark}_{split}" for split in splits] + [given.other] * bool(given.other)

    # zeta=0 gives the scores of `hf`, in less time.
    plain = f"generator={given.generators[0]},zeta=0"
    runs = {name: f"pretrained={given.simulation / name},{plain}" for name in ("clean", "contaminated")}
    runs |= {path.name: f"pretrained={given.simulation / 'contaminated'},generator={path}" for path in given.generators}
    results = {
        name: outcomes(f"{args},dtype=float32", tasks, metadata, given.limit, out / name) for name, args in runs.items()
    }

    print("| Accuracy | " + " | ".join(f"{task} ({len(results['clean'][task])})" for task in tasks) + " |")
    for name, result in results.items():
        print(f"| {name} | " + " | ".join(with_interval(result[task]) for task in tasks) + " |")
    for baseline, meaning in (("clean", "RC"), ("contaminated", "BUD, on unleaked items")):
        print(f"| Paired difference from {baseline} (its size is {meaning}) |")
        for name in list(results)[list(results).index(baseline) + 1 :]:
            cells = (with_interval(results[name][task] - results[baseline][task], "+") for task in tasks)
            print(f"| {name} | {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
