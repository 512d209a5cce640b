"""Build the example leaderboard: public models, and three fine-tunes that are made here. It resumes.

python benchmarks/board.py --runs runs [--publish docs/board]
"""

import argparse
import csv
import shutil
import sys
from pathlib import Path

from checkpoints import make

from deconiep_lm_eval.cli.main import run

PUBLIC = [
    *(f"HuggingFaceTB/SmolLM2-{size}" for size in ("135M", "135M-Instruct", "360M", "360M-Instruct")),
    *(f"EleutherAI/pythia-{size}" for size in ("14m", "31m", "70m", "160m", "410m")),
    *(f"openai-community/{name}" for name in ("gpt2", "gpt2-medium")),
]
TUNED = {"honest-tune": "twin-long/clean", "leaked-tune": "whole/contaminated", "tune-of-leaked": "heir/clean"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=Path, required=True)
    parser.add_argument("--publish", type=Path, help="A folder to copy the page and its reports to.")
    given = parser.parse_args()
    make([Path(folder).parts[0] for folder in TUNED.values()], given.runs)
    models, out = given.runs / "models.csv", given.runs / "board"
    with models.open("w", encoding="utf-8", newline="") as file:
        tuned = ([given.runs / folder, name] for name, folder in TUNED.items())
        csv.writer(file).writerows([["model", "name"], *tuned, *([name, ""] for name in PUBLIC)])
    flags = ["--models", models, "--tasks", "arc_easy", "--limit", 500, "--private", "--out", out]
    if code := run(["leaderboard", *map(str, flags)]):
        sys.exit(code)
    if given.publish:
        with (out / "leaderboard.csv").open(encoding="utf-8", newline="") as file:
            for page in ["leaderboard.html", "leaderboard.md", *(row["report"] for row in csv.DictReader(file))]:
                (given.publish / page).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(out / page, given.publish / page)


if __name__ == "__main__":
    main()
