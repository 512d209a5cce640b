"""--log_samples: every item, in the layout of the harness's own samples files."""

import json
from itertools import groupby
from numbers import Real
from pathlib import Path
from typing import Any

from lm_eval.utils import handle_non_serializable, hash_string, sanitize_list

from deconiep_lm_eval.auditing.audit_run import Finished
from deconiep_lm_eval.auditing.flagged_items import answers_to
from deconiep_lm_eval.harness.grading import Filtered, filtered
from deconiep_lm_eval.runtime.storage import file_name, write_json_lines

# The harness has a time where this ends, and finds the task's name before it. A time would differ on a repeated run.
NAME = "samples_{}_audit.jsonl"


def write_samples(folder: Path, finished: Finished) -> None:
    """A file for each task of a group."""
    questions = finished.job.benchmark.all_questions
    by_task = groupby(
        filtered(questions, finished.measured.responses), lambda each: questions[each.place].item.task_name
    )
    for task, own in by_task:
        samples = (_sample(finished, each) for each in own)
        write_json_lines(folder / NAME.format(file_name(task)), samples, handle_non_serializable)


def _sample(finished: Finished, graded: Filtered) -> dict[str, Any]:
    at, measured, private = graded.place, finished.measured, finished.job.settings.private
    item, requests = finished.job.benchmark.all_questions[at]
    target = str(item.task.doc_to_target(item.doc))
    doc = json.dumps(requests[0].doc, indent=2, default=handle_non_serializable, ensure_ascii=False)
    metrics = {name: own for name, own in graded.metrics.items() if not private or isinstance(own, Real)}
    text = {
        "doc": item.doc,
        "target": target,
        "arguments": {
            f"gen_args_{i}": {f"arg_{j}": argument for j, argument in enumerate(request.args)}
            for i, request in enumerate(requests)
        },
        "resps": sanitize_list([list(samples) for samples in measured.responses[at]]),
        "filtered_resps": sanitize_list(graded.responses),
        "target_hash": hash_string(target),  # That of a short answer is as good as its text.
    }
    ours = {
        "flagged": measured.decisions[at].openness > 0,
        "probability": round(measured.gate.probability(measured.surveyed[at].observation.familiarity), 4),
        "metric": measured.metric,
    }
    return {
        "doc_id": measured.doc_ids[at],
        **{name: type(own)() if private else own for name, own in text.items()},
        "filter": graded.filter,
        "metrics": list(metrics),
        "doc_hash": hash_string(doc),
        "prompt_hash": hash_string(requests[0].args[0]),
        **metrics,
        "deconiep": ours | answers_to(measured, at, private),
    }
