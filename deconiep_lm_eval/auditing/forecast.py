"""What an audit would score and how much memory it would take, for --dry-run."""

from deconiep_lm_eval.auditing.plan import AuditPlan
from deconiep_lm_eval.auditing.workload import workload
from deconiep_lm_eval.backends.memory import expected_bytes, free_bytes
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.runtime.text_table import Table

_ITEMS_COUNTED = 400


def forecast(plan: AuditPlan, title: str) -> str:
    """A table of each task's work, and a line on each model's memory."""
    rows = []
    for task in plan.tasks:
        checkpoint, *references = loads = [workload(task.texts, model, _ITEMS_COUNTED) for model in plan.models]
        counts = [
            task.benchmark.tasks[0].config.num_fewshot or 0,
            len(task.benchmark.items),
            len(task.controls.questions),
        ]
        counts += [sum(each.tokens for each in loads), sum(each.tokens_written for each in loads)]
        cached = [f"{checkpoint.cached:.0%}", f"{references[0].cached:.0%}" if references else "no reference"]
        rows.append([task.name, *(f"{count:,}" for count in counts), *cached])
    header = ["task", "shots", "items", "controls", "tokens to read", "to write, at most"]
    memory = "\n".join(_memory(plan, model) for model in plan.models)
    return Table(title, [*header, "cached, checkpoint", "cached, reference"], rows, memory).text()


def _memory(plan: AuditPlan, model: Model) -> str:
    name = f"{model.label}, {model.arguments.get('peft') or model.arguments['pretrained']}"
    if not (lm := model.engine.white_box):
        return f"{name}: its engine sets its own memory."
    need = expected_bytes(lm, plan.tasks[0].settings.gradient_checkpointing)
    corrects = model is plan.checkpoint and plan.reference
    text = f"{name}: {_size(need.weights)} of weights, about {_size(need.scoring)} to read"
    text += f" and {_size(need.training)} to correct a leak." if corrects else "."
    if lm.weights_bytes is not None and 0 < (free := free_bytes(lm.device)) < (
        need.training if corrects else need.scoring
    ):
        remedy = "Use a smaller dtype, parallelize=True or --gradient-checkpointing."
        return f"{text} Only {_size(free)} are free on {lm.device}. {remedy}"
    return text


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(1, count / 1e6):.0f} MB"
