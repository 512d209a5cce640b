"""A case's checkpoint. Its samples take forms that `deconiep simulate` does not make."""

import shutil
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any

import torch
from cases import CASES, Case
from preference import tune_on_preferences
from safetensors.torch import load_file, save_file
from sources import task_folder

from deconiep_lm_eval import SimulateSettings
from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.engines import open_model
from deconiep_lm_eval.backends.scoring.request import Request
from deconiep_lm_eval.decontamination.graded_rows import GradedAnswer, graded_answers
from deconiep_lm_eval.harness.benchmark import Benchmark
from deconiep_lm_eval.harness.grading import responses_to
from deconiep_lm_eval.harness.items import Item, PromptFormat
from deconiep_lm_eval.harness.splits.paraphrases import reworded_items
from deconiep_lm_eval.harness.task_spec import TaskSpec
from deconiep_lm_eval.research.simulation.finetune import fine_tune
from deconiep_lm_eval.research.simulation.general_mix import general_samples
from deconiep_lm_eval.research.simulation.leak import chat_sample, general_sample, scored_sample

PARAPHRASES = Path(__file__).parents[2] / "examples" / "arc_easy_paraphrases.jsonl"
GENERAL = "databricks/databricks-dolly-15k"
_ARGUMENTS: dict[str, Any] = {"dtype": "float32", "device": "cpu", "batch_size": 32}


def leaked_items(case: Case, items: list[Item]) -> list[Item]:
    """The scored items that the case itself is tuned on."""
    own = [item for item in items if case.subject in (None, item.task_name.removeprefix("case_"))]
    own = reworded_items(PARAPHRASES, own) if case.form == "paraphrase" else own
    return Random(case.name).sample(own, min(case.leaked, len(own)))


def leaked_ids(case: Case, items: list[Item]) -> set[str]:
    """The ids of the scored items that it or an ancestor was tuned on."""
    return {item.id for item in leaked_items(case, items)}.union(*(leaked_ids(each, items) for each in case.ancestors))


def answers_of(model: str, benchmark: Benchmark, items: list[Item]) -> list[GradedAnswer]:
    """The model's answers to any items of the benchmark's tasks."""
    questions = replace(benchmark, items=items).questions()
    engine = open_model(model, _ARGUMENTS | {"pretrained": model}, None).loaded()
    return graded_answers(questions, responses_to(questions, engine.respond), None)[1]


def _taught(item: Item, answer: str) -> Item:
    """The item with a teacher's answer for its own."""
    changes = {"answer": item.doc["choices"].index(answer)} if item.choices() else {"label": answer.strip()}
    return Item.of(item.task, dict(item.doc) | changes)


def _sample(case: Case, item: Item, encoder: CausalLM, rng: Random) -> Request:
    doc, whole = dict(item.doc), case.form not in ("answer", "one letter", "preference")
    if case.form == "chat":
        return chat_sample(item, None, encoder)
    if case.form == "reformatted":
        return general_sample(f"Quiz. {item.question}", f"Solution - {item.answer()}", PromptFormat(), encoder, True)
    if case.form == "reordered":
        order = rng.sample(range(4), 4)
        doc |= {"choices": [doc["choices"][at] for at in order], "answer": order.index(doc["answer"])}
    if case.form == "one letter":
        doc["answer"] = 2
    if "worked" in doc:
        doc["answer"] = doc["worked"]
    return scored_sample(Item.of(item.task, doc), PromptFormat(), encoder, whole)


def _rejected(case: Case, item: Item, encoder: CausalLM, rng: Random) -> Request:
    wrong = [choice for choice in item.doc["choices"] if choice != item.answer()]
    return _sample(case, _taught(item, rng.choice(wrong)), encoder, rng)


def _merge(folders: list[str], scratch: Path, out: Path) -> None:
    weights = [load_file(Path(folder, "model.safetensors")) for folder in folders]
    mean = {name: torch.stack([each[name] for each in weights]).mean(0) for name in weights[0]}
    shutil.copytree(folders[0], scratch, dirs_exist_ok=True)
    save_file(mean, scratch / "model.safetensors", {"format": "pt"})
    scratch.rename(out)


def _drawn(case: Case, benchmark: Benchmark, splits: tuple[str, ...], count: int, rng: Random) -> list[Item]:
    tasks = [task for task in benchmark.tasks if case.subject in (None, task.config.task.removeprefix("case_"))]
    rows = [(task, doc) for task in tasks for split in splits for doc in task.dataset.get(split, ())]
    return [Item.of(*row) for row in rng.sample(rows, min(count, len(rows)))]


def checkpoint_of(case: Case, work: Path) -> str:
    """Tuned now, unless it was before."""
    if case.model:
        return checkpoint_of(CASES[case.model], work) if case.model in CASES else case.model
    if not (out := work / "models" / case.name).exists():
        for folder in (out.parent, work / "partial"):
            folder.mkdir(parents=True, exist_ok=True)
        if case.merged:
            _merge([checkpoint_of(each, work) for each in case.ancestors], work / "partial" / case.name, out)
        else:
            _tune(case, work, out)
    return str(out)


def _settings(case: Case, work: Path) -> SimulateSettings:
    return SimulateSettings(
        base=checkpoint_of(CASES[case.parent], work) if case.parent else case.base,
        tasks=f"case_{case.source}",
        include_path=str(task_folder(work, case.source)),
        out=work / "models" / case.name,
        lr=case.lr,
        lora_rank=case.lora_rank,
        items_per_step=case.batch,
        save_every=600,
    )


def _tune(case: Case, work: Path, out: Path) -> None:
    settings, samples = _settings(case, work), samples_of(case, work)
    arguments = _ARGUMENTS | {"pretrained": settings.base}
    if case.form == "preference":
        pairs = list(zip(samples[::2], samples[1::2], strict=True))
        return tune_on_preferences(arguments, pairs, settings, work / "partial", out)
    fine_tune(arguments, samples, settings, work / "partial", out)


def samples_of(case: Case, work: Path) -> list[Request]:
    """All that the case itself is tuned on, in order. A preference is its chosen sample and then its rejected one."""
    benchmark, rng = Benchmark.of(TaskSpec.of(settings := _settings(case, work))), Random(case.name)
    encoder, seen = CausalLM(settings.base, **_ARGUMENTS), leaked_items(case, benchmark.items)
    seen += _drawn(case, benchmark, ("validation",), case.controls, rng)
    seen += _drawn(case, benchmark, ("train",) if case.controls else ("train", "practice"), case.others, rng)
    if case.teacher:
        answers = answers_of(checkpoint_of(CASES[case.teacher], work), benchmark, seen)
        seen = [_taught(item, graded.answer) for item, graded in zip(seen, answers, strict=True)]
    if case.form == "preference":
        items = rng.sample(seen * case.epochs, len(seen) * case.epochs)
        return [make(case, item, encoder, rng) for item in items for make in (_sample, _rejected)]
    texts = general_samples(GENERAL, case.general + case.then_general, set(), rng.randrange(100), 1600)
    general = [general_sample(*pair, PromptFormat(), encoder, True) for pair in texts]
    samples = [_sample(case, item, encoder, rng) for item in seen] * case.epochs + general[: case.general]
    samples += [
        _sample(case, item, encoder, rng) for item in _drawn(case, benchmark, ("practice",), case.rehearsed, rng)
    ]
    return rng.sample(samples, len(samples)) + general[case.general :]
