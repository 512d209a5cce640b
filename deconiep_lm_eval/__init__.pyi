from .auditing.audit import audit as audit
from .auditing.report_file import read_report as read_report
from .errors import DeconIEPError as DeconIEPError, UnsupportedError as UnsupportedError
from .experiments.compare import compare as compare
from .experiments.study import run_study as run_study
from .harness.split_task import SplitTask as SplitTask
from .leaderboards.export import export as export
from .leaderboards.leaderboard import leaderboard as leaderboard
from .leaderboards.preview import dry_run as dry_run
from .lm import DeconIEPLM as DeconIEPLM
from .methods.base.checkpoint import Checkpoint as Checkpoint
from .methods.base.method import Method as Method
from .methods.base.prompt_noise import FirstChannelNoise as FirstChannelNoise
from .methods.base.tuning import Tuning as Tuning
from .paraphrasing.paraphrase import paraphrase as paraphrase
from .perturbation.saved import SavedGenerator as SavedGenerator
from .settings import (
    AuditSettings as AuditSettings,
    CompareSettings as CompareSettings,
    ExportSettings as ExportSettings,
    LeaderboardSettings as LeaderboardSettings,
    ParaphraseSettings as ParaphraseSettings,
    SimulateSettings as SimulateSettings,
    StudySettings as StudySettings,
    TrainSettings as TrainSettings,
)
from .simulation.demo import run_demo as run_demo
from .simulation.simulate import simulate as simulate
from .training.train import train as train
