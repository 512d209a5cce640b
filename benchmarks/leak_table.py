"""Measure the tables of docs/results.md on the checkpoints that checkpoints.py made. It resumes.

    python benchmarks/leak_table.py --runs RUNS [CASE ...]

Each case is a real audit, in RUNS/audits, or uses the generator of one.
Its answers are then set beside those of the clean twin.
"""

import argparse
import dataclasses
import json
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from tables import print_tables

from deconiep_lm_eval import AuditSettings, DeconIEPLM, audit, train
from deconiep_lm_eval.data.items import items_of
from deconiep_lm_eval.detection.own_text import Locator
from deconiep_lm_eval.detection.signals import signals
from deconiep_lm_eval.harness.catalogue import Catalogue
from deconiep_lm_eval.harness.reader import Reader
from deconiep_lm_eval.storage import write_json
from deconiep_lm_eval.training.job import Job
from deconiep_lm_eval.verdicts.audit import task_job
from deconiep_lm_eval.verdicts.measurement import Scoring, limited, measure
from deconiep_lm_eval.verdicts.outcomes import StoredLM, outcomes

HERE = Path(__file__).parent
BASE, WEAKER = "HuggingFaceTB/SmolLM2-135M", "EleutherAI/pythia-70m"
PARAPHRASES = HERE.parent / "examples" / "arc_easy_paraphrases.jsonl"


class Case(NamedTuple):
    """`scored` is another task to score with the generator of `task`. With no `twin`, nothing leaked."""

    checkpoint: str
    twin: str | None = None
    task: str = "arc_report"
    limit: int | None = None
    reference: str = BASE
    scored: str | None = None
    scored_limit: int | None = None


CASES = {
    "whole": Case("whole", "twin-long"),
    "semantic": Case("whole", "twin-long", scored="deconiep_arc_easy_semantic", scored_limit=500),
    "piqa": Case("whole", scored="piqa", scored_limit=500),
    "answer": Case("answer", "twin-short", limit=800),
    "once": Case("once", "twin-short"),
    "tenth": Case("tenth", "twin-short"),
    "better": Case("whole", "twin-long", limit=600, reference=WEAKER),
    "twin": Case("twin-long"),
    "honest": Case("honest", limit=1000),
    "instruct": Case(f"{BASE}-Instruct", limit=600),
    "weaker": Case("twin-long", limit=600, reference=WEAKER),
    "truthfulqa": Case("truthfulqa", "twin-short", "truthfulqa_mc1", limit=500),
    "mmlu": Case("formats", "twin-short", "mmlu_three"),
    "written": Case("formats", "twin-short", "arc_written"),
}


def folder_of(name: str, runs: Path) -> str:
    return name if "/" in name else str(runs / name / ("clean" if name.startswith("twin") else "contaminated"))


def other_task(job: Job, case: Case, runs: Path) -> Job:
    splits = json.loads((runs / case.checkpoint / "splits.json").read_text(encoding="utf-8"))
    write_json(runs / "splits.json", splits | {"tasks": {"arc_easy": splits["tasks"][case.task]}})
    metadata = {"splits": str(runs / "splits.json"), "paraphrases": str(PARAPHRASES)}
    tasks = Catalogue(None, metadata if case.twin else {}).load([str(case.scored)])
    selection = dataclasses.replace(job.selection, benchmarks=tasks)
    return limited(dataclasses.replace(job, selection=selection, pool=items_of(tasks)), case.scored_limit)


def run(case: Case, runs: Path, ungated: bool) -> dict[str, Any]:
    out = runs / "audits" / Path(case.checkpoint).name
    settings = AuditSettings(
        model=folder_of(case.checkpoint, runs),
        reference=case.reference,
        tasks=case.task,
        include_path=str(HERE / "tasks"),
        limit=case.limit,
        batch_size=16,
        out=out,
    )
    job, limit, report = task_job(settings, case.task, out), case.limit, None
    if case.scored:
        if not Path(job.settings.out).exists():
            train(job.settings)
        job, limit = other_task(job, case, runs), case.scored_limit
    else:
        report = {key: value for key, value in audit(settings)["tasks"][0].items() if key != "flagged"}
    measured = measure(job, Scoring(out / "scores", limit))
    answers = {name: getattr(measured, name) for name in ("plain", "decontaminated", "reference")}
    leaked = np.zeros(len(job.pool), dtype=bool)
    if case.twin:
        twin = Reader.of(
            "The twin",
            job.arguments | {"pretrained": folder_of(case.twin, runs)},
            runs / "audits" / case.twin / "scores",
            16,
        )
        locate = Locator(measured.gate.templates, job.encoder.markers)
        answers["twin"] = outcomes(StoredLM(twin, locate, job.encoder), job, limit)[1]
        splits = json.loads((runs / case.checkpoint / "splits.json").read_text(encoding="utf-8"))["tasks"]
        ids = {id_ for sets in splits.values() for id_ in sets["leaked"]}
        leaked = np.array([bool(case.scored) or item.id in ids for item in job.pool])
    if ungated:
        answers["ungated"] = without_gate(job, limit, out / "ungated")
    return {
        "report": report,
        "strength": measured.gate.strength,
        "leaked": leaked.tolist(),
        "opened": [decision.openness > 0 for decision in measured.decisions],
        "reached": [decision.reached for decision in measured.decisions],
        "detectors": [signals(p.question, p.answers, o.checkpoint, o.reference) for _, p, o in measured.surveyed],
        **answers,
    }


def without_gate(job: Job, limit: int | None, out: Path) -> list[Any]:
    if not out.exists():
        train(dataclasses.replace(job.settings, gate="off", out=out, aux_size=200, epochs=2))
    trained = set(json.loads((out / "config.json").read_text(encoding="utf-8"))["trained_items"])
    found = outcomes(DeconIEPLM(generator=out, batch_size=16, **job.arguments), job, limit)[1]
    return [(np.nan, "") if item.id in trained else each for item, each in zip(job.pool, found, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--runs", type=Path, required=True)
    given = parser.parse_args()
    files = {name: given.runs / f"{name}.json" for name in CASES}
    for name in given.cases:
        if not files[name].exists():
            write_json(files[name], run(CASES[name], given.runs, ungated=name == "truthfulqa"))
    print_tables({name: json.loads(file.read_text(encoding="utf-8")) for name, file in files.items() if file.exists()})


if __name__ == "__main__":
    main()
