"""A leaderboard's table, as CSV, Markdown and HTML."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from deconiep_lm_eval.auditing.pages import write_page
from deconiep_lm_eval.auditing.report_file import Report, clean_score_name
from deconiep_lm_eval.settings import NONE
from deconiep_lm_eval.storage import replacing

_LEGEND = (
    "Ranks are by the mean over the tasks. A positive rank_change is a rise once memorised items are corrected. "
    "inflation_low and inflation_high are a 95% interval; ranks that lie within each other's may be chance."
)
_ESTIMATE = (
    " A checkpoint with no reference, or on an engine that takes no δ, is ranked by estimated_clean, which is an "
    "estimate and not DeconIEP's score."
)


@dataclass(frozen=True)
class Standing:
    """A checkpoint with its audit's report, or else with the error that stopped the audit."""

    model: str
    report: Report | None
    error: str | None
    published: dict[str, dict[str, Any]]

    def mean(self, score: str) -> float:
        return round(fmean(task[score]["value"] for task in self.report["tasks"]), 9) if self.report else -1

    @property
    def clean_name(self) -> str:
        """`decontaminated` or, where there was no δ, `estimated_clean`."""
        return clean_score_name(self.report["tasks"][0]) if self.report else "decontaminated"

    @property
    def clean(self) -> float:
        return self.mean(self.clean_name)


class _Cell(NamedTuple):
    text: str
    kind: str = "number"


def write_tables(out: Path, standings: Sequence[Standing]) -> list[Standing]:
    """Returns the standings in the table's order."""
    ordered = sorted(standings, key=lambda each: (-each.clean, each.model))
    records = [_row(each, standings) for each in ordered]
    titles = list(dict.fromkeys(title for record in records for title in record))
    # The two clean scores stand side by side, and the error last.
    place = {title: at for at, title in enumerate(titles)}
    beside = {title: place.get(title.replace("estimated_clean", "decontaminated"), at) for title, at in place.items()}
    header = sorted(titles, key=lambda title: (title == "error", beside[title], title))
    legend = _LEGEND + _ESTIMATE * ("estimated_clean" in header)
    rows = [[record.get(title, _Cell("")) for title in header] for record in records]
    with replacing(out / "leaderboard.csv") as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        lines = [[_Cell(title, "text") for title in header], *rows]
        csv.writer(file).writerows([_for_spreadsheet(cell) for cell in line] for line in lines)
    for page in ("leaderboard.md", "leaderboard.html"):
        write_page(out / page, header=header, rows=rows, legend=legend)
    return ordered


def _for_spreadsheet(cell: _Cell) -> str:
    """A spreadsheet would run text that begins like a formula."""
    return "'" + cell.text if cell.kind == "text" and cell.text.startswith(tuple("=+-@\t\r")) else cell.text


def _row(standing: Standing, everyone: Sequence[Standing]) -> dict[str, _Cell]:
    model, report = _Cell(standing.model, "text"), standing.report
    if report is None:
        return {"model": model, "verdict": _Cell("failed", "verdict"), "error": _Cell(standing.error or "", "text")}
    scores = ("plain", standing.clean_name)
    before = 1 + sum(other.mean("plain") > standing.mean("plain") for other in everyone)
    after = 1 + sum(other.clean > standing.clean for other in everyone)
    row = {
        "rank": _Cell(str(after)),
        "model": model,
        "verdict": _Cell(report["verdict"], "verdict"),
        **{score: _Cell(f"{standing.mean(score):.4f}") for score in scores},
        "plain_rank": _Cell(str(before)),
        "rank_change": _Cell(str(before - after)),
    }
    for task in report["tasks"]:
        figures = {score: task[score]["value"] for score in scores if len(report["tasks"]) > 1}
        figures |= {f"inflation_{end}": task["inflation"][end] for end in ("low", "high")}
        if isinstance(published := standing.published.get(task["task"], {}).get(task["metric"]), int | float):
            figures["published"] = published
        prefix = f"{task['task']} " if len(report["tasks"]) > 1 else ""
        row |= {prefix + title: _Cell(f"{value:z.4f}") for title, value in figures.items()}
        if "not_looked_for" in task:
            row[prefix + "not_looked_for"] = _Cell("; ".join(each["kind"] for each in task["not_looked_for"]), "text")
        row[prefix + "items"] = _Cell(str(task["items"]))
    return row | {"reference": _Cell(report["reference"]["name"] if report["reference"] else NONE, "text")}
