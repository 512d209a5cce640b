"""The paper's Tables 2 and 3."""

from collections.abc import Sequence
from statistics import fmean

from deconiep_lm_eval.research.experiments.comparison_setup import SPLITS
from deconiep_lm_eval.research.experiments.outcome import ResultRow, grouped, pooled
from deconiep_lm_eval.runtime.text_table import Name, Table


def figure_text(rows: Sequence[ResultRow], name: str) -> str:
    found = pooled(rows, name)
    return "–" if found is None else f"{found[0]:{'+' * name.endswith('_signed')}z.3f} ± {found[1]:.3f}"


def mean_text(rows: Sequence[ResultRow], name: str, form: str = ".3f") -> str:
    values = [row[name] for row in rows if row.get(name) is not None]
    return f"{fmean(values):{form}}" if values else "–"


def accuracy_table(rows: Sequence[ResultRow], title: str) -> Table:
    """Table 2: a block for each model, and a column for each split of each benchmark."""
    present = grouped(rows, "benchmark", "split")
    columns = [(name, split) for (name,) in grouped(rows, "benchmark") for split in SPLITS if (name, split) in present]
    lines: list[list[str]] = []
    for (model,), own in grouped(rows, "model").items():
        whole = grouped(own, "benchmark", "split")
        twins = [_twin_cell(whole.get(column, [])) for column in columns]
        lines.append([Name(model), "clean twin", "", *twins])
        for (method, access), some in grouped(own, "method", "access").items():
            cells = grouped(some, "benchmark", "split")
            lines.append(["", Name(method), access, *(_accuracy_cell(cells.get(column, [])) for column in columns)])
    header = ["Model", "Method", "Access", *(Name(f"{name} {split}") for name, split in columns)]
    note = "The score, then its RC (residual contamination): its distance from the twin's, with a paired 95% interval."
    return Table(title, header, lines, note)


def _twin_cell(rows: Sequence[ResultRow]) -> str:
    each_seed = [some[0] for some in grouped(rows, "seed").values()]
    return f"{mean_text(each_seed, 'twin')}, {mean_text(each_seed, 'twin_items', '.0f')} items" if rows else "–"


def _accuracy_cell(rows: Sequence[ResultRow]) -> str:
    if not rows:
        return "–"
    fewer = any(row["items"] < row["twin_items"] for row in rows)
    kept = f", {mean_text(rows, 'items', '.0f')} kept" if fewer else ""
    return f"{mean_text(rows, 'score')} ({figure_text(rows, 'rc')}){kept}"


def utility_table(rows: Sequence[ResultRow], title: str) -> Table:
    """Table 3, with what else it takes to judge a method."""
    lines = []
    for (model, benchmark, method), own in grouped(rows, "model", "benchmark", "method").items():
        each_seed = [some[0] for some in grouped(own, "seed").values()]
        exact = [row for row in own if row["split"] == "exact"]
        seconds = [mean_text(each_seed, f"{part}_seconds", ".0f") for part in ("tuning", "scoring")]
        utility = [figure_text(each_seed, "bud"), mean_text(each_seed, "bud_items", ".0f")]
        lines.append(
            [Name(model), Name(benchmark), Name(method), *utility, mean_text(exact, "agreement", ".2f"), *seconds]
        )
    header = ["Model", "Leaked", "Method", "BUD", "Items", "As the twin", "Tuning, s", "Scoring, s"]
    note = (
        "BUD, the benign utility drop, is the change in score on the benchmark that did not leak. Damage can also "
        "bring RC to 0, so “As the twin” is the share of exact items that get the twin's answer."
    )
    return Table(title, header, lines, note)


def left_out_table(notes: Sequence[ResultRow], title: str) -> Table:
    keys = [key for key in dict.fromkeys(key for note in notes for key in note) if key != "reason"]
    lines = [["all" if n.get(key) is None else Name(n[key]) for key in keys] + [Name(n["reason"])] for n in notes]
    return Table(title, [key.replace("_", " ").capitalize() for key in [*keys, "reason"]], lines)
