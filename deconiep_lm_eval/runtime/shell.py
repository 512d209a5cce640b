"""Commands that we print for a user to run."""

import json
import shlex
from collections.abc import Mapping
from typing import Any

from deconiep_lm_eval.config import FittingSettings
from deconiep_lm_eval.runtime.credentials import without_secrets


def command_line(program: str, flags: Mapping[str, Any]) -> str:
    """A flag of None is left out, and a true one stands alone. No credential is shown."""
    words = program.split()
    for name, value in flags.items():
        if isinstance(value, bool):
            words.append(f"--{name}" if value else f"--{name}=false")
        elif value is not None:
            value = without_secrets(value if isinstance(value, dict) else str(value))
            words += [f"--{name}", json.dumps(value) if isinstance(value, dict) else value] if value else []
    return shlex.join(words)


def prompt_flags(settings: FittingSettings) -> dict[str, Any]:
    """Those that `lm_eval` and our commands share, where they are not at their default."""
    flags = {name: getattr(settings, name) for name in ("include_path", "num_fewshot", "system_instruction")}
    flags["gen_kwargs"] = getattr(settings, "gen_kwargs", None)
    if settings.apply_chat_template:
        flags |= {"apply_chat_template": True, "fewshot_as_multiturn": str(settings.fewshot_as_multiturn).lower()}
    return flags
