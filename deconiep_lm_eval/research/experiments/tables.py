"""The paper's Tables 2 and 3."""

from collections.abc import Sequence

from deconiep_lm_eval.harness.split_task import SPLITS
from deconiep_lm_eval.research.experiments.outcome import ResultRow, grouped, pooled
from deconiep_lm_eval.runtime.text_table import Name, Table


def figure_text(rows: Sequence[ResultRow], name: str, digits: int = 3) -> str:
    """A figure pooled over rows: its mean, and `± margin` if the rows give it one."""
    if not (figure := pooled(rows, name)):
        return "–"
    mean = f"{figure[0]:{'+' * name.endswith('_signed')}z.{digits}f}"
    has_margin = any(f"{name.removesuffix('_signed')}_margin" in row for row in rows)
    return f"{mean} ± {figure[1]:.3f}" if has_margin else mean


def accuracy_table(rows: Sequence[ResultRow], title: str) -> Table:
    """Table 2: a block for each model, and a column for each split of each benchmark."""
    present = grouped(rows, "benchmark", "split")
    columns = [(name, split) for (name,) in grouped(rows, "benchmark") for split in SPLITS if (name, split) in present]
    lines: list[list[str]] = []
    for (model,), of_model in grouped(rows, "model").items():
        by_column = grouped(of_model, "benchmark", "split")
        twins = [_twin_cell(by_column.get(column, [])) for column in columns]
        lines.append([Name(model), "clean twin", "", *twins])
        for (method, access), of_method in grouped(of_model, "method", "access").items():
            cells = grouped(of_method, "benchmark", "split")
            lines.append(["", Name(method), access, *(_accuracy_cell(cells.get(column, [])) for column in columns)])
    header = ["Model", "Method", "Access", *(Name(f"{name} {split}") for name, split in columns)]
    note = "The score, then its RC (residual contamination): its distance from the twin's, with a paired 95% interval."
    return Table(title, header, lines, note)


def _one_per_seed(rows: Sequence[ResultRow]) -> list[ResultRow]:
    return [of_seed[0] for of_seed in grouped(rows, "seed").values()]


def _twin_cell(rows: Sequence[ResultRow]) -> str:
    each_seed = _one_per_seed(rows)
    return f"{figure_text(each_seed, 'twin')}, {figure_text(each_seed, 'twin_items', digits=0)} items" if rows else "–"


def _accuracy_cell(rows: Sequence[ResultRow]) -> str:
    if not rows:
        return "–"
    fewer = any(row["items"] < row["twin_items"] for row in rows)
    kept = f", {figure_text(rows, 'items', digits=0)} kept" if fewer else ""
    return f"{figure_text(rows, 'score')} ({figure_text(rows, 'rc')}){kept}"


def utility_table(rows: Sequence[ResultRow], title: str) -> Table:
    """Table 3: each method's BUD, with its agreement with the twin and its time."""
    lines = []
    for (model, benchmark, method), of_method in grouped(rows, "model", "benchmark", "method").items():
        each_seed = _one_per_seed(of_method)
        exact = [row for row in of_method if row["split"] == "exact"]
        seconds = [figure_text(each_seed, f"{part}_seconds", digits=0) for part in ("tuning", "scoring")]
        utility = [figure_text(each_seed, "bud"), figure_text(each_seed, "bud_items", digits=0)]
        agreement = figure_text(exact, "agreement", digits=2)
        lines.append([Name(model), Name(benchmark), Name(method), *utility, agreement, *seconds])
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
