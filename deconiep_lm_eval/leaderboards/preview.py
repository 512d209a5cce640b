"""--dry-run, for an audit or a leaderboard."""

from pathlib import Path

from deconiep_lm_eval.auditing.audit_folder import check_folder
from deconiep_lm_eval.auditing.base_model import models_of
from deconiep_lm_eval.auditing.forecast import forecast
from deconiep_lm_eval.auditing.plan import plan_audit
from deconiep_lm_eval.auditing.suite import suite_of
from deconiep_lm_eval.config import AuditSettings, LeaderboardSettings
from deconiep_lm_eval.leaderboards.board import Board
from deconiep_lm_eval.runtime.errors import DeconIEPError, problem_text, withholding_text
from deconiep_lm_eval.runtime.run_lock import locked

_ENDING = "This was a dry run: no weights were loaded, and there is no verdict."


def dry_run(settings: AuditSettings | LeaderboardSettings) -> str:
    """Check all that needs no weights, and describe the work. Nothing in `out` changes.

    Args:
        settings: The flags of `deconiep audit` or of `deconiep leaderboard`.

    Raises:
        DeconIEPError: On bad input. For a leaderboard, it names each checkpoint that would fail.
    """
    with locked(settings.out, inside=True):
        parts = _of_an_audit(settings) if isinstance(settings, AuditSettings) else _of_a_board(Board(settings))
    return "\n\n".join([*parts, _ENDING])


def _of_an_audit(settings: AuditSettings) -> list[str]:
    suite = suite_of(settings)
    check_folder(settings)
    with withholding_text((whole := suite.applied_to(settings)).private):
        models = models_of(whole)
        plan = plan_audit(models, suite.plan(whole), Path(settings.out).expanduser())
        return [forecast(plan, ""), *(models.lineage.notes if models.lineage else ())]


def _of_a_board(board: Board) -> list[str]:
    parts = []
    with withholding_text(board.settings.private):
        rows = board.rows()
        for row in filter(board.waiting, rows):
            try:
                parts += [forecast(board.plan_of(row), row.entrant.label), *row.lineage.notes]
            except Exception as error:  # A stranger's checkpoint can raise anything.
                row.error = problem_text(error)
    finished = sum(not row.error and not board.waiting(row) for row in rows)
    parts.append(f"{finished} of {len(rows)} checkpoints are audited already.")
    if failed := [f"  {row.entrant.label}: {row.error}" for row in rows if row.error]:
        raise DeconIEPError(
            "\n".join([f"{len(failed)} of the checkpoints would fail.", *failed, "", "\n\n".join(parts)])
        )
    return parts
