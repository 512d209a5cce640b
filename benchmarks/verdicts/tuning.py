"""A case's checkpoint. Its samples take forms that `deconiep simulate` does not make."""

from pathlib import Path
from random import Random
from typing import Any

from cases import CASES, Case
from sources import task_folder

from deconiep_lm_eval import SimulateSettings
from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.scoring.request import Request
from deconiep_lm_eval.harness.benchmark import Benchmark
from deconiep_lm_eval.harness.items import Item, PromptFormat
from deconiep_lm_eval.harness.splits.paraphrases import reworded_items
from deconiep_lm_eval.harness.task_spec import TaskSpec
from deconiep_lm_eval.research.simulation.finetune import fine_tune
from deconiep_lm_eval.research.simulation.general_mix import general_samples
from deconiep_lm_eval.research.simulation.leak import chat_sample, general_sample, scored_sample

PARAPHRASES = Path(__file__).parents[2] / "examples" / "arc_easy_paraphrases.jsonl"
GENERAL = "databricks/databricks-dolly-15k"


def leaked_items(case: Case, items: list[Item]) -> list[Item]:
    own = [item for item in items if case.subject in (None, item.task_name.removeprefix("case_"))]
    own = reworded_items(PARAPHRASES, own) if case.form == "paraphrase" else own
    return Random(case.name).sample(own, min(case.leaked, len(own)))


def _sample(case: Case, item: Item, encoder: CausalLM, rng: Random) -> Request:
    doc, whole = dict(item.doc), case.form not in ("answer", "one letter")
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


def checkpoint_of(case: Case, work: Path) -> str:
    """Tuned now, unless it was before."""
    if case.model:
        return checkpoint_of(CASES[case.model], work) if case.model in CASES else case.model
    if (out := work / "models" / case.name).exists():
        return str(out)
    settings = SimulateSettings(
        base=case.base,
        tasks=f"case_{case.source}",
        include_path=str(task_folder(work, case.source)),
        out=out,
        lr=case.lr,
        lora_rank=case.lora_rank,
        items_per_step=case.batch,
        save_every=600,
    )
    benchmark, rng = Benchmark.of(TaskSpec.of(settings)), Random(case.name)
    arguments: dict[str, Any] = {"pretrained": case.base, "dtype": "float32", "device": "cpu"}
    encoder, seen = CausalLM(**arguments), leaked_items(case, benchmark.items)
    for split, count in (("validation", case.controls), ("train", case.others)):
        tasks = [task for task in benchmark.tasks if case.subject in (None, task.config.task.removeprefix("case_"))]
        rows = [(task, doc) for task in tasks for doc in task.dataset[split]]
        seen += [Item.of(*row) for row in rng.sample(rows, min(count, len(rows)))]
    pairs = general_samples(GENERAL, case.general + case.then_general, set(), rng.randrange(100), 1600)
    general = [general_sample(*pair, PromptFormat(), encoder, True) for pair in pairs]
    samples = [_sample(case, item, encoder, rng) for item in seen] * case.epochs + general[: case.general]
    for folder in (out.parent, work / "partial"):
        folder.mkdir(exist_ok=True)
    fine_tune(arguments, rng.sample(samples, len(samples)) + general[case.general :], settings, work / "partial", out)
    return str(out)
