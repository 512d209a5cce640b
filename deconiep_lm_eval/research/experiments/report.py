"""What `compare` and `study` leave in their folder: results.json, report.md and the plots."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from deconiep_lm_eval.research.experiments.outcome import ResultRow
from deconiep_lm_eval.research.experiments.plots import Plot
from deconiep_lm_eval.research.experiments.stored import REPORT, RESULTS, lock_for, write_record
from deconiep_lm_eval.research.experiments.tables import left_out_table
from deconiep_lm_eval.runtime.keys import digest
from deconiep_lm_eval.runtime.storage import write_text
from deconiep_lm_eval.runtime.text_table import Table

Part = Table | Plot


@dataclass(frozen=True)
class Results:
    """What `compare` and `run_study` return: results.json's three lists, and the main tables as `text`."""

    out: Path
    rows: list[ResultRow]
    left_out: list[ResultRow]
    failed: list[ResultRow]
    text: str


def write_results(
    out: Path,
    header: dict[str, Any],
    rows: list[ResultRow],
    left_out: list[ResultRow],
    failed: list[ResultRow],
    sections: Mapping[str, Sequence[Part]],
) -> Results:
    """Write results.json, report.md and the plots. The first section's tables become the result's `text`."""
    left_out = list({digest(note): note for note in left_out}.values())
    notes = [left_out_table(left_out, "Left out"), left_out_table(failed, "Failed")]
    versions = {name: version(name) for name in ("deconiep-lm-eval", "lm-eval", "transformers", "torch")}
    record = header | {"versions": versions, "rows": rows, "left_out": left_out, "failed": failed}
    blocks = []
    with lock_for(out / RESULTS):
        write_record(out / RESULTS, record)
        for title, parts in {**sections, "Not measured": notes}.items():
            shown = [part for part in parts if (part.rows if isinstance(part, Table) else _has_points(part))]
            blocks += [f"## {title}"] * bool(shown)
            for part in shown:
                if isinstance(part, Plot):
                    part.draw(out)
                blocks.append(part.markdown() if isinstance(part, Table) else f"![{part.title}]({part.name}.png)")
        write_text(out / REPORT, "\n\n".join(["# Results", *blocks]) + "\n")
    tables = [part for part in [*next(iter(sections.values()), ()), *notes] if isinstance(part, Table) and part.rows]
    return Results(out, rows, left_out, failed, "\n\n".join(table.text() for table in tables))


def _has_points(plot: Plot) -> bool:
    return any(series.points for panel in plot.panels for series in panel.series)
