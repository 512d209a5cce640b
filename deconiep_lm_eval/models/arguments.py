"""Model arguments as the harness takes them, and what to say when they are wrong."""

import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from lm_eval.utils import simple_parse_args_string

from deconiep_lm_eval.errors import DeconIEPError, did_you_mean
from deconiep_lm_eval.settings import AuditSettings, RunSettings, TrainSettings

# The harness hands every model argument to the tasks as well. These are meant for the tasks alone.
TASK_ARGUMENTS = ("splits", "paraphrases", "file", "columns", "column_order", "answer_as", "lettered")


def available_device(requested: str | None) -> str:
    """The harness asks for CUDA unless told otherwise, even where there is none."""
    import torch

    if requested in (None, "cuda", "cuda:0") and not torch.cuda.is_available():
        accelerator = torch.accelerator.current_accelerator()
        return accelerator.type if accelerator and torch.accelerator.is_available() else "cpu"
    return requested or "cuda"


def parsed_arguments(text: str) -> dict[str, Any]:
    if loose := [part for part in text.split(",") if part.strip() and "=" not in part]:
        raise DeconIEPError(f"A model argument has no value ({len(loose)} in all). Write key=value,key=value.")
    given = {key.strip(): value for key, value in simple_parse_args_string(text).items()}
    if "tp_plan" in given:
        raise DeconIEPError("tp_plan works only for scoring. Use parallelize=True to spread a model over devices.")
    return given


def arguments_where(text: str, wanted: Callable[[str], bool]) -> list[str]:
    """The pairs of a `key=value,…` string whose keys are wanted, as they were typed."""
    return [pair.strip() for pair in text.split(",") if pair.strip() and wanted(pair.partition("=")[0].strip())]


def tuned_model_args(base_args: str) -> str:
    """A tuned model is a whole one in a new folder, so what picked out its base does not apply to it."""
    picks_weights = ("revision", "subfolder", "peft", "delta", "gguf_file")
    return ",".join(arguments_where(base_args, lambda key: key not in picks_weights))


def device_arguments(requested: str | None) -> dict[str, Any]:
    device = available_device(requested)
    # Most CPUs emulate bfloat16, many times slower.
    return {"device": device, "dtype": "float32"} if device == "cpu" else {"device": device}


def model_arguments(name: str, text: str, settings: RunSettings) -> dict[str, Any]:
    """What to pass to `HFLM` for a command's model."""
    given = parsed_arguments(text)
    arguments = {"pretrained": name} | device_arguments(given.pop("device", settings.device))
    if settings.trust_remote_code:
        arguments["trust_remote_code"] = True
    return arguments | given


def both_arguments(settings: TrainSettings | AuditSettings) -> tuple[dict[str, Any], dict[str, Any]]:
    """The checkpoint's and the reference's."""
    checkpoint = model_arguments(settings.model, settings.model_args, settings)
    return checkpoint, model_arguments(str(settings.reference), settings.reference_args, settings)


def _known_arguments(cls: type) -> set[str]:
    # The last two are transformers' own, and close in spelling to the harness's.
    own = {name for each in cls.__mro__[:-1] for name in inspect.signature(vars(each).get("__init__", id)).parameters}
    return own | {*TASK_ARGUMENTS, "max_memory", "generation_config"}


def check_found(pretrained: Any) -> None:
    if isinstance(pretrained, str) and pretrained.startswith(("/", ".")) and not Path(pretrained).exists():
        raise DeconIEPError(f"The model folder '{pretrained}' was not found. Check the path.")


def _unknown_argument(name: str, hint: str) -> DeconIEPError:
    return DeconIEPError(f"Unknown model argument '{name}'. Remove it or correct its spelling.{hint}")


def check_spelling(cls: type, arguments: Iterable[str], further: Iterable[str] = ()) -> None:
    """`hf` hands unknown arguments to transformers, which refuses them only once the weights are fetched."""
    known = _known_arguments(cls).union(further)
    for name in set(arguments) - known:
        if hint := did_you_mean(name, known, cutoff=0.8):
            raise _unknown_argument(name, hint)


@contextmanager
def explained_errors(cls: type, pretrained: Any) -> Iterator[None]:
    try:
        yield
    except TypeError as error:
        if not (unknown := re.search(r"unexpected keyword argument '(\w+)'", str(error))):
            raise
        raise _unknown_argument(unknown[1], did_you_mean(unknown[1], _known_arguments(cls))) from None
    except OSError as error:
        raise DeconIEPError(
            f"The model '{pretrained}' cannot be loaded: {str(error).splitlines()[0]} "
            "Give a folder written by save_pretrained, or a Hub id that you have access to."
        ) from None


def several_processes() -> bool:
    return int(os.environ.get("WORLD_SIZE", "1")) > 1
