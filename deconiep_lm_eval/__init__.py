"""DeconIEP for lm-evaluation-harness. The names in `__all__` are the public interface."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deconiep_lm_eval.errors import DeconIEPError
from deconiep_lm_eval.settings import (
    AuditSettings,
    CompareSettings,
    ExportSettings,
    LeaderboardSettings,
    ParaphraseSettings,
    SimulateSettings,
    StudySettings,
    TrainSettings,
)

if TYPE_CHECKING:
    from deconiep_lm_eval.cli.harness_model import DeconIEPLM
    from deconiep_lm_eval.experiments.compare import compare
    from deconiep_lm_eval.experiments.study import run_study
    from deconiep_lm_eval.harness.split_task import SplitTask
    from deconiep_lm_eval.study.demo import run_demo
    from deconiep_lm_eval.study.paraphrase import paraphrase
    from deconiep_lm_eval.study.simulate import simulate
    from deconiep_lm_eval.training.train import train
    from deconiep_lm_eval.verdicts.audit import audit
    from deconiep_lm_eval.verdicts.export import export
    from deconiep_lm_eval.verdicts.leaderboard import leaderboard
    from deconiep_lm_eval.verdicts.report_file import read_report

__all__ = [
    "AuditSettings",
    "CompareSettings",
    "DeconIEPError",
    "DeconIEPLM",
    "ExportSettings",
    "LeaderboardSettings",
    "ParaphraseSettings",
    "SimulateSettings",
    "SplitTask",
    "StudySettings",
    "TrainSettings",
    "audit",
    "compare",
    "export",
    "leaderboard",
    "paraphrase",
    "read_report",
    "run_demo",
    "run_study",
    "simulate",
    "train",
]

# These import torch or the harness, so they load on first use.
_LAZY = {
    "audit": "verdicts.audit",
    "export": "verdicts.export",
    "leaderboard": "verdicts.leaderboard",
    "read_report": "verdicts.report_file",
    "DeconIEPLM": "cli.harness_model",
    "compare": "experiments.compare",
    "run_study": "experiments.study",
    "SplitTask": "harness.split_task",
    "paraphrase": "study.paraphrase",
    "run_demo": "study.demo",
    "simulate": "study.simulate",
    "train": "training.train",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)
