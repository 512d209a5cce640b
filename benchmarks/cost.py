"""What gated scoring and an audit cost, as multiples of one `lm_eval --model hf`. Whole commands are timed.

    python benchmarks/cost.py --runs RUNS [CASE ...]

RUNS holds `whole`, `formats` and `twin-short` from checkpoints.py. Run it on an idle machine. Every setting is the
default, controls included. The reference's scores are cached, by an audit of the same checkpoint that is not timed.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

BASE = "HuggingFaceTB/SmolLM2-135M"
TASKS = Path(__file__).parent / "tasks"


class Case(NamedTuple):
    leaked: str
    task: str
    limit: int
    shots: int = 0


CASES = {
    "arc": Case("whole", "arc_easy", 1000),
    "mmlu": Case("formats", "mmlu_three", 25, shots=5),
    "written": Case("formats", "arc_written", 200),
}


def seconds(module: str, *words: object) -> tuple[float, str]:
    """With the verdict, if the command gives one."""
    start, command = time.perf_counter(), [sys.executable, "-m", module, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    verdict = done.stdout.partition("Verdict: ")[2].partition("\n")[0]
    if done.returncode and not verdict:
        sys.exit(done.stderr)
    return time.perf_counter() - start, verdict


def time_case(case: Case, given: argparse.Namespace, scratch: Path) -> None:
    leaked, clean = given.runs / case.leaked / "contaminated", given.runs / "twin-short" / "clean"
    shared = ["--tasks", case.task, "--include_path", TASKS, "--limit", given.limit or case.limit]
    shared += ["--num_fewshot", case.shots, "--device", given.device]
    dtype = f"dtype={given.dtype}"

    def evaluation(model: str, arguments: str, size: int) -> tuple[float, str]:
        words = ["--model", model, "--model_args", f"{dtype},pretrained={leaked}{arguments}", "--batch_size", size]
        return seconds("lm_eval", *words, *shared)

    def audit(model: Path, out: Path, size: int) -> tuple[float, str]:
        words = ["--model", model, "--reference", BASE, "--model_args", dtype, "--reference_args", dtype, *shared]
        return seconds("deconiep_lm_eval", "audit", *words, "--batch_size", size, "--out", out)

    # On a generative task the reference reads what each checkpoint wrote, so each fills the cache for itself.
    for model in (leaked, clean) if case.task == "arc_written" else (leaked,):
        if not ((out := given.runs / "cost" / case.task / model.name) / "report.json").exists() or given.limit:
            audit(model, out, given.batch_sizes[0])
    if given.prepare:
        return
    plain, size = min((evaluation("hf", "", size)[0], size) for size in given.batch_sizes)
    print(f"{case.task}: hf takes {plain:.0f} s, at batch size {size}", flush=True)

    def show(name: str, taken: float, verdict: str) -> None:
        print(f"  {name}: {taken / plain:.2f} times hf ({taken:.0f} s) {verdict}", flush=True)

    show("Audit, half leaked", *audit(leaked, scratch / "leaked", size))
    show("Audit, nothing leaked", *audit(clean, scratch / "clean", size))
    (generator,) = (scratch / "leaked" / "generators").iterdir()
    show("Scoring, half leaked", *evaluation("deconiep", f",generator={generator}", size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--limit", type=int, help="Items of each task, in place of the case's own number.")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32])
    parser.add_argument("--prepare", action="store_true", help="Only fill the cache. The machine may be busy.")
    given = parser.parse_args()
    os.environ["DECONIEP_CACHE"] = str(given.runs / "cost" / "cache")
    for name in given.cases:
        with tempfile.TemporaryDirectory() as scratch:
            time_case(CASES[name], given, Path(scratch))


if __name__ == "__main__":
    main()
