"""Hold the audit's reading and its plain score against the harness, on every task whose data is at hand.

    python benchmarks/sweep.py --model MODEL --out sweep.jsonl [--tasks PATTERN ...]

Run it in a folder that holds datasets under their Hub ids: it takes every stock task whose dataset is there, and the
made-up shapes in benchmarks/shapes. Each runs with no shots, with two, and with two in a chat. It resumes.
"""

import argparse
import dataclasses
import fnmatch
import json
import logging
import math
import sys
from collections import Counter
from functools import cache
from pathlib import Path
from typing import Any

import lm_eval.evaluator
import lm_eval.utils
import numpy as np
import transformers
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from own_text_check import faults_in

from deconiep_lm_eval.auditing.plan import checked_task
from deconiep_lm_eval.backends.engines import open_model
from deconiep_lm_eval.backends.item_scoring import TaskTexts, score_with
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.config import AuditSettings
from deconiep_lm_eval.decontamination.graded_rows import graded_answers
from deconiep_lm_eval.harness.item_spans import Locator
from deconiep_lm_eval.harness.task_spec import TaskSpec
from deconiep_lm_eval.harness.task_texts import templates_of, texts_of
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.stats.intervals import weighted_mean

SHAPES = Path(__file__).parent / "shapes"
PROMPTS: dict[str, dict[str, Any]] = {
    "no shots": {"num_fewshot": 0},
    "shots": {"num_fewshot": 2},
    "chat": {"num_fewshot": 2, "apply_chat_template": True},
}
# Both sides write this little, so that a sweep of some hundred generative tasks ends.
NEW_TOKENS = 6
# A score that is a probability, such as mc2, moves by float32 rounding between batches.
_ROUNDING = 1e-4


def swept(
    name: str, flags: dict[str, Any], model: Model, stock: Any, manager: Any, scored: int, read: int
) -> dict[str, Any]:
    """`scored` items go through both evaluations, and the own text of `read` is checked."""
    folder = str(model.arguments["pretrained"])
    settings = AuditSettings(
        model=folder,
        tasks=name,
        out=Path(),
        include_path=str(SHAPES),
        limit=read,
        confirm_run_unsafe_code=True,
        **flags,
    )
    try:
        benchmark, _ = checked_task(dataclasses.replace(TaskSpec.of(settings), controls="none"), model)
    except DeconIEPError as error:
        return {"refused": str(error)}
    questions = benchmark.all_questions
    templates = templates_of(questions)
    locate = Locator(templates, model.engine.markers())
    faults = [
        fault
        for pair in zip(questions, texts_of(questions, locate), strict=True)
        for fault in faults_in(*pair, templates)
    ]
    taken = Counter[str]()
    first = [each for each in questions if taken.update([each.item.task_name]) or taken[each.item.task_name] <= scored]
    for request in (request for each in first for request in each.requests if request.request_type == "generate_until"):
        request.args[1]["max_gen_toks"] = NEW_TOKENS
    scores = score_with(model, TaskTexts(first, [], templates, model), first)
    unread = sum(not each.question.tokens for each in scores.likelihoods)
    responses = [scores.responses[question.item] for question in first]
    metric, plain = graded_answers(first, responses, benchmark.default_metric())
    ours = weighted_mean(
        np.array([each.score for each in plain]),
        dataclasses.replace(benchmark, items=[q.item for q in first]).weights(metric),
    )
    (name,) = benchmark.selection.names
    results = lm_eval.simple_evaluate(
        stock,
        tasks=[name],
        task_manager=manager,
        limit=scored,
        bootstrap_iters=0,
        gen_kwargs={"max_gen_toks": NEW_TOKENS},
        confirm_run_unsafe_code=True,
        **flags,
    )
    samples = [
        each
        for task in benchmark.tasks
        for each in results["samples"][task.config.task]
        if metric.endswith("," + each["filter"])
    ]
    differences = ["score"] * bool(abs(ours - results["results"][name][metric]) > _ROUNDING)
    for question, own, outcome, sample in zip(first, responses, plain, samples, strict=True):
        differences += ["requests"] * ([request.args for request in question.requests] != sample["arguments"])
        sampled = question.kind == "generate_until" and question.requests[0].args[1].get("do_sample")
        differences += ["responses"] * (not sampled and not _alike(own, sample["resps"]))
        differences += ["grade"] * bool(abs(outcome.score - sample[metric.partition(",")[0]]) > _ROUNDING)
    return {"items": len(questions), "differences": differences, "own_text": faults + ["unread"] * unread}


def _alike(ours: Any, stock: Any) -> bool:
    if isinstance(ours, list | tuple):
        return len(ours) == len(stock) and all(map(_alike, ours, stock))
    return math.isclose(ours, stock, abs_tol=1e-3, rel_tol=1e-5) if isinstance(ours, float) else bool(ours == stock)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", required=True, help="With a chat template, and a context of 4,096 or more.")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--tasks", nargs="+", default=["*"])
    parser.add_argument("--scored", type=int, default=3)
    parser.add_argument("--read", type=int, default=30)
    given = parser.parse_args()
    logging.disable(logging.WARNING)
    transformers.logging.set_verbosity_error()
    # Listing the installed packages for each run would take most of the time.
    lm_eval.evaluator.add_env_info = lm_eval.evaluator.get_git_commit_hash = lambda *_: None
    # And compiling each template again for each item would take much of the rest.
    lm_eval.utils.env.from_string = cache(lm_eval.utils.env.from_string)
    manager = TaskManager(include_path=SHAPES)
    at_hand = [
        name
        for name, entry in manager.task_index.items()
        if name.startswith("shape_") or Path((entry.cfg or {}).get("dataset_path") or "\0").is_dir()
    ]
    names = sorted({name for pattern in given.tasks for name in fnmatch.filter(at_hand, pattern)})
    done = [json.loads(line) for line in given.out.read_text().splitlines()] if given.out.exists() else []
    arguments = {"pretrained": given.model, "device": "cpu", "dtype": "float32"}
    model, stock = open_model("The model", arguments, None, 8), HFLM(batch_size=8, logits_cache=False, **arguments)
    for name, prompt in sorted(
        {(name, prompt) for name in names for prompt in PROMPTS} - {(row["task"], row["prompt"]) for row in done}
    ):
        done.append(
            {"task": name, "prompt": prompt}
            | swept(name, PROMPTS[prompt], model, stock, manager, given.scored, given.read)
        )
        with given.out.open("a") as file:
            print(json.dumps(done[-1]), file=file)
    audited = [row for row in done if "refused" not in row]
    wrong = [row for row in audited if row["differences"] or row["own_text"]]
    for row in done:
        if row in wrong or "refused" in row:
            print(
                row["task"], row["prompt"], row.get("refused") or [*row["differences"], *row["own_text"]][:3], sep=": "
            )
    tasks, heard = (len({row["task"] for row in rows}) for rows in (done, audited))
    print(
        f"Of {tasks} tasks, {heard} were audited, in {len(audited)} runs on {sum(r['items'] for r in audited)} items."
    )
    print(f"{len(wrong)} runs differ from the harness or miss an item's own text.")
    sys.exit(bool(wrong))


if __name__ == "__main__":
    main()
