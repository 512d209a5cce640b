"""A study's YAML file."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import PositiveInt

from deconiep_lm_eval.research.experiments.sets import DEFAULT_BENIGN
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.storage import check_format_version
from deconiep_lm_eval.runtime.validation import UserWritten, built
from deconiep_lm_eval.runtime.yaml_file import read_yaml

FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class ModelEntry(UserWritten):
    shorthand: ClassVar[str] = "base"
    base: str
    name: str = ""
    model_args: str = ""

    @property
    def label(self) -> str:
        return self.name or Path(self.base).name


@dataclass(frozen=True, kw_only=True)
class BenchmarkEntry(UserWritten):
    shorthand: ClassVar[str] = "tasks"
    tasks: str
    name: str = ""
    benign: str = DEFAULT_BENIGN
    paraphrases: str | None = None
    leak_size: int | None = None
    general_size: int | None = None
    aux_size: int | None = None
    num_fewshot: int | None = None

    @property
    def label(self) -> str:
        return self.name or Path(self.tasks).name


@dataclass(frozen=True, kw_only=True)
class Simulate(UserWritten):
    """The config's `simulate` block: settings of `deconiep simulate`, and `room_for`."""

    general: str = "Open-Orca/OpenOrca"
    general_shortest: int | None = None
    leak: Literal["full", "answer"] = "full"
    aux_size: int = 400
    lora_rank: int = 0
    lr: float | None = None
    items_per_step: int = 8
    room_for: int = 0
    """Fill every run with general samples to the length of one with this many occurrences, so they share a twin."""


@dataclass(frozen=True, kw_only=True)
class Experiment(UserWritten):
    """The grid of one experiment. An axis that it does not name is taken from the study."""

    values: tuple[float, ...] = ()
    models: tuple[ModelEntry, ...] = ()
    benchmarks: tuple[BenchmarkEntry, ...] = ()
    occurrences: tuple[int, ...] = ()
    methods: tuple[Any, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Config(UserWritten):
    format_version: int = FORMAT_VERSION
    out: str | None = None
    models: tuple[ModelEntry, ...]
    benchmarks: tuple[BenchmarkEntry, ...]
    occurrences: tuple[int, ...] = (3,)
    methods: tuple[Any, ...] = ()
    seeds: tuple[int, ...] = (0,)
    limit: PositiveInt | None = None
    simulate: Simulate = field(default_factory=Simulate)
    experiments: dict[str, Experiment] = field(default_factory=dict)
    include_path: str | None = None
    apply_chat_template: bool = False
    batch_size: int | None = None
    gradient_checkpointing: bool = False
    trust_remote_code: bool = False
    confirm_run_unsafe_code: bool = False

    def __post_init__(self) -> None:
        for name in ("models", "benchmarks", "occurrences", "seeds"):
            if not getattr(self, name):
                raise DeconIEPError(f"{name} is empty. List one or more.")


def read_config(path: Path) -> Config:
    """The checked config. A path in it is relative to the config's folder, if it exists there."""
    if not path.is_file():
        raise DeconIEPError(f"The config {path} was not found. Check the path; examples/ has three to start from.")
    written, _ = read_yaml(path)
    if not written:
        raise DeconIEPError(f"{path} is empty. A study needs models and benchmarks.")
    if isinstance(written, Mapping) and "format_version" in written:
        check_format_version(written, FORMAT_VERSION, path, "a study's config")
    return _with_paths_in(built(Config, written, str(path)), path.parent)


def _with_paths_in(value: Any, folder: Path) -> Any:
    if isinstance(value, tuple):
        return tuple(_with_paths_in(entry, folder) for entry in value)
    if isinstance(value, dict):
        return {k: _with_paths_in(v, folder) if isinstance(v, Experiment) else v for k, v in value.items()}
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    changes = {}
    for name, inner in vars(value).items():
        if name in ("base", "tasks", "benign", "paraphrases", "general", "include_path") and inner:
            path = folder / Path(inner).expanduser()
            # A folder that merely has a task's name is not that task.
            is_local = path.is_file() if name in ("tasks", "benign") else path.exists() or name == "paraphrases"
            changes[name] = str(path.resolve()) if is_local else inner
        else:
            changes[name] = _with_paths_in(inner, folder)
    return dataclasses.replace(value, **changes)
