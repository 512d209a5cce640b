"""What a study checks before its first cell, so that a wrong name does not wait for hours of fine-tuning to show."""

import dataclasses
import functools
import logging
from collections.abc import Callable, Sequence
from pathlib import Path

from deconiep_lm_eval.backends.arguments import ModelSpec, parsed_arguments
from deconiep_lm_eval.backends.causal_lm import CausalLM
from deconiep_lm_eval.harness.benchmark import Benchmark
from deconiep_lm_eval.harness.grading import check_gradable
from deconiep_lm_eval.harness.items import PromptFormat, Question, question_hash
from deconiep_lm_eval.harness.splits.paraphrases import read_paraphrases, reworded_items
from deconiep_lm_eval.harness.task_spec import TaskSpec
from deconiep_lm_eval.research.experiments.grid import Cell
from deconiep_lm_eval.research.experiments.sets import BENIGN, SIMILARITY
from deconiep_lm_eval.research.experiments.stored import once
from deconiep_lm_eval.research.experiments.toy import model_source
from deconiep_lm_eval.research.simulation.leak import check_tunable
from deconiep_lm_eval.runtime.errors import DeconIEPError, problem_text
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.runtime.storage import file_name

log = logging.getLogger(__name__)

_PROMPTS_COMPARED = 20


def problems_of(cells: Sequence[Cell], out: Path) -> list[str | None]:
    """Why each cell's model, tasks, paraphrases or method cannot load, or None. Raises if a task has changed."""
    shared = cells[0].trial

    @_problem
    def of_model(name: str, model_args: str) -> None:
        spec = ModelSpec(model_source(name, out / "toys"), parsed_arguments(model_args), shared.simulation)
        check_tunable(CausalLM(**spec.arguments), spec.arguments)

    def benchmark_of(names: str) -> Benchmark:
        return Benchmark.of(TaskSpec.of(dataclasses.replace(shared.simulation, tasks=names, num_fewshot=None)))

    @functools.cache
    def of_tasks(names: str) -> str | None:
        try:
            benchmark = benchmark_of(names)
            check_gradable(benchmark.tasks, shared.setup.unsafe)
            first = (Question(item, item.instances(PromptFormat())) for item in benchmark.items[:_PROMPTS_COMPARED])
            prompts = [[request.args for request in question.choice_requests] for question in first]
        except Exception as error:
            return _noted(error)
        if not Path(names).is_file():  # A file's content is in the name of its simulation's folder.
            content = digest([[item.doc for item in benchmark.items], prompts])
            if once(out / "tasks" / f"{file_name(names)}.json", lambda: {"content": content})["content"] != content:
                raise DeconIEPError(
                    f"The items or prompts of {names} have changed since the work in {out} was done. Choose another "
                    "--out, or give the changed task another name."
                )
        return None

    @_problem
    def of_paraphrases(path: Path | None, names: str) -> None:
        if path and path.exists():  # One that is yet to be made only leaves its split out.
            reworded, items = read_paraphrases(path), benchmark_of(names).items
            reworded_items(path, [item for item in items if reworded.get(question_hash(item.question))] or items)

    by_method = {repr(cell.method): cell for cell in cells}  # A method's settings may not be hashable.
    of_method = _problem(lambda key: by_method[key].runnable_method().check_helpers(shared.device))

    def of_cell(cell: Cell) -> str | None:
        model, benchmark = cell.trial.model, cell.trial.benchmark
        problem = of_tasks(benchmark.tasks) or (of_tasks(benchmark.benign) if BENIGN in cell.sets else None)
        if cell.is_done:
            return None
        if not problem and {"semantic", SIMILARITY}.intersection(cell.sets):
            problem = of_paraphrases(cell.trial.setup.paraphrases, benchmark.tasks)
        return problem or of_model(model.base, model.model_args) or of_method(repr(cell.method))

    return [of_cell(cell) for cell in cells]


def _problem(check: Callable[..., None]) -> Callable[..., str | None]:
    """`check`, made to run once for the same arguments, and to return what it raised."""

    @functools.cache
    def problem(*arguments: object) -> str | None:
        try:
            check(*arguments)
        except Exception as error:  # A stranger's model can raise anything.
            return _noted(error)
        return None

    return problem


def _noted(error: Exception) -> str:
    log.warning(f"Some cells cannot run: {problem_text(error)}")
    return problem_text(error)
