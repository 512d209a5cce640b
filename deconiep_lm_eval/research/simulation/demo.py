"""The whole method on a small model and a bundled quiz, through the same functions as the commands."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import deconiep_hook
import numpy as np
from lm_eval import simple_evaluate
from lm_eval.tasks import TaskManager

from deconiep_lm_eval.backends.arguments import available_device
from deconiep_lm_eval.backends.causal_lm import release_memory
from deconiep_lm_eval.config import SimulateSettings, TrainSettings
from deconiep_lm_eval.decontamination.training.loop import reusable
from deconiep_lm_eval.decontamination.training.train import train
from deconiep_lm_eval.harness.files.text_files import read_json
from deconiep_lm_eval.research.simulation.simulate import simulate
from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.runtime.keys import content_of, digest
from deconiep_lm_eval.runtime.output_folder import locked
from deconiep_lm_eval.runtime.storage import write_json
from deconiep_lm_eval.stats.intervals import score_interval

log = logging.getLogger(__name__)

# Both files were written by a language model, and the quiz's answers are model-labelled.
QUIZ = Path(__file__).with_name("demo_data") / "quiz.csv"
GENERAL = QUIZ.with_name("general.jsonl")
_TASKS = {"Leaked items": "deconiep_file_exact", "Unleaked items": "deconiep_file_domain"}


@dataclass(frozen=True)
class Score:
    """Accuracy, with Wilson's 95% interval."""

    accuracy: float
    low: float
    high: float
    items: int


@dataclass(frozen=True)
class DemoResult:
    """What `run_demo` returns: `scores[split][model]`, for leaked and unleaked items."""

    scores: dict[str, dict[str, Score]]


def run_demo(out: Path | str = "deconiep-demo", base: str = "HuggingFaceTB/SmolLM2-135M") -> DemoResult:
    """Leak a bundled quiz into a model, train a generator for it, and score it with and without the generator.

    Args:
        out: The folder to write. Steps already finished in it are reused.
        base: The model to leak the quiz into: a Hub id or a folder.

    Returns:
        The accuracy of the clean twin, the contaminated model and the decontaminated one, on each split.

    Raises:
        DeconIEPError: If `base` cannot be loaded, or `out` holds a demo on another model.
    """
    with locked(out, inside=True):
        return _steps(Path(out).expanduser(), base)


def _steps(out: Path, base: str) -> DemoResult:
    # The demo has no --overwrite of its own, so each step may drop unfinished work that it cannot resume.
    simulation, generator = out / "simulation", out / "generator"
    splits, contaminated = simulation / "splits.json", str(simulation / "contaminated")
    if splits.exists():
        if (earlier := read_json(splits)["simulation"]["base"]) != base:
            raise DeconIEPError(f"{out} holds a demo on {earlier}, not {base}. Choose another --out.")
        log.info(f"Step 1 of 3: reusing the models in {simulation}.")
    else:
        log.info("Step 1 of 3: leaking the quiz into a model, and training its clean twin.")
        sizes: dict[str, Any] = {"leak_size": 140, "general_size": 20, "aux_size": 0, "items_per_step": 16}
        simulate(
            SimulateSettings(base=base, tasks=str(QUIZ), general=str(GENERAL), out=simulation, overwrite=True, **sizes)
        )
    if (generator / "config.json").exists():
        log.info(f"Step 2 of 3: reusing the generator in {generator}.")
    else:
        log.info("Step 2 of 3: setting the gate and training a generator. Neither is told which items leaked.")
        train(TrainSettings(model=contaminated, reference=base, tasks=str(QUIZ), out=generator, overwrite=True))

    log.info("Step 3 of 3: scoring through the harness.")
    models = {
        "Clean twin": ("hf", {"pretrained": str(simulation / "clean")}),
        "Contaminated": ("hf", {"pretrained": contaminated}),
        "Decontaminated": ("deconiep", {"pretrained": contaminated, "generator": str(generator)}),
    }
    scores: dict[str, dict[str, Score]] = {split: {} for split in _TASKS}
    for label, (kind, arguments) in models.items():
        for split, (right, items) in _counts(kind, arguments, splits, out / "scores").items():
            scores[split][label] = Score(*score_interval(np.arange(items) < right), items)
    return DemoResult(scores)


def _counts(kind: str, arguments: dict[str, str], splits: Path, folder: Path) -> dict[str, list[int]]:
    """Right answers and items in each split, kept in `folder` for as long as the models stay the same."""
    cache = folder / f"{digest([content_of(source) for source in (splits, *arguments.values())])}.json"
    if not reusable(cache):
        deconiep_hook.install()
        metadata = {"file": str(QUIZ), "splits": str(splits)}
        tasks = TaskManager(include_defaults=False, include_path=deconiep_hook.task_folder(), metadata=metadata)
        samples = simple_evaluate(
            model=kind,
            model_args={**arguments, "dtype": "float32"},
            tasks=list(_TASKS.values()),
            task_manager=tasks,
            device=available_device(None),
            batch_size=16,
            bootstrap_iters=0,
        )["samples"]
        right = {split: [sample["acc"] for sample in samples[task]] for split, task in _TASKS.items()}
        write_json(cache, {split: [int(sum(scores)), len(scores)] for split, scores in right.items()})
        release_memory()
    return dict(read_json(cache))
