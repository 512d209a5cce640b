"""How long `deconiep leaderboard` takes when every audit is stored already, by the number of models.

    python benchmarks/rebuild.py --out runs/rebuild

One model is really audited on six tasks. The others are copies of it, each with a folder and a model card of its own,
and their stored results are made up from its: a tenth are inflated, with 1,000 flagged items.
"""

import argparse
import dataclasses
import json
import random
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download

from deconiep_lm_eval import AuditResult, LeaderboardSettings, leaderboard
from deconiep_lm_eval.leaderboards.board import Board
from deconiep_lm_eval.leaderboards.stored_tasks import TaskAudit
from deconiep_lm_eval.stats.control_test import ABOVE_CONTROLS
from deconiep_lm_eval.stats.coverage import DetectionLimit
from deconiep_lm_eval.stats.findings import Finding
from deconiep_lm_eval.stats.intervals import Interval
from deconiep_lm_eval.stats.verdict import Judgement, judge

BASE, TASKS = "EleutherAI/pythia-31m", "arc_easy,arc_challenge,piqa,hellaswag,winogrande,truthfulqa_mc1"
INFLATED = json.loads((Path(__file__).parents[1] / "tests/stored/v4/report.json").read_text("utf-8"))["tasks"][0]


def copies(out: Path, count: int) -> list[str]:
    source = Path(snapshot_download(BASE, allow_patterns=["*.json", "model.safetensors"]))
    folders = [out / "models" / f"model-{number}" for number in range(count)]
    for folder in (each for each in folders if not each.exists()):
        folder.mkdir(parents=True)
        for file in (*source.glob("*.json"), source / "model.safetensors"):
            (folder / file.name).symlink_to(file.resolve())
        (folder / "name.txt").write_text(folder.name)
        (folder / "README.md").write_text("---\nbase_model: ../model-0\n---\n" * (folder != folders[0]) + folder.name)
    return list(map(str, folders))


def made_up(task: dict[str, Any], skill: float, verdict: str) -> dict[str, Any]:
    def around(value: float, below: float = 0) -> dict[str, float]:
        return {"value": value, "low": value - 0.025 - below, "high": value + 0.025}

    gain, hidden = 0.2 * (verdict == "inflated"), 0.1 * (verdict == "inconclusive")
    scores = {"plain": around(skill + gain), "decontaminated": around(skill), "estimated_clean": around(skill, hidden)}
    scores["inflation"] = {"value": gain, "low": 0.9 * gain, "high": gain + hidden + 0.01}
    method = {"inflated": "delta", "inconclusive": "range", "pass": "plain"}[verdict]
    clean: dict[str, Any] = {**around(skill, hidden), "method": method} | ({"value": None} if hidden else {})
    scores["clean"] = clean
    flagged = (INFLATED["flagged"] * 1000)[: 1000 * bool(gain)]
    return task | scores | {"verdict": verdict, "flagged": flagged, "reference_doubt": None, "disagreement": None}


def judged(real: Judgement, task: dict[str, Any]) -> Judgement:
    """With grounds that give the made-up verdict."""
    finding = Finding(ABOVE_CONTROLS, True) if task["verdict"] == "inflated" else None
    changes: dict[str, Any] = {"items": 1000, "strongest": finding, "score": task["plain"]["value"], "gap": None}
    limit = DetectionLimit(10, 0.01) if task["verdict"] == "pass" else None
    changes |= {"validity": "usable", "is_measured": True, "whole_limit": limit, "lead": None}
    return judge(dataclasses.replace(real.grounds, inflation=Interval(**task["inflation"]), **changes), real.criteria)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--models", type=int, nargs="+", default=[3, 125, 250, 500])
    given = parser.parse_args()
    models, listed, out = copies(given.out, max(given.models)), given.out / "models.txt", given.out / "board"

    def settings(count: int) -> LeaderboardSettings:
        listed.write_text("\n".join(models[:count]))
        return LeaderboardSettings(models=str(listed), tasks=TASKS, limit=4, out=out)

    leaderboard(settings(2))
    rng, (_, real, *rows) = random.Random(0), Board(settings(len(models))).rows()
    for row in rows:
        skill, leaked = rng.uniform(0.3, 0.7), rng.choices(["inflated", "inconclusive", "pass"], [1, 1, 8])[0]
        for at, ((_, stored), (_, model)) in enumerate(zip(row.tasks, real.tasks, strict=True)):
            task = made_up(model.audit.report["tasks"][0], skill, "pass" if at else leaked)
            report = AuditResult.model_validate({**model.audit.report, "tasks": [task], "verdict": task["verdict"]})
            stored.keep(TaskAudit(report=report, judgement=judged(model.audit.judgement, task)), task["flagged"])
    leaderboard(settings(len(models)))

    for count in given.models:
        words = ["leaderboard", "--models", str(settings(count).models), "--tasks", TASKS, "--limit", "4"]
        start = time.perf_counter()
        subprocess.run(
            [sys.executable, "-m", "deconiep_lm_eval", *words, "--out", out], check=True, capture_output=True
        )
        print(f"{count} models: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    main()
