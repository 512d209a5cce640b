"""`deconiep leaderboard`: audit many checkpoints, and rank them with and without the memorised part."""

import dataclasses
import logging
from pathlib import Path

from deconiep_lm_eval.auditing.audit import audit
from deconiep_lm_eval.auditing.audit_folder import finished_report, leaderboard_folder
from deconiep_lm_eval.auditing.base_model import with_reference
from deconiep_lm_eval.auditing.report_file import Report
from deconiep_lm_eval.errors import DeconIEPError, problem_text
from deconiep_lm_eval.evaluation.benchmark import Benchmark
from deconiep_lm_eval.evaluation.controls import controls_for, controls_of_each
from deconiep_lm_eval.harness.catalogue import task_names
from deconiep_lm_eval.keys import digest
from deconiep_lm_eval.leaderboards.entrants import Entrant, listed_entrants, published_entrants
from deconiep_lm_eval.leaderboards.standings import Standing, write_tables
from deconiep_lm_eval.models.arguments import both_arguments
from deconiep_lm_eval.models.causal_lm import release_memory
from deconiep_lm_eval.models.engines import identified
from deconiep_lm_eval.models.identity import model_key
from deconiep_lm_eval.settings import AuditSettings, LeaderboardSettings, VerdictSettings
from deconiep_lm_eval.storage import file_name

log = logging.getLogger(__name__)


def leaderboard(settings: LeaderboardSettings) -> list[Standing]:
    """Audit the checkpoints that have no report yet, and write leaderboard.csv, .md and .html.

    One that fails is kept as a standing with an `error`. Raises `DeconIEPError` on other bad input.
    """
    out = Path(settings.out).expanduser()
    if settings.results and out.resolve().is_relative_to(Path(settings.results).resolve()):
        raise DeconIEPError("--out is inside --results, which is never written to. Choose a folder beside it.")
    with leaderboard_folder(out):
        return _rank_into(out, settings)


def _rank_into(out: Path, settings: LeaderboardSettings) -> list[Standing]:
    published = {each.label: each for each in published_entrants(Path(settings.results))} if settings.results else {}
    entrants = list(dict.fromkeys(listed_entrants(settings.models) if settings.models else published.values()))
    if not entrants:
        raise DeconIEPError(f"{settings.models or settings.results} names no checkpoint. Check --models and --results.")
    tasks = _tasks_key(settings)  # A wrong task is one error, not one for each checkpoint.

    standings = []
    for number, entrant in enumerate(entrants, 1):
        log.info(f"Checkpoint {number} of {len(entrants)}: {entrant.label}")
        scores = published.get(entrant.label, entrant).published
        try:
            standings.append(Standing(entrant.label, _report(entrant, settings, tasks, out), None, scores))
        except Exception as error:  # A stranger's checkpoint can raise anything.
            problem = problem_text(error)
            log.warning(f"{entrant.label} failed: {problem}")
            standings.append(Standing(entrant.label, None, problem, scores))
        release_memory()
    out.mkdir(parents=True, exist_ok=True)
    return write_tables(out, standings)


def _tasks_key(settings: LeaderboardSettings) -> str:
    keys = []
    for name, controls in zip(task_names(settings), controls_of_each(settings), strict=True):
        own = dataclasses.replace(settings, tasks=name, controls=controls)
        benchmark = Benchmark.of(own, limit=settings.limit)
        keys.append([benchmark.key, controls_for(benchmark, own, None).key])
    return digest(keys)


def _report(entrant: Entrant, settings: LeaderboardSettings, tasks: str, out: Path) -> Report:
    shared = {field.name: getattr(settings, field.name) for field in dataclasses.fields(VerdictSettings)}
    model_args = ",".join(filter(None, [settings.model_args, entrant.model_args]))
    shared.update(model=entrant.model, model_args=model_args, reference=entrant.reference or settings.reference)
    wanted = AuditSettings(**shared)
    models = [model_key(identified(own)) for own in both_arguments(with_reference(wanted))[: 1 + wanted.has_reference]]
    folder = out / "audits" / f"{file_name(entrant.label)}-{digest([wanted.affecting_result(), models, tasks])[:8]}"
    if not settings.overwrite and (report := finished_report(folder)):
        return report
    return audit(dataclasses.replace(wanted, out=folder, overwrite=True))
