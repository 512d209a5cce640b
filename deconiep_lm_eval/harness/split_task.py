"""The exact, semantic and domain splits of a benchmark (paper, 5.1), as harness tasks."""

import copy
import json
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import datasets

from deconiep_lm_eval.harness.catalogue import Catalogue
from deconiep_lm_eval.harness.fresh_task import FreshTask
from deconiep_lm_eval.harness.items import Doc, items_of
from deconiep_lm_eval.harness.splits.paraphrases import reworded_items
from deconiep_lm_eval.harness.splits.partition import load_splits, recorded_tasks
from deconiep_lm_eval.runtime.credentials import without_secrets
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.runtime.shell import command_line

SPLITS = ("exact", "semantic", "domain")
_OVERRIDES = ("task", "task_alias", "num_fewshot", "generation_kwargs", "repeats")
_MUST_AGREE = (
    *("output_type", "doc_to_target", "doc_to_choice", "target_delimiter", "gen_prefix"),
    *("metric_list", "filter_list", "generation_kwargs", "process_results", "unsafe_code"),
)


class SplitTask(FreshTask):
    """One split of another task or group, with that benchmark's own prompts, shots and metrics.

    The task's name ends in the split's:

        task: deconiep_piqa_exact
        class: !function deconiep_lm_eval.SplitTask
        benchmark: piqa

    Args:
        config: That YAML, from the harness. It may also set `task_alias`, `num_fewshot`, `generation_kwargs` and
            `repeats`. Its `metadata` names the `splits` file and, for the semantic split, the `paraphrases` file.

    Raises:
        DeconIEPError: The config is not as above, a file does not match the benchmark, or the split is empty.
    """

    def __init__(self, config: dict[str, Any]) -> None:
        name, metadata = config["task"], without_secrets(config.get("metadata") or {})
        split = name.rpartition("_")[2]
        unknown = config.keys() - {"class", "benchmark", "metadata", *_OVERRIDES}
        if split not in SPLITS or "benchmark" not in config or unknown:
            raise DeconIEPError(
                f"The task {name} must end in one of {', '.join(SPLITS)}, name a `benchmark`, and set nothing else "
                f"but {', '.join(_OVERRIDES[1:])}. Change prompts and metrics in the benchmark's own YAML."
            )
        splits_path, paraphrases_path = (_path(metadata, key) for key in ("splits", "paraphrases"))
        if split == "semantic" and paraphrases_path is None:
            tasks = metadata.get("file", config["benchmark"]) if "file" in name else config["benchmark"]
            flags = {"tasks": tasks, "splits": metadata.get("splits"), "out": "paraphrases.jsonl"}
            raise DeconIEPError(
                f"{name} needs paraphrases. Make them with `{command_line('deconiep paraphrase', flags)}`, "
                "then add paraphrases=paraphrases.jsonl to --model_args."
            )

        self._sources = _load_sources(config["benchmark"], splits_path, metadata)
        items = items_of(self._sources)
        splits = load_splits(splits_path, items)
        wanted = splits.untouched if split == "domain" else splits.exact
        originals = [item for item in items if item.id in wanted]
        if not originals:
            raise DeconIEPError(f"{name} has no items: this split is empty. Leave the task out, or use other splits.")
        scored = reworded_items(paraphrases_path, originals) if split == "semantic" and paraphrases_path else originals
        self._docs = datasets.Dataset.from_list([item.doc for item in scored], scored[0].task.eval_docs.features)
        # Documents keep the benchmark's fields and no others, so their content is the way back to their task.
        self._items = {digest(doc): item for doc, item in zip(self._docs, scored, strict=True)}
        self._originals = {item.id: item.doc for item in originals}

        metadata["split_knows_the_leak"] = splits_path is not None
        if split == "semantic":
            metadata["items_without_paraphrase"] = len(originals) - len(scored)
        self.CONFIG = copy.deepcopy(self._sources[0].config)
        overrides = {key: config[key] for key in _OVERRIDES if key in config}
        version = (self.CONFIG.metadata or {}).get("version")
        super().__init__(config={"task_alias": None, **overrides, "metadata": {"version": version, **metadata}})

    def download(self, *_: Any, **__: Any) -> None:
        self.dataset = self._sources[0].dataset

    def fewshot_docs(self) -> None:
        """No shots to draw from here: each item's source task draws them."""

    @property
    def eval_docs(self) -> Any:
        return self._docs

    def set_fewshot_seed(self, seed: int | None = None) -> None:
        for source in self._sources:
            source.set_fewshot_seed(seed)

    def fewshot_context(self, doc: Doc, *args: Any, **kwargs: Any) -> Any:
        item = self._items[digest(doc)]
        return without_shot(item.task, self._originals[item.id]).fewshot_context(doc, *args, **kwargs)

    def construct_requests(self, doc: Doc, *args: Any, **kwargs: Any) -> Any:
        built = super().construct_requests(doc, *args, **kwargs)
        original = self._originals[self._items[digest(doc)].id]
        for request in built if isinstance(built, list) else [built]:
            # Lets the model see that a paraphrase is of an item that its generator was trained on.
            request.original_doc = original
        return built


def without_shot(task: Any, original: Doc) -> Any:
    """A copy of the task that never shows a paraphrase's `original` as a shot, where shots are scored items."""

    def sample(n: int, eval_doc: Doc | None = None, **options: Any) -> Any:
        return task.sampler.sample(n=n, eval_doc=eval_doc and original, **options)

    source = copy.copy(task)
    if hasattr(source, "sampler"):
        source.sampler = SimpleNamespace(sample=sample)
    return source


def _path(metadata: dict[str, Any], key: str) -> Path | None:
    return Path(str(metadata[key])).expanduser() if metadata.get(key) is not None else None


def _load_sources(benchmark: str, splits_path: Path | None, metadata: dict[str, Any]) -> list[Any]:
    yaml_path = Path(metadata.get("config_source", "inline"))
    catalogue = Catalogue(yaml_path.parent if yaml_path.is_file() else None, metadata)
    names = catalogue.leaves(benchmark)
    # A simulation on a few of MMLU's subjects says nothing about the others.
    recorded = (splits_path and recorded_tasks(splits_path)) or {}
    sources = catalogue.load([name for name in names if name in recorded] or names)
    for key in _MUST_AGREE:
        if len({_comparable(source.get_config(key)) for source in sources}) > 1:
            raise DeconIEPError(f"The tasks of {benchmark} differ in {key}. Give each its own split tasks.")
    return sources


def _comparable(setting: Any) -> str:
    """The setting as JSON, with functions by name, because the harness imports them anew for each task."""
    return json.dumps(setting, default=lambda function: getattr(function, "__qualname__", str(function)))
