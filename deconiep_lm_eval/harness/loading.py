"""Models loaded by the harness's own `hf` code, so that every argument and every token matches scoring."""

import gc
import inspect
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import PartialState
from lm_eval.api.model import TemplateLM
from lm_eval.models.huggingface import HFLM
from lm_eval.utils import simple_parse_args_string

from deconiep_lm_eval.errors import DeconIEPError, did_you_mean, excerpt
from deconiep_lm_eval.scoring.request import common_prefix
from deconiep_lm_eval.settings import TaskSettings

# The harness hands every model argument to the tasks as well. These are meant for the tasks alone.
TASK_ARGUMENTS = ("splits", "paraphrases", "file", "columns", "answer_as", "lettered")

TokenPair = tuple[list[int], list[int]]


def available_device(requested: str | None) -> str:
    """The harness asks for CUDA unless told otherwise, even where there is none."""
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


def model_arguments(name: str, text: str, settings: TaskSettings) -> dict[str, Any]:
    """What to pass to `HFLM` for a command's model."""
    given = parsed_arguments(text)
    arguments = {"pretrained": name} | device_arguments(given.pop("device", settings.device))
    if settings.trust_remote_code:
        arguments["trust_remote_code"] = True
    return arguments | given


def _known_arguments(cls: type) -> set[str]:
    # The last two are transformers' own, and close in spelling to the harness's.
    own = {name for each in cls.__mro__[:-1] for name in inspect.signature(vars(each).get("__init__", id)).parameters}
    return own | {*TASK_ARGUMENTS, "max_memory", "generation_config"}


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


class CausalLM(HFLM):
    """`hf`, on whatever device exists, for decoder-only models, sharded on CPUs as it is on GPUs."""

    def __init__(self, pretrained: Any, device: str | None = None, **arguments: Any) -> None:
        if isinstance(pretrained, Path):
            pretrained = str(pretrained)
        if isinstance(pretrained, str) and pretrained.startswith(("/", ".")) and not Path(pretrained).exists():
            raise DeconIEPError(f"The model folder '{pretrained}' was not found. Check the path.")
        check_spelling(type(self), arguments)
        arguments = {key: value for key, value in arguments.items() if key not in TASK_ARGUMENTS}
        device = available_device(device)
        if device == "cpu" and int(os.environ.get("WORLD_SIZE", "1")) > 1:
            PartialState(cpu=True)  # Unless told, accelerate leaves CPU processes unaware of each other.
        with explained_errors(type(self), pretrained):
            super().__init__(pretrained, device=device, **arguments)
        if hasattr(self, "accelerator"):
            self._rank, self._world_size = self.accelerator.process_index, self.accelerator.num_processes

    def _get_backend(self, *args: Any, **kwargs: Any) -> None:
        super()._get_backend(*args, **kwargs)
        if self.backend != "causal":  # Known from the config, before any weights load.
            raise DeconIEPError(
                f"'{self.config.name_or_path}' is an encoder-decoder model ({self.config.model_type}). "
                "DeconIEP needs a decoder-only (causal) model; score this one with --model hf."
            )

    def check_scorable(self, texts: Sequence[str] | None, context: list[int], continuation: list[int]) -> None:
        """Name the item where `hf` would stop at a bare assertion."""
        if not context or not continuation:
            fault = f"its {'continuation' if context else 'context'} has no tokens. Give it some text"
        elif len(continuation) > self.max_length:
            fault = f"its continuation is longer than the model's {self.max_length} tokens. Raise max_length"
        else:
            return
        prompt, ending = texts or ("", "")
        raise DeconIEPError(
            f"The item with the context ending {prompt[-60:]!r} and the continuation {excerpt(ending)} "
            f"cannot be scored: {fault}, or leave the item out."
        )

    def loglikelihood(self, requests: list[Any], disable_tqdm: bool = False) -> Any:
        for request in requests:
            if not request.args[1] and not request.args[0]:
                self.check_scorable(request.args, [self.prefix_token_id], [])
        return super().loglikelihood(requests, disable_tqdm)

    def encode_pairs(self, pairs: Sequence[tuple[str, str]]) -> list[TokenPair]:
        """Contexts and continuations as `loglikelihood` tokenises them."""
        if ("", "") in pairs:
            self.check_scorable(("", ""), [self.prefix_token_id], [])
        # The harness's own code does it, on a stand-in that hands the tokens back where a model would score them.
        stand_in = SimpleNamespace(
            tok_encode=self.tok_encode,
            prefix_token_id=self.prefix_token_id,
            _encode_pair=self._encode_pair,
            _loglikelihood_tokens=lambda requests, **_: requests,
        )
        requests = TemplateLM.loglikelihood(stand_in, [SimpleNamespace(args=pair) for pair in pairs], True)
        for request in requests:
            self.check_scorable(*request)
        return [(context, continuation) for _, context, continuation in requests]

    def tokens_before(self, text: str, offset: int, tokens: Sequence[int]) -> int:
        """How many of `tokens`, which encode `text`, lie wholly before this character."""
        return len(common_prefix([tuple(self.tok_encode(text[:offset])), tuple(tokens)]))

    @property
    def markers(self) -> list[str]:
        """The special tokens, such as those that part the turns of a chat."""
        return [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.content.strip()]

    def encode_prompt(self, prompt: str, new_tokens: int) -> list[int]:
        """A prompt as `generate_until` tokenises it."""
        if new_tokens >= self.max_length:
            raise DeconIEPError(
                f"The task generates up to {new_tokens} tokens, which leaves no room in the model's context of "
                f"{self.max_length}. Lower the task's max_gen_toks."
            )
        ids, _ = self.tok_batch_encode([prompt], truncation=self.truncation)
        return ids[0, -(self.max_length - new_tokens) :].tolist() or [self.prefix_token_id]


class PromptEncoder(CausalLM):
    """A model's tokenizer, chat template and context length, without its weights."""

    def _create_model(self, *_: Any, **__: Any) -> None:
        self._model = SimpleNamespace(config=self.config, to=lambda _: None)

    @property
    def model(self) -> Any:
        return self._model


def release_memory() -> None:
    """Call after dropping a model, so that the next one has the device to itself."""
    gc.collect()
    torch.cuda.empty_cache()
