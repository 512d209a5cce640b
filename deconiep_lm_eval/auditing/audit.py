"""`deconiep audit`: from a checkpoint and tasks to a verdict and its reports."""

import logging
from pathlib import Path

from deconiep_lm_eval.auditing import samples
from deconiep_lm_eval.auditing.audit_folder import audit_folder
from deconiep_lm_eval.auditing.audit_run import AuditRun, Finished
from deconiep_lm_eval.auditing.base_model import with_reference
from deconiep_lm_eval.auditing.suite import suite_of
from deconiep_lm_eval.auditing.whole_report import whole_report, write_reports
from deconiep_lm_eval.config import AuditSettings
from deconiep_lm_eval.reports.report_file import Report
from deconiep_lm_eval.runtime.errors import withholding_text
from deconiep_lm_eval.runtime.progress import overall_progress
from deconiep_lm_eval.runtime.storage import file_name
from deconiep_lm_eval.stats.verdict import with_doubt

log = logging.getLogger(__name__)


def audit(settings: AuditSettings) -> Report:
    """Audit a checkpoint on each task, write report.json, .md, .html and flagged.jsonl, and return the first as a dict.

    Its `verdict` is "pass", "inflated" or "inconclusive". Finished work in `out` is reused, so a killed run
    goes on when it is repeated. Raises `DeconIEPError` on bad input.
    """
    with audit_folder(settings) as out:
        suite = suite_of(settings)
        with withholding_text((whole := suite.applied_to(settings)).private), overall_progress() as progress:
            resolved = with_reference(whole)
            for note in resolved.lineage.notes if resolved.lineage else ():
                log.warning(note)
            run = AuditRun(resolved.settings, suite.plan(resolved.settings), out)
            for number, job in enumerate(run.jobs, 1):
                log.info(
                    f"Task {number} of {len(run.jobs)}: {job.name}, {len(job.benchmark.items)} items and "
                    f"{len(job.controls.questions) or 'no'} controls."
                )
            finished = list(run.finished(progress, audited=len(run.jobs)))
            tasks = [with_doubt(each.report, resolved.doubt) for each in _with_samples(out, finished)]
            report = whole_report(settings, resolved, run.models, tasks)
            write_reports(out, report, (row for each in finished for row in each.flagged))
            return report


def _with_samples(out: Path, finished: list[Finished]) -> list[Finished]:
    for earlier in out.glob(f"samples/*/{samples.NAME.format('*')}"):
        earlier.unlink()
    for number, each in enumerate(finished, 1):
        if each.job.settings.log_samples:
            each.report["samples"] = f"samples/{number}-{file_name(Path(each.job.name).name)}"
            samples.write_samples(out / each.report["samples"], each)
    return finished
