"""How a model does on each item, by the harness's own evaluation and metrics."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from lm_eval.api.model import LM
from lm_eval.evaluator import evaluate

from deconiep_lm_eval.data.items import Item
from deconiep_lm_eval.detection.own_text import Locator
from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.harness.loading import CausalLM
from deconiep_lm_eval.harness.probes import Probe, sibling_groups
from deconiep_lm_eval.harness.reader import Reader
from deconiep_lm_eval.scoring.refinement import picks
from deconiep_lm_eval.training.job import Job


class Outcome(NamedTuple):
    score: float
    answer: str


class StoredLM(LM):
    """A plain model that answers from its reader's store where it can. `encoder` lays out the chats."""

    def __init__(self, reader: Reader, locate: Locator, encoder: CausalLM) -> None:
        super().__init__()
        self._reader, self._locate, self._encoder = reader, locate, encoder
        self.apply_chat_template = encoder.apply_chat_template

    @property
    def tokenizer_name(self) -> str:
        return str(self._encoder.tokenizer_name)

    def loglikelihood(self, requests: list[Any]) -> list[tuple[float, bool]]:
        groups = sibling_groups(requests)
        probes = [Probe.of([requests[index].args for index in group], self._locate) for group in groups]
        answers = {
            index: reading.answers[probe.pairs.index(requests[index].args)]
            for group, probe, reading in zip(groups, probes, self._reader.read(probes), strict=True)
            for index in group
        }
        return [(answers[index].total, answers[index].greedy) for index in range(len(requests))]

    def loglikelihood_rolling(self, requests: list[Any]) -> list[float]:
        return self._reader.responses("loglikelihood_rolling", requests)

    def generate_until(self, requests: list[Any]) -> list[str]:
        return self._reader.responses("generate_until", requests)


def item_metrics(task: Any) -> list[str]:
    """The task's metrics that are means over items, where more is better."""
    aggregations = task.aggregation() if task.OUTPUT_TYPE != "loglikelihood_rolling" else {}
    means = [name for name, function in aggregations.items() if getattr(function, "__name__", "") == "mean"]
    if not (usable := [name for name in means if task.higher_is_better().get(name) is not False]):
        raise DeconIEPError(
            f"{task.config.task} has no metric that is a mean over its items, such as acc or exact_match, so it "
            "cannot be audited or compared. `deconiep train` and `lm_eval --model deconiep` still score it."
        )
    return usable


def outcomes(
    lm: Any, job: Job, limit: int | None = None, metric: str | None = None, unsafe: bool = False
) -> tuple[str, list[Outcome]]:
    """The metric, as `name,filter`, and an outcome for each item of the job's pool."""
    tasks, settings = {task.config.task: task for task in job.selection.benchmarks}, job.settings
    job.reseed_shots()
    torch.manual_seed(settings.seed)
    samples = evaluate(
        lm=lm,
        task_dict={"tasks": tasks, "groups": {}},
        limit=limit,
        bootstrap_iters=0,
        system_instruction=settings.system_instruction,
        apply_chat_template=settings.apply_chat_template,
        fewshot_as_multiturn=settings.fewshot_as_multiturn and settings.apply_chat_template,
        confirm_run_unsafe_code=unsafe,
    )["samples"]
    name, chosen_filter = _chosen_metric(tasks, samples, metric)
    flat = [sample for task in tasks for sample in samples[task] if sample["filter"] == chosen_filter]
    found = [_outcome(item, sample, name) for item, sample in zip(job.pool, flat, strict=True)]
    return f"{name},{chosen_filter}", found


def _chosen_metric(tasks: dict[str, Any], samples: dict[str, Any], given: str | None) -> tuple[str, str]:
    """The first that every task has, of those that `given` allows."""
    offers = []
    for name, task in tasks.items():
        usable, declared = item_metrics(task), task.aggregation()
        # A metric's function may report under names of its own, such as pass@1.
        pairs = ((key, sample["filter"]) for sample in samples[name] for key in sample["metrics"])
        offers.append([pair for pair in dict.fromkeys(pairs) if pair[0] in usable or pair[0] not in declared])
    common = [pair for pair in offers[0] if all(pair in offer for offer in offers)]
    if fitting := [pair for pair in common if given in (None, pair[0], ",".join(pair))]:
        return fitting[0]
    if not common:
        raise DeconIEPError("The tasks of this group share no metric. Name them one by one in --tasks.")
    raise DeconIEPError(f"The task has no metric '{given}'. Use --metric {' or '.join(map(','.join, common))}.")


def _outcome(item: Item, sample: dict[str, Any], metric: str) -> Outcome:
    score = sample[metric]
    if isinstance(score, Sequence | dict) or not -1e-6 <= score <= 1 + 1e-6:
        raise DeconIEPError(f"{item.task_name}'s {metric} is not a number from 0 to 1. Choose another with --metric.")
    responses = [response[0] for response in sample["resps"]]
    if isinstance(responses[0], str):
        answer = responses[0]
    elif len(choices := item.choices()[: len(responses)]) > 1:
        answer = choices[picks([total for total, _ in responses[: len(choices)]], choices)[metric == "acc_norm"]]
    else:
        answer = f"log-likelihood {responses[0][0]:.1f}"
    return Outcome(min(1.0, max(0.0, float(score))), answer)
