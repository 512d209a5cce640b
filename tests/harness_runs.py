"""Running the real harness, in this process or in another."""

import os
import subprocess
import sys
from pathlib import Path

import deconiep_hook
import lm_eval
import torch
from lm_eval.tasks import TaskManager

ROOT = Path(__file__).parents[1]
STOCK = Path(lm_eval.__file__).parent / "tasks"


def manager(metadata, *folders):
    """Our tasks and those in `folders`. Indexing all of the harness's takes many seconds."""
    return TaskManager(include_defaults=False, include_path=[deconiep_hook.task_folder(), *folders], metadata=metadata)


def evaluate(model, arguments, tasks, metadata, folders=(), **flags):
    tasks_from = manager(arguments | metadata, *folders)
    return lm_eval.simple_evaluate(
        model=model,
        model_args=arguments,
        tasks=tasks,
        task_manager=tasks_from,
        device="cpu",
        bootstrap_iters=0,
        **flags,
    )


def logged_scores(results):
    samples = [sample for task in results["samples"].values() for sample in task]
    return torch.tensor([float(response[0]) for sample in samples for response in sample["filtered_resps"]])


def run(*words, env=None, **options):
    """Run a command with this environment's scripts on the PATH, and return what it printed."""
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(
        [*map(str, words)], env={**os.environ, **path, **(env or {})}, capture_output=True, text=True, **options
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout
