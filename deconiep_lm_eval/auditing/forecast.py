"""What an audit would read and how much memory it would take, for --dry-run."""

from deconiep_lm_eval.auditing.audit_run import AuditRun
from deconiep_lm_eval.backends.memory import expected_bytes, free_bytes
from deconiep_lm_eval.backends.model import Model
from deconiep_lm_eval.runtime.text_table import Table

_ITEMS_COUNTED = 400


def forecast(run: AuditRun, title: str) -> str:
    rows = []
    for job in run.jobs:
        own, *references = loads = [job.workload(model, _ITEMS_COUNTED) for model in run.models]
        counts = [job.benchmark.tasks[0].config.num_fewshot or 0, len(job.benchmark.items), len(job.controls.questions)]
        counts += [sum(each.tokens for each in loads), sum(each.tokens_written for each in loads)]
        cached = [f"{own.cached:.0%}", f"{references[0].cached:.0%}" if references else "no reference"]
        rows.append([job.name, *(f"{count:,}" for count in counts), *cached])
    header = ["task", "shots", "items", "controls", "tokens to read", "to write, at most"]
    memory = "\n".join(_memory(run, model) for model in run.models)
    return Table(title, [*header, "cached, checkpoint", "cached, reference"], rows, memory).text()


def _memory(run: AuditRun, model: Model) -> str:
    name = f"{model.label}, {model.arguments.get('peft') or model.arguments['pretrained']}"
    if not (lm := model.engine.white_box):
        return f"{name}: its engine sets its own memory."
    need = expected_bytes(lm, run.jobs[0].settings.gradient_checkpointing)
    corrects = model is run.checkpoint and run.reference
    text = f"{name}: {_size(need.weights)} of weights, about {_size(need.reading)} to read"
    text += f" and {_size(need.training)} to correct a leak." if corrects else "."
    if lm.weights_bytes is not None and 0 < (free := free_bytes(lm.device)) < (
        need.training if corrects else need.reading
    ):
        remedy = "Use a smaller dtype, parallelize=True or --gradient-checkpointing."
        return f"{text} Only {_size(free)} are free on {lm.device}. {remedy}"
    return text


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(1, count / 1e6):.0f} MB"
