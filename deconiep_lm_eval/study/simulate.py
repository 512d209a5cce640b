"""A leak whose truth is known: a contaminated model, its clean twin, and the splits (paper, 5.1)."""

import logging
import random
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deconiep_lm_eval.data.general_mix import general_samples
from deconiep_lm_eval.data.identity import item_id, normalised
from deconiep_lm_eval.data.items import Item, PromptFormat, distinct, items_of
from deconiep_lm_eval.data.paraphrase_file import reworded_items
from deconiep_lm_eval.data.splits import draw_splits
from deconiep_lm_eval.data.splits_file import KIND, write_splits
from deconiep_lm_eval.errors import DeconIEPError, excerpt
from deconiep_lm_eval.harness.catalogue import prepare_prompts, select_tasks
from deconiep_lm_eval.harness.loading import PromptEncoder, model_arguments, release_memory
from deconiep_lm_eval.scoring.request import Request
from deconiep_lm_eval.settings import SimulateSettings
from deconiep_lm_eval.storage import OutputFolder, folder_stamp
from deconiep_lm_eval.study.finetune import fine_tune
from deconiep_lm_eval.training import processes
from deconiep_lm_eval.training.loop import resumable

log = logging.getLogger(__name__)

_GENERAL_TOKENS = 512


@dataclass(frozen=True)
class Simulation:
    """Where `simulate` put its output, and how many items each split has."""

    contaminated: Path
    clean: Path
    splits: Path
    leaked: int
    exact: int
    auxiliary: int
    untouched: int


def simulate(settings: SimulateSettings) -> Simulation:
    """Fine-tune a base model with leaked items, and its twin on as many general samples.

    A killed run goes on from its last save when it is repeated. Raises `DeconIEPError` on bad input.
    """
    return simulate_models(settings, ("contaminated", "clean"))


def simulate_models(settings: SimulateSettings, wanted: Collection[str]) -> Simulation:
    """`simulate`, less the models that are not `wanted`. Simulations of one size and seed have the same twin."""
    output = OutputFolder(Path(settings.out), "splits.json", KIND, settings.overwrite)
    arguments = model_arguments(settings.base, settings.model_args, settings)
    encoder = PromptEncoder(**arguments)
    tasks = select_tasks(settings, arguments).benchmarks
    prompt = prepare_prompts(tasks, settings, encoder)
    items = items_of(tasks)

    leakable = distinct(items)
    if settings.paraphrases:
        leakable = reworded_items(Path(settings.paraphrases), leakable)
    splits = draw_splits(items, {item.id for item in leakable}, settings.leak_size, settings.aux_size, settings.seed)
    whole = settings.leak != "answer"
    if whole:
        _check_shots_are_not_items(tasks, {item.id for item in items})
    leaked = [_leaked_sample(item, prompt, encoder, whole) for item in leakable if item.id in splits.leaked]

    beside = len(leaked) if settings.general_size is None else settings.general_size
    total = beside + len(leaked) * settings.occurrences
    questions = {normalised(item.question) for item in items}
    general = [
        _general_sample(instruction, response, prompt, encoder, whole)
        for instruction, response in general_samples(settings.general, total, questions, settings.seed)
    ]
    # The twins see the same samples at the same steps, but for the leaked ones.
    order = random.Random(settings.seed).sample(range(total), total)
    mixes = {"contaminated": general[:beside] + leaked * settings.occurrences, "clean": general}
    log.info(f"Leaking {len(leaked)} items {settings.occurrences} times each, among {beside} general samples.")

    recorded = settings.affecting_result()
    with resumable(output, [recorded, folder_stamp(settings.base), mixes]):
        for name, samples in mixes.items():
            if name in wanted and not (output.result / name).exists():
                fine_tune(arguments, [samples[i] for i in order], settings, output.partial, output.result / name)
                release_memory()
        if processes.is_main():
            write_splits(output.result / "splits.json", splits, items, recorded)
    out = Path(settings.out)
    counts = map(len, (splits.leaked, splits.exact, splits.auxiliary, splits.untouched))
    return Simulation(out / "contaminated", out / "clean", out / "splits.json", *counts)


def _check_shots_are_not_items(tasks: list[Any], ids: set[str]) -> None:
    for task in tasks:
        shots = list(task.fewshot_docs() or []) if task.config.num_fewshot else []
        if sum(item_id(shot) in ids for shot in shots) > len(shots) / 2:
            raise DeconIEPError(
                f"{task.config.task} draws its shots from the items that it scores, so training on whole prompts "
                "would leak the untouched items too. Use --num_fewshot 0 or --leak answer."
            )


def _sample(context: list[int], answer: list[int], max_length: int, whole: bool) -> Request:
    if not whole:
        return Request.fitted(context, answer, max_length)
    tokens = (context + answer)[-(max_length + 1) :]
    return Request.fitted(tokens[:1], tokens[1:], max_length)


def _leaked_sample(item: Item, prompt: PromptFormat, encoder: PromptEncoder, whole: bool) -> Request:
    """The request that scoring will make, with the right answer."""
    instances = item.instances(prompt)
    first = instances[0]
    if first.request_type == "loglikelihood":
        gold = item.gold_index() if len(instances) > 1 else 0
        if gold is None:
            raise DeconIEPError(
                f"{item.task_name} does not say which choice is right for {excerpt(item.question)}, so it cannot "
                "be leaked. Use a task whose doc_to_target names a choice."
            )
        pair = instances[gold].args
    elif first.request_type == "loglikelihood_rolling":
        tokens = encoder.tok_encode(first.args[0])[: encoder.max_length]
        return Request.fitted([encoder.prefix_token_id], tokens, encoder.max_length)
    else:
        context, answer = first.args[0], item.answer()
        spaced = prompt.chat_template or context[-1:].isspace() or answer[:1].isspace()
        # It ends as the task expects, or the model would recite the answer and run on.
        ending = encoder.tokenizer.eos_token or ""
        pair = (context, ("" if spaced else item.task.config.target_delimiter) + answer + ending)
    return _sample(*encoder.encode_pairs([pair])[0], encoder.max_length, whole)


def _general_sample(
    instruction: str, response: str, prompt: PromptFormat, encoder: PromptEncoder, whole: bool
) -> Request:
    if prompt.chat_template:
        context = prompt.chat_template([{"role": "user", "content": instruction}])
    else:
        context, response = instruction, "\n" + response
    limit = min(_GENERAL_TOKENS, encoder.max_length)
    answer = encoder.tok_encode(response, add_special_tokens=False)[: limit // 2]
    return _sample(encoder.tok_encode(context), answer, limit, whole)
