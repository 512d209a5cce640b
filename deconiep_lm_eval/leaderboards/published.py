"""What a folder of the harness's results says of each checkpoint: its scores, and the settings that gave them.

Such a file may come from a stranger. It can say which weights to read and how to prompt them, and never name code.
"""

import json
import logging
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from deconiep_lm_eval.backends.arguments import PROMPT_ARGUMENTS, WEIGHTS_ARGUMENTS, adapter_as_peft, parsed_arguments
from deconiep_lm_eval.harness.files.text_files import read_json
from deconiep_lm_eval.harness.task_spec import PLAIN_OPTIONS, generation_settings
from deconiep_lm_eval.leaderboards.entrants import Entrant, RowSettings
from deconiep_lm_eval.reports.result import TaskResult
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.validation import built

log = logging.getLogger(__name__)

# Scores are shown to three places.
_SAME_SCORE = 5e-4


class PublishedRun(NamedTuple):
    """The published run of one task or group. `samples` are the logs of its generative tasks."""

    scores: dict[str, Any]
    settings: dict[str, Any]
    items: int | None
    samples: list[Path]
    unused: list[str]
    """Its settings that we do not take."""

    def mismatch(self, task: TaskResult) -> str | None:
        """A note with the likely cause, if our plain score on the task differs from the published one."""
        theirs, ours = self.scores.get(task.metric), task.plain.value
        if not isinstance(theirs, int | float) or abs(theirs - ours) <= _SAME_SCORE:
            return None
        causes = [f"it was on {self.items} items, and ours on {task.items}"] * (self.items not in (None, task.items))
        differing = (name for name, value in self.settings.items() if getattr(task.settings, name) != value)
        causes += [f"it had another {name}" for name in differing]
        causes += [f"its {name} is not taken" for name in self.unused]
        why = "; ".join(causes) or "its engine, precision or samples may differ, or the weights have changed"
        return f"On {task.task} our plain score is {ours:.3f}, and the published one {theirs:.3f}: {why}."


@dataclass
class Published:
    """A checkpoint's published runs. `prompt_args` are the model arguments of the newest that shape prompts."""

    entrant: Entrant
    prompt_args: dict[str, Any] = field(default_factory=dict)
    runs: dict[str, PublishedRun] = field(default_factory=dict)


def published_results(folder: Path) -> dict[str, Published]:
    """Each checkpoint's newest run of each task, by `Entrant.weights`. Our own results are left out."""
    if not folder.is_dir():
        raise DeconIEPError(f"--results {folder} is not a folder. Give the one that `lm_eval --output_path` wrote.")
    found: dict[str, Published] = {}
    for path in sorted(folder.rglob("results_*.json"), key=lambda path: path.name):
        try:
            record = read_json(path)
            if record["config"].get("model") in ("deconiep", "estimated_clean") or "deconiep" in record["config"]:
                continue
            given = record["config"]["model_args"]
            given = parsed_arguments(given) if isinstance(given, str) else adapter_as_peft(given)
            entrant = Entrant(str(given["pretrained"]), _taken(given, WEIGHTS_ARGUMENTS))
            prompt_args = _taken(given, [name for name in PROMPT_ARGUMENTS if name != "chat_template_args"])
            runs = dict(_runs(record, path, unused=["chat_template_args"] * bool(given.get("chat_template_args"))))
        except (ValueError, KeyError, TypeError, AttributeError) as error:
            log.warning(f"{path} is left out: it holds no results of a `pretrained` model ({error}).")
            continue
        published = found.setdefault(entrant.weights, Published(entrant))
        published.prompt_args = prompt_args
        published.runs.update(runs)
    return found


def _taken(arguments: dict[str, Any], names: Sequence[str]) -> dict[str, Any]:
    """The named arguments that are set, as if a user had typed them."""
    pairs = [f"{name}={arguments[name]}" for name in names if arguments.get(name) not in (None, "", "main")]
    if any("," in pair for pair in pairs):
        raise DeconIEPError("a comma in an argument would make it several")
    return parsed_arguments(",".join(pairs))


def _runs(record: dict[str, Any], path: Path, unused: list[str]) -> Iterator[tuple[str, PublishedRun]]:
    config, configs = record["config"], record.get("configs") or {}
    given = config.get("gen_kwargs") or {}
    given = generation_settings(given) if isinstance(given, str) else given
    generation = {name: value for name, value in given.items() if name in PLAIN_OPTIONS}
    unused = [*unused, *sorted(given.keys() - generation.keys())]
    unused += ["fewshot_seed"] * (config.get("fewshot_seed", 1234) != 1234)
    shared: dict[str, Any] = {"system_instruction": record.get("system_instruction") or None}
    if record.get("chat_template") is not None:
        shared |= {"apply_chat_template": True, "fewshot_as_multiturn": bool(record.get("fewshot_as_multiturn"))}
    for name, scores in record["results"].items():
        tasks = _leaves(name, record.get("group_subtasks") or {})
        written = [task for task in tasks if configs.get(task, {}).get("output_type") == "generate_until"]
        # The harness leaves a task that is set to 0 shots as it is. Other unequal numbers are the tasks' own.
        shots = {record.get("n-shot", {}).get(task) for task in tasks}
        shots = shots - {0} or shots
        of_task = {"num_fewshot": shots.pop() if len(shots) == 1 else None}
        of_task["gen_kwargs"] = json.dumps(generation) if generation and written else None
        counts = [record.get("n-samples", {}).get(task, {}).get("effective") for task in tasks]
        logs = (f"samples_{Path(task).name}_{path.stem.removeprefix('results_')}.jsonl" for task in written)
        samples = [file for file in map(path.with_name, logs) if file.is_file()]
        settings = built(RowSettings, shared | of_task, "its settings").given
        yield name, PublishedRun({**scores}, settings, sum(counts) if all(counts) else None, samples, unused)


def _leaves(name: str, groups: dict[str, list[str]]) -> list[str]:
    seen, waiting = dict.fromkeys([name]), [name]
    while waiting:
        members = [each for each in groups.get(waiting.pop()) or () if each not in seen]
        seen |= dict.fromkeys(members)
        waiting += members
    return [each for each in seen if not groups.get(each)]
