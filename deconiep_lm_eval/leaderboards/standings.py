"""A leaderboard's table, as CSV, Markdown and HTML."""

import csv
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from deconiep_lm_eval.auditing.pages import write_page
from deconiep_lm_eval.auditing.report_file import Report
from deconiep_lm_eval.storage import replacing

_LEGEND = (
    "Ranks are by the mean over the tasks. A positive rank_change is a rise once memorised items are corrected. "
    "inflation_low and inflation_high are a 95% interval; ranks that lie within each other's may be chance."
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


class _Cell(NamedTuple):
    text: str
    kind: str = "number"


def write_tables(out: Path, standings: Sequence[Standing]) -> list[Standing]:
    """Returns the standings in the table's order."""
    ordered = sorted(standings, key=lambda each: (-each.mean("decontaminated"), each.model))
    records = [_row(each, standings) for each in ordered]
    header = list(dict.fromkeys(title for record in records for title in record))
    rows = [[record.get(title, _Cell("")) for title in header] for record in records]
    with replacing(out / "leaderboard.csv") as scratch, scratch.open("w", encoding="utf-8", newline="") as file:
        lines = [[_Cell(title, "text") for title in header], *rows]
        csv.writer(file).writerows([_for_spreadsheet(cell) for cell in line] for line in lines)
    for page in ("leaderboard.md", "leaderboard.html"):
        write_page(out / page, header=header, rows=rows, legend=_LEGEND)
    return ordered


def _for_spreadsheet(cell: _Cell) -> str:
    """A spreadsheet would run text that begins like a formula."""
    return "'" + cell.text if cell.kind == "text" and cell.text.startswith(tuple("=+-@\t\r")) else cell.text


def _row(standing: Standing, everyone: Sequence[Standing]) -> dict[str, _Cell]:
    model, report = _Cell(standing.model, "text"), standing.report
    if report is None:
        return {"model": model, "verdict": _Cell("failed", "verdict"), "error": _Cell(standing.error or "", "text")}
    scores = ("plain", "decontaminated")
    before, after = (1 + sum(other.mean(score) > standing.mean(score) for other in everyone) for score in scores)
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
        row[prefix + "items"] = _Cell(str(task["items"]))
    return row | {"reference": _Cell(report["reference"]["name"], "text")}
