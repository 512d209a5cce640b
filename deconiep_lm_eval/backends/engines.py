"""Opening a model on the engine that its arguments name."""

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lm_eval.api.registry import get_model, model_registry

from deconiep_lm_eval.backends.arguments import TASK_ARGUMENTS, ModelSpec
from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.backends.engine import NO_PROMPT_SCORES, Engine
from deconiep_lm_eval.backends.hf_engine import HFEngine
from deconiep_lm_eval.backends.identity import model_key
from deconiep_lm_eval.backends.model import Model, take_turns
from deconiep_lm_eval.backends.score_store import ScoreStore
from deconiep_lm_eval.backends.server_engine import ServerEngine
from deconiep_lm_eval.backends.vllm_engine import VLLMEngine
from deconiep_lm_eval.runtime.errors import DeconIEPError, UnsupportedError, did_you_mean, problem_text
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.runtime.storage import shared_cache

# Our back ends beside hf, by their name in --engine. Each is made from the model's arguments.
ENGINES: dict[str, Callable[[dict[str, Any]], Engine]] = {"vllm": VLLMEngine, "local-completions": ServerEngine}
# Those that load the model's own files. The weights of any other are known only by their scores.
LOCAL_ENGINES = ("hf", "vllm")


def open_model(label: str, arguments: dict[str, Any], scores: Path | None, batch_size: int | None = None) -> Model:
    """A model with no weights loaded yet, whose scores are cached in the folder `scores`. A missing one is refused."""
    engine: Engine
    if (name := arguments.get("engine", "hf")) == "hf":
        loading: dict[str, Any] = {"batch_size": batch_size or "auto"} | arguments
        engine = HFEngine(CausalLM(**loading))
    else:
        engine = ENGINES[name](arguments) if name in ENGINES else _harness_engine(name, arguments)
    if name not in LOCAL_ENGINES:
        engine.behaviour = _behaviour(name, engine)
        arguments = {"weights_id": engine.behaviour} | arguments
    return Model(label, arguments, engine, ScoreStore(scores, model_key(arguments)) if scores else None)


def identified(arguments: dict[str, Any]) -> dict[str, Any]:
    """Arguments whose `model_key` changes with the weights, even if a server holds those."""
    return arguments if arguments.get("engine", "hf") in LOCAL_ENGINES else open_model("", arguments, None).arguments


def open_checkpoint(spec: ModelSpec, scores: Path | None) -> Model:
    return open_model("The checkpoint", spec.arguments, scores, spec.run.items_per_pass)


def open_reference(spec: ModelSpec, checkpoint: Model) -> Model:
    """The reference, which takes turns in memory with `checkpoint`. Its scores are cached for other checkpoints too."""
    reference = open_model("The reference", spec.arguments, shared_cache(), spec.run.items_per_pass)
    if checkpoint.engine.behaviour and checkpoint.engine.behaviour == reference.engine.behaviour:
        raise DeconIEPError(
            "The checkpoint and the reference give the very same scores, so they are one model, and no leak could "
            "show. Check base_url= and model= of each: some servers answer to any name."
        )
    take_turns(checkpoint, reference)
    return reference


def _harness_engine(name: str, arguments: dict[str, Any]) -> Engine:
    try:
        made = get_model(name)
    except ImportError as error:
        raise DeconIEPError(f"The engine {name} is not installed ({problem_text(error)}). Install that.") from None
    except (ValueError, KeyError):
        raise DeconIEPError(
            f"The harness has no model named '{name}'. Use hf, vllm, local-completions or another name that "
            f"`lm_eval --model` takes.{did_you_mean(name, model_registry)}"
        ) from None
    options = {key: value for key, value in arguments.items() if key not in ("engine", "weights_id", *TASK_ARGUMENTS)}
    return Engine(lambda: made(**options))


def _behaviour(name: str, engine: Engine) -> str:
    """A hash of the scores of a fixed text. It stands for weights that we cannot see, as a server's."""
    try:
        engine.load()
        values = engine.probe()
    except NotImplementedError:
        values = []
    finally:
        engine.unload()
    if len(set(values)) < 2 or not all(-math.inf < value <= 0 for value in values):
        raise UnsupportedError(f"The engine {name} {NO_PROMPT_SCORES}")
    return digest([round(value, 3) for value in values])
