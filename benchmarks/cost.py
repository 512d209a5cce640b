"""What gated scoring and an audit cost, as multiples of one `lm_eval --model hf`. Whole commands are timed.

    python benchmarks/cost.py --runs RUNS [--limit 1000]

RUNS holds `whole` and `twin-long` from checkpoints.py. Run it on an idle machine.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

BASE = "HuggingFaceTB/SmolLM2-135M"


def seconds(module: str, *words: object, cache: Path) -> float:
    start, command = time.perf_counter(), [sys.executable, "-m", module, *map(str, words)]
    done = subprocess.run(command, env=os.environ | {"DECONIEP_CACHE": str(cache)}, capture_output=True, text=True)
    if done.returncode and "Verdict:" not in done.stdout:
        sys.exit(done.stderr)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--limit", type=int, default=1000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", default="float32")
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[8, 32])
    given = parser.parse_args()
    leaked, clean = given.runs / "whole" / "contaminated", given.runs / "twin-long" / "clean"
    shared, dtype = ["--tasks", "arc_easy", "--limit", given.limit, "--device", given.device], f"dtype={given.dtype}"

    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)

        def evaluation(model: str, arguments: str, size: int, cache: str = "cache") -> float:
            words = ["--model", model, "--model_args", f"{dtype},{arguments}", "--batch_size", size, *shared]
            return seconds("lm_eval", *words, cache=scratch / cache)

        plain, size = min((evaluation("hf", f"pretrained={leaked}", size), size) for size in given.batch_sizes)
        print(f"hf, at batch size {size}: {plain:.0f} s", flush=True)

        def show(name: str, taken: float) -> None:
            print(f"{name}: {taken / plain:.2f} times hf ({taken:.0f} s)", flush=True)

        def audit(model: Path) -> float:
            words = ["--model", model, "--reference", BASE, "--model_args", dtype, "--reference_args", dtype, *shared]
            words += ["--batch_size", size, "--out", scratch / model.name]
            return seconds("deconiep_lm_eval", "audit", *words, "--controls=none", cache=scratch / "cache")

        show("Audit, half leaked, reference not cached", audit(leaked))
        show("Audit, nothing leaked, reference cached", audit(clean))
        (generator,) = (scratch / leaked.name / "generators").iterdir()
        gated = f"pretrained={leaked},generator={generator}"
        show("Scoring, half leaked, reference not cached", evaluation("deconiep", gated, size, "empty"))
        show("Scoring, half leaked, reference cached", evaluation("deconiep", gated, size))
        show("The same, with refine_steps=0", evaluation("deconiep", f"{gated},refine_steps=0", size))


if __name__ == "__main__":
    main()
