"""What each command prints when it is done."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from deconiep_lm_eval.config import SimulateSettings
from deconiep_lm_eval.runtime.shell import command_line
from deconiep_lm_eval.runtime.text_table import Table

if TYPE_CHECKING:
    from deconiep_lm_eval.decontamination.training.train import TrainResult
    from deconiep_lm_eval.leaderboards.standings import Standing
    from deconiep_lm_eval.reports.result import AuditResult, ExposureRecord
    from deconiep_lm_eval.reports.scan_result import Counts, ScanResult
    from deconiep_lm_eval.research.experiments.report import Results
    from deconiep_lm_eval.research.paraphrase import ParaphraseResult
    from deconiep_lm_eval.research.simulation.demo import DemoResult
    from deconiep_lm_eval.research.simulation.simulate import Simulation


def training(result: "TrainResult") -> str:
    lines = [f"Saved the generator to {result.generator} (zeta {result.zeta:g}, {result.trained_items} items)."]
    if result.items_flagged:
        share = result.items_flagged / result.items_read
        lines.append(f"Flagged {result.items_flagged} of {result.items_read} items ({share:.1%}): {result.finding}.")
    elif result.finding:
        lines.append(
            f"Nothing was flagged: none of {result.items_read} items looks memorised, so the generator changes "
            "nothing. A faint leak, or one that the reference shares, would look the same."
        )
    if result.held_out_items:
        lines.append(
            f"KL to the reference on {result.held_out_items} held-out items: "
            f"{result.kl_before:.4f} before, {result.kl_after:.4f} after."
        )
    if result.items_flagged and not result.learned:
        lines.append("The generator learned nothing that carries over, so its δ corrects little without refinement.")
    elif not result.finding and not result.learned:
        lines.append(
            "The generator learned nothing: held-out KL fell by less than 5%. Either these items were not "
            "memorised, or it needs more items, or a larger --zeta, --lr or --epochs. A score that it leaves "
            "unchanged is no evidence that the checkpoint is clean."
        )
    return "\n".join([*lines, "", "Score with it:", f"  {result.command}"])


def audit(report: "AuditResult", out: Path) -> str:
    from deconiep_lm_eval.reports import pages

    lines = [f"Verdict: {report.verdict}", *filter(None, [pages.failure_text(report)]), ""]
    if data := report.training_data:
        lines += [pages.data_text(data), *(f"Not read: {problem}." for problem in data.problems[:20]), ""]
    for task in report.tasks:
        signs = [f"{sign.subject}: {sign.finding}" for sign in task.signs or () if sign.subject]
        lines += [
            f"{task.task} ({pages.settings_text(task)}, {task.items} items, 95% intervals): {pages.verdict_text(task)}",
            f"  clean           {pages.clean_text(task)}",
            f"  plain           {pages.interval_text(task.plain)}",
            f"  inflation      {pages.inflation_text(task)}",
            f"  controls        {pages.controls_text(task.controls)}",
            *(f"  also tried      {pages.controls_text(each)}" for each in task.other_controls),
            f"  memorised       {pages.flagged_text(task)}",
            *(_exposure(task.training_data) if task.training_data else ()),
            *(f"  found in {sign}" for sign in signs[:10]),
            *(
                f"  flagged in {subject.task}: {subject.flagged} of {subject.items}"
                for subject in pages.most_flagged_first(task)[:5]
                if subject.flagged
            ),
            f"  {pages.reason_text(task)}",
            f"  {pages.coverage_text(task)}",
            "",
        ]
    return "\n".join([*lines, pages.CAVEAT, f"Wrote report.json, report.md, report.html and flagged.jsonl to {out}."])


def _exposure(found: "ExposureRecord") -> list[str]:
    from deconiep_lm_eval.reports import pages

    lines = [pages.exposure_text(found), *filter(None, [pages.disagreement_text(found)])]
    for each in found.files[:5]:
        lines.append(f"{each.file} holds {each.items}{'' if each.gain is None else f', worth {each.gain:+z.3f}'}.")
    return [f"  {'training data' * (not at):16}{line}" for at, line in enumerate(lines)]


def scan(result: "ScanResult", out: Path) -> str:
    from deconiep_lm_eval.reports.pages import scan_text

    def cells(found: "Counts", *first: object) -> list[str]:
        reworded = found.reworded if result.embedding_model else "-"
        return [*map(str, (*first, found.verbatim, found.edited, reworded, found.with_answer))]

    kinds = ["verbatim", "edited", "reworded", "with the answer"]
    tasks = [cells(each.found, each.benchmark, len(each.searched) + len(each.too_short)) for each in result.tasks]
    matched = sorted((each for each in result.files if each.matched_rows), key=lambda each: -each.matched_rows)
    files = [cells(each.found, each.file, f"{each.matched_rows} of {each.rows}") for each in matched[:20]]
    parts = [scan_text(result), Table("", ["task", "items", *kinds], tasks).text()]
    parts += [Table("", ["file", "rows", *kinds], files).text()] * bool(files)
    parts += ["\n".join(f"Not read: {problem}." for problem in result.problems[:20])]
    parts += [f"Wrote matches.jsonl, scan.html and scan.json to {out}."]
    if result.matches and not result.problems:
        parts += [
            f"To write the data without those rows:\n  {shlex.join(['deconiep', 'scrub', str(out)])} --out FOLDER"
        ]
    return "\n\n".join(filter(None, parts))


def leaderboard(standings: list["Standing"], out: Path) -> str:
    def row(each: "Standing") -> list[str]:
        if not each.report:
            return ["", "", "", "failed", each.model, each.reason]
        score, mark = each.clean_score, "†" * bool(each.inconclusive)
        clean = f"{score.low:.3f} to {score.high:.3f}" if score.value is None else f"{score.value:.3f}"
        clean += " estimated" * (score.method == "estimate")
        return [f"{each.rank_text}{mark}", clean, f"{each.mean('plain'):.3f}", each.verdict, each.model, each.reason]

    note = (
        "= Tied, as far as the 95% intervals tell. † Inconclusive: a leak is not ruled out.\n"
        f"Wrote leaderboard.csv, leaderboard.md and leaderboard.html to {out}."
    )
    header = ["rank", "clean", "plain", "verdict", "checkpoint", "why"]
    return Table("", header, list(map(row, standings)), note).text()


def simulation(result: "Simulation", settings: SimulateSettings) -> str:
    from deconiep_lm_eval.backends.arguments import arguments_text, for_tuned_model, parsed_arguments

    tuned = arguments_text(for_tuned_model(parsed_arguments(settings.model_args)))
    flags = {"model": result.contaminated, "reference": settings.base, "tasks": settings.tasks, "splits": result.splits}
    flags |= {"out": result.splits.with_name("generator"), "model_args": tuned}
    flags |= {"reference_args": settings.model_args, "device": settings.device, "metadata": settings.task_metadata()}
    flags |= {"trust_remote_code": settings.trust_remote_code or None, **settings.prompt_flags()}
    return (
        f"Wrote {result.contaminated}, {result.clean} and {result.splits}.\n"
        f"{result.leaked} items leaked. Splits: {result.exact} exact, {result.auxiliary} auxiliary, "
        f"{result.untouched} untouched.\n\nTrain a generator on the auxiliary items:\n  "
        + command_line("deconiep train", flags)
    )


def experiment(results: "Results") -> str:
    again = " Repeat the command to try again what failed." if results.failed else ""
    return f"{results.text}\n\nWrote results.json, report.md and the plots to {results.out}.{again}"


def paraphrasing(result: "ParaphraseResult") -> str:
    title = (
        f"{result.paraphrased} of {result.questions} questions have a paraphrase in {result.file}.\n"
        f"Of {result.rewrites} rewrites, rejected because the rewrite (some for several reasons):"
    )
    rows = [[why, str(count), f"{count / max(result.rewrites, 1):.1%}"] for why, count in result.rejections.items()]
    return Table(title, [""] * 3, rows).text()


def demo(result: "DemoResult") -> str:
    rows = [
        [
            f"{split} ({next(iter(by_model.values())).items})",
            *(f"{s.accuracy:.2f} [{s.low:.2f}, {s.high:.2f}]" for s in by_model.values()),
        ]
        for split, by_model in result.scores.items()
    ]
    table = Table("Accuracy, with 95% intervals", ["", *next(iter(result.scores.values()))], rows, "").text(19)
    return f"{table.rstrip()}\n\n{result.summary}"
