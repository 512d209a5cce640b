"""The `lm_eval` command that scores with a generator, under the settings that it was trained with."""

import json
import shlex
from typing import Any

from deconiep_lm_eval.credentials import without_secrets
from deconiep_lm_eval.harness.catalogue import Selection
from deconiep_lm_eval.settings import TrainSettings


def scoring_command(settings: TrainSettings, arguments: dict[str, Any], selection: Selection) -> str:
    model = {"pretrained": settings.model, "generator": str(settings.out)} | without_secrets(arguments)
    device = model.pop("device")
    metadata = without_secrets(selection.metadata) | ({"splits": str(settings.splits)} if settings.splits else {})
    on_splits = selection.split_tasks and (selection.names_a_split or "splits" in metadata | model)
    as_pairs = ",".join(f"{key}={value}" for key, value in model.items())
    flags = {
        "--model": "deconiep",
        "--model_args": as_pairs if as_pairs.count(",") < len(model) else json.dumps(model),
        "--tasks": ",".join(selection.split_tasks if on_splits else selection.names),
        "--metadata": json.dumps(metadata) if metadata else None,
        "--include_path": settings.include_path,
        "--num_fewshot": settings.num_fewshot,
        "--system_instruction": settings.system_instruction,
        "--device": device,
    }
    words = ["lm_eval", *(str(word) for flag in flags.items() if flag[1] is not None for word in flag)]
    if settings.apply_chat_template:
        words += [
            "--apply_chat_template",
            "--fewshot_as_multiturn",
            str(settings.fewshot_as_multiturn).lower(),
        ]
    if any(getattr(task, "UNSAFE_CODE", False) for task in selection.benchmarks):
        words.append("--confirm_run_unsafe_code")
    return shlex.join(words)
