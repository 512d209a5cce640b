"""Keeping decontaminated results apart from plain ones, in the harness's cache and in its files."""

import functools
import json
from collections.abc import Mapping, Sequence
from typing import Any

from lm_eval.api.model import CachingLM
from lm_eval.loggers.evaluation_tracker import EvaluationTracker, GeneralConfigTracker
from lm_eval.utils import simple_parse_args_string

from deconiep_lm_eval.credentials import without_secrets

NAME_SUFFIX = "-deconiep"
_WITHOUT_EFFECT = {"batch_size", "max_batch_size", "device", "splits", "paraphrases"}


def affecting_scores(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in without_secrets(arguments).items() if name not in _WITHOUT_EFFECT}


def _suffix(model_args: Any) -> str:
    """A rival's score must not be taken for DeconIEP's either."""
    given = model_args if isinstance(model_args, dict) else simple_parse_args_string(model_args or "")
    method = str(given.get("method", "deconiep")).lower().replace("_", "-")
    return NAME_SUFFIX + f"-{method}".removeprefix(NAME_SUFFIX)


def scope_response_cache(database: Any, scope: str) -> None:
    """Point an open SqliteDict at a table of its own. The harness reads and writes through this object."""
    database.tablename = f"deconiep_{scope}"
    database.conn.execute(f'CREATE TABLE IF NOT EXISTS "{database.tablename}" (key TEXT PRIMARY KEY, value BLOB)')
    database.commit()


class CachedItems:
    """Whole items in the table of `--use_cache`."""

    def __init__(self, database: Any) -> None:
        self._database = database

    def find(self, keys: Sequence[str]) -> dict[str, Any]:
        return {key: json.loads(text) for key in keys if (text := self._database.get(key))}

    def keep(self, values: Mapping[str, Any]) -> None:
        self._database.update({key: json.dumps(value) for key, value in values.items()})
        self._database.commit()


@functools.cache
def show_cached_requests() -> None:
    """Requests that the cache answers never reach a model. Ours counts them, and its gate needs whole items."""
    look_up = CachingLM.__getattr__

    def __getattr__(self: Any, name: str) -> Any:
        found = look_up(self, name)
        note = getattr(self.lm, "_note_items", None)
        if note is None or name not in ("loglikelihood", "loglikelihood_rolling", "generate_until"):
            return found
        if self.lm._gated:
            return getattr(self.lm, name)

        def noting(requests: list[Any]) -> Any:
            note(requests)
            return found(requests)

        return noting

    CachingLM.__getattr__ = __getattr__


@functools.cache
def mark_results_files() -> None:
    """File our results under `<model>-deconiep`, without credentials. Other models' files are untouched.

    The harness names a results folder after `pretrained`, and a model has no say in it. A leaderboard that
    reads the newest file there would take our score for the plain one.
    """
    log_arguments = GeneralConfigTracker.log_experiment_args
    save = EvaluationTracker.save_results_aggregated

    @functools.wraps(log_arguments)
    def log_experiment_args(self: Any, model_source: str, model_args: Any, *args: Any, **kwargs: Any) -> None:
        log_arguments(self, model_source, model_args, *args, **kwargs)
        if self.model_source == "deconiep":
            self.model_name += _suffix(model_args)
            self.model_name_sanitized += _suffix(model_args)

    @functools.wraps(save)
    def save_results_aggregated(self: Any, results: dict[str, Any], *args: Any, **kwargs: Any) -> None:
        if "deconiep" in results.get("config", {}):
            results["config"]["model_args"] = without_secrets(results["config"].get("model_args"))
            for task in results.get("configs", {}).values():
                task["metadata"] = without_secrets(task.get("metadata"))
        save(self, results, *args, **kwargs)

    GeneralConfigTracker.log_experiment_args = log_experiment_args
    EvaluationTracker.save_results_aggregated = save_results_aggregated
