"""The `lm_eval` command that scores with a generator, under the settings that it was trained with."""

from typing import Any

from deconiep_lm_eval.config import TrainSettings
from deconiep_lm_eval.harness.catalogue import Selection
from deconiep_lm_eval.runtime.credentials import without_secrets
from deconiep_lm_eval.runtime.shell import command_line


def scoring_command(settings: TrainSettings, arguments: dict[str, Any], selection: Selection) -> str:
    model = {"pretrained": settings.model, "generator": str(settings.out)} | without_secrets(arguments)
    device = model.pop("device")
    metadata = without_secrets(selection.metadata) | ({"splits": str(settings.splits)} if settings.splits else {})
    on_splits = selection.split_tasks and (selection.names_a_split or "splits" in metadata | model)
    as_pairs = ",".join(f"{key}={value}" for key, value in model.items())
    flags = {
        "model_args": as_pairs if as_pairs.count(",") < len(model) else model,
        "tasks": ",".join(selection.split_tasks if on_splits else selection.names),
        "confirm_run_unsafe_code": any(getattr(task, "UNSAFE_CODE", False) for task in selection.benchmarks) or None,
    }
    return command_line(
        "lm_eval --model deconiep", flags | {"metadata": metadata, "device": device} | settings.prompt_flags()
    )
