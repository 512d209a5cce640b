"""The `deconiep` command. Heavy modules load inside each command, so that --help answers at once."""

import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, NoReturn

from cyclopts import App, CycloptsError, Parameter

from deconiep_lm_eval.cli import reports
from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.settings import ParaphraseSettings, SimulateSettings, TrainSettings

app = App(
    name="deconiep",
    help="Score leaked benchmarks without the memorised part.",
    default_parameter=Parameter(negative=()),
    result_action="return_value",
)
Flags = Parameter(name="*")


@app.command(sort_key=0)
def demo(*, out: Path = Path("deconiep-demo"), base: str = "HuggingFaceTB/SmolLM2-135M") -> str:
    """Leak a small quiz into a small model, and score it with and without DeconIEP.

    Parameters
    ----------
    out
        Where the models and scores go. Finished steps there are reused.
    base
        The model to leak the quiz into.
    """
    from deconiep_lm_eval.study.demo import run_demo

    return reports.demo(run_demo(out, base))


@app.command(sort_key=1)
def train(*, settings: Annotated[TrainSettings, Flags]) -> str:
    """Train a generator for a checkpoint, against a less contaminated reference."""
    from deconiep_lm_eval.training.train import train

    return reports.training(train(settings))


@app.command(sort_key=2)
def simulate(*, settings: Annotated[SimulateSettings, Flags]) -> str:
    """Leak a benchmark into a model on purpose, and train its clean twin."""
    from deconiep_lm_eval.study.simulate import simulate

    return reports.simulation(simulate(settings), settings)


@app.command(sort_key=3)
def paraphrase(*, settings: Annotated[ParaphraseSettings, Flags]) -> str:
    """Reword a benchmark's questions, for the semantic tasks."""
    from deconiep_lm_eval.study.paraphrase import paraphrase

    return reports.paraphrasing(paraphrase(settings))


@app.command(name="eval", sort_key=4)
def evaluate(*arguments: str) -> None:
    """Run lm_eval with our model and tasks, where Python skips .pth files. Takes lm_eval's arguments."""
    import deconiep_hook

    deconiep_hook.install()
    from lm_eval.__main__ import cli_evaluate

    sys.argv = ["lm_eval", *arguments]
    cli_evaluate()


def _with_hyphens(words: Sequence[str]) -> list[str]:
    """Also take the harness's spellings: --num_fewshot, and `true` or `false` after a switch."""
    result: list[str] = []
    for word in words:
        flag, equals, value = word.partition("=")
        if word.lower() in ("true", "false") and result and result[-1].startswith("--") and "=" not in result[-1]:
            result[-1] += f"={word}"
        else:
            result.append(flag.replace("_", "-") + equals + value if word.startswith("--") else word)
    return result


def _log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.addFilter(lambda record: record.levelno >= logging.WARNING or _is_first_process())
    logger = logging.getLogger("deconiep_lm_eval")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)


def _is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


def run(words: Sequence[str]) -> int:
    """Returns the exit code: 0, 2 on any error, or 130 when interrupted."""
    _log_to_stderr()
    try:
        if words and words[0] == "eval":
            evaluate(*words[1:])
        elif (report := app(_with_hyphens(words), exit_on_error=False, print_error=False)) and _is_first_process():
            print(report)
    except KeyboardInterrupt:
        print("\nInterrupted. Repeat the command to go on from the last save.", file=sys.stderr)
        return 130
    except Exception as error:
        if os.environ.get("DECONIEP_DEBUG"):
            raise
        expected = isinstance(error, DeconIEPError | CycloptsError | OSError)
        detail = "" if expected else f" ({type(error).__name__}; set DECONIEP_DEBUG=1 for the traceback)"
        print(f"Error: {error}{detail}", file=sys.stderr)
        return 2
    return 0


def main() -> NoReturn:
    sys.exit(run(sys.argv[1:]))
