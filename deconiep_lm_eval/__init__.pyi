from .auditing.audit import audit as audit
from .auditing.scan_command import scan as scan
from .config import (
    AuditSettings as AuditSettings,
    CompareSettings as CompareSettings,
    ExportSettings as ExportSettings,
    LeaderboardSettings as LeaderboardSettings,
    ParaphraseSettings as ParaphraseSettings,
    ScanSettings as ScanSettings,
    SimulateSettings as SimulateSettings,
    StudySettings as StudySettings,
    TrainSettings as TrainSettings,
)
from .decontamination.saved_generator import SavedGenerator as SavedGenerator
from .decontamination.training.train import train as train
from .harness.split_task import SplitTask as SplitTask
from .leaderboards.export import export as export
from .leaderboards.leaderboard import leaderboard as leaderboard
from .leaderboards.preview import dry_run as dry_run
from .lm import DeconIEPLM as DeconIEPLM
from .methods.base.checkpoint import Checkpoint as Checkpoint
from .methods.base.method import Method as Method
from .methods.base.prompt_noise import FirstChannelNoise as FirstChannelNoise
from .methods.base.tuning import Tuning as Tuning
from .reports.report_file import read_report as read_report
from .reports.result import AuditResult as AuditResult
from .reports.scan_result import ScanResult as ScanResult
from .research.experiments.compare import compare as compare
from .research.experiments.study import run_study as run_study
from .research.paraphrase import paraphrase as paraphrase
from .research.simulation.demo import run_demo as run_demo
from .research.simulation.simulate import simulate as simulate
from .runtime.errors import DeconIEPError as DeconIEPError, UnsupportedError as UnsupportedError
from .scanning.scrub import scrub as scrub
