"""Which tasks to run and how to ask them, parsed from a command's settings as `lm_eval` parses its flags."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from lm_eval._cli.utils import key_val_to_dict, try_parse_json
from lm_eval.models.utils import normalize_gen_kwargs

from deconiep_lm_eval.config import NONE, TaskSettings, task_names
from deconiep_lm_eval.runtime.errors import DeconIEPError, did_you_mean

# Any other may name code to run, as custom_generate does.
PLAIN_OPTIONS = (
    *("until", "stop", "max_gen_toks", "max_new_tokens", "max_tokens", "max_completion_tokens", "min_new_tokens"),
    *("do_sample", "temperature", "top_p", "top_k", "min_p", "typical_p", "num_beams", "length_penalty"),
    *("repetition_penalty", "no_repeat_ngram_size"),
)


@dataclass(frozen=True)
class TaskSpec:
    """The fields mean what the flags of the same names do. `names` is --tasks, and `generation` is --gen_kwargs."""

    names: Sequence[str]
    metadata: dict[str, Any]
    generation: dict[str, Any]
    include_path: str | None = None
    num_fewshot: int | None = None
    apply_chat_template: bool = False
    fewshot_as_multiturn: bool = True
    system_instruction: str | None = None
    limit: float | None = None
    controls: str = NONE
    metric: str | None = None
    confirm_run_unsafe_code: bool = False

    @classmethod
    def of(cls, settings: TaskSettings) -> "TaskSpec":
        """A flag that the command does not have is at its default."""
        flags = vars(settings)
        as_typed = {field.name: flags[field.name] for field in dataclasses.fields(cls)[3:] if field.name in flags}
        generation = generation_settings(flags.get("gen_kwargs"))
        return cls(task_names(settings.tasks), settings.task_metadata(), generation, **as_typed)

    def of_tasks(self, tasks: str) -> "TaskSpec":
        """The whole of other tasks, asked in the same way."""
        return dataclasses.replace(self, names=task_names(tasks), limit=None)


def generation_settings(text: str | None) -> dict[str, Any]:
    try:
        given = found if isinstance(found := try_parse_json(text or "{}"), dict) else key_val_to_dict(str(text))
        given = {key.strip(): value for key, value in given.items()}
        normalize_gen_kwargs(given)
    except (TypeError, ValueError) as error:
        raise DeconIEPError(f"--gen_kwargs cannot be read ({error}). Write key=value,key=value or JSON.") from None
    for key in given.keys() - set(PLAIN_OPTIONS):
        # The model would refuse it only once it has loaded. Those that it knows are often near ours in spelling.
        if (hint := did_you_mean(key, PLAIN_OPTIONS, cutoff=0.8)) and not _is_known(key):
            raise DeconIEPError(f"--gen_kwargs has the unknown setting '{key}'.{hint}")
    return given


def _is_known(key: str) -> bool:
    from transformers import GenerationConfig

    return hasattr(GenerationConfig(), key) or key in ("min_tokens", "stop_token_ids")
