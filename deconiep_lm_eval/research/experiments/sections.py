"""The tables and plots of each of the paper's experiments."""

from collections.abc import Callable, Iterator, Sequence
from statistics import fmean

import numpy as np

from deconiep_lm_eval.harness.split_task import SPLITS
from deconiep_lm_eval.methods.filter import predicted_score
from deconiep_lm_eval.research.experiments import analyses
from deconiep_lm_eval.research.experiments.grid import MAIN
from deconiep_lm_eval.research.experiments.outcome import CellResult, ResultRow, grouped, on_frontier, pooled
from deconiep_lm_eval.research.experiments.plots import Panel, Plot, Series, trade_off
from deconiep_lm_eval.research.experiments.report import Part
from deconiep_lm_eval.research.experiments.tables import accuracy_table, figure_text, utility_table
from deconiep_lm_eval.runtime.text_table import Name, Table

Rows = Sequence[ResultRow]
_PLACE = ("model", "benchmark", "occurrences")
_UNFILTERED = {"clean twin": "twin", "unfiltered": "unfiltered"}
_MISSED = np.linspace(0, 1, 41).tolist()
_HEADINGS = {
    "items": "Items",
    "score": "Score",
    "twin": "Twin",
    "rc": "RC",
    "rc_signed": "Score less the twin's",
    "bud": "BUD",
    "perturbed": "Under δ",
    "paraphrased": "Under paraphrase",
    "missed": "FNR",
    "false_alarms": "FPR",
    "unfiltered": "Unfiltered",
    "filtered": "Filtered",
    "predicted": "Equation 9",
    "kl": "KL to the twin",
    "bound": "Bound",
    "gap": "Measured gap",
}


def sections_of(outcomes: Sequence[CellResult]) -> tuple[dict[str, list[Part]], dict[str, list[ResultRow]]]:
    """The report's sections, and the rows of those whose figures are not an RC or a BUD."""

    def rows(experiment: str, of: Callable[[CellResult], list[ResultRow]] = CellResult.rows) -> list[ResultRow]:
        return [row for outcome in outcomes if outcome.about["experiment"] == experiment for row in of(outcome)]

    figures = {
        "similarity": rows("similarity", analyses.similarity_rows),
        "filtering": rows("filtering", analyses.filtering_rows),
        "bound": rows("bound", analyses.bound_rows),
    }
    main = rows(MAIN)
    sections = {
        "Methods (Tables 2, 3, 5 and 6; Figure 2)": _methods(main),
        "The RC–BUD trade-off (Table 4; Figure 9)": _zeta(rows("zeta"), main),
        "Model size (Figure 3)": _size(rows("size")),
        "Similarity (Figure 4)": _similarity(figures["similarity"]),
        "A contaminated reference (Figure 5)": _reference(rows("reference")),
        "Detect, then filter (Figures 6 and 7)": _filtering(figures["filtering"]),
        "Code generation (E.3)": _code(rows("code")),
        "Learned against random noise (E.5)": _noise(rows("noise")),
        "The auxiliary set's size (E.6)": _auxiliary(rows("auxiliary")),
        "Theorem 1": _bound(figures["bound"]),
    }
    return {title: list(parts) for title, parts in sections.items()}, figures


def _table(title: str, rows: Rows, value: str | None, figures: Sequence[str], note: str = "") -> Table:
    """A line for each simulation, method and value, pooled over seeds."""
    lines = []
    for (model, benchmark, occurrences, _), of_method in grouped(rows, *_PLACE, "method").items():
        for (number,), at_value in grouped(of_method, "value").items():
            names = [Name(model), Name(benchmark), str(occurrences), Name(at_value[0]["method"])]
            cells = [figure_text(at_value, name, digits=0 if name == "items" else 3) for name in figures]
            lines.append([*names, *([f"{number:g}"] if value else []), *cells])
    header = ["Model", "Leaked", "o", "Method", *([value] if value else []), *map(_HEADINGS.__getitem__, figures)]
    return Table(title, header, lines, note)


def _places(rows: Rows) -> Iterator[tuple[str, list[ResultRow]]]:
    """The rows of each simulation, under its title."""
    for (model, benchmark, occurrences), group in grouped(rows, *_PLACE).items():
        yield f"{model}, {benchmark}, o = {occurrences}", group


def _lines(rows: Rows, x: str, y: str) -> list[Series]:
    return [Series.of(method, group, x, y) for (method,), group in grouped(rows, "method").items()]


def _panels(rows: Rows, x_label: str, y_label: str, y: str, levels: dict[str, str], log_x: bool = False) -> list[Panel]:
    """For each simulation, the figure `y` by the experiment's value. `levels` are figures to draw flat, by label."""
    panels = []
    for place, group in _places(rows):
        flat = {label: figure[0] for label, name in levels.items() if (figure := pooled(group, name))}
        panels.append(Panel(place, x_label, y_label, _lines(group, "value", y), flat, log_x))
    return panels


def _methods(rows: Rows) -> Iterator[Part]:
    for (occurrences,), group in grouped(rows, "occurrences").items():
        yield accuracy_table(group, f"Scores and RC, o = {occurrences}")
        yield utility_table(group, f"BUD and time, o = {occurrences}")
    by_split = {split: _lines(group, "occurrences", "rc") for (split,), group in grouped(rows, "split").items()}
    panels = [Panel(split, "Occurrences", "RC", by_split[split]) for split in SPLITS if split in by_split]
    yield Plot("occurrences", "RC by occurrences, over all models and benchmarks", panels)


def _zeta(rows: Rows, main: Rows) -> Iterator[Part]:
    yield _table("RC and BUD by ζ", rows, "ζ", ["items", "score", "rc", "bud"])
    curves, points = dict(_places(rows)), dict(_places(main))
    lines = []
    for place, group in points.items():
        exact = grouped([row for row in group if row["split"] == "exact"], "method")
        both = {method: (pooled(of_method, "rc"), pooled(of_method, "bud")) for (method,), of_method in exact.items()}
        best = on_frontier({method: (rc[0], bud[0]) for method, (rc, bud) in both.items() if rc and bud})
        lines += [[Name(place), Name(", ".join(best))]] * bool(best)
    note = "No other method is as good in both BUD and RC on exact items, and better in one. Intervals are not weighed."
    yield Table("The frontier", ["Simulation", "Methods"], lines, note)
    panels = [trade_off(place, points.get(place, []), curves.get(place, [])) for place in curves or points]
    yield Plot("rc-bud", "RC against BUD", panels)


def _size(rows: Rows) -> Iterator[Part]:
    size = "Million parameters"
    rows = [row | {"value": float(f"{row['parameters'] / 1e6:.3g}")} for row in rows]
    yield _table("RC and BUD by size", rows, size, ["items", "rc", "bud"])
    panels = [
        Panel(f"{benchmark}, o = {occurrences}", size, _HEADINGS[y], _lines(group, "value", y), log_x=True)
        for (benchmark, occurrences), group in grouped(rows, "benchmark", "occurrences").items()
        for y in ("rc", "bud")
    ]
    yield Plot("size", "RC on exact items, and BUD, by model size", panels)


def _similarity(rows: Rows) -> Iterator[Part]:
    note = "The cosine between a prompt's mean embedding and the same after δ, or after a paraphrase."
    yield _table("Similarity by ζ", rows, "ζ", ["items", "perturbed", "paraphrased"], note)
    panels = _panels(rows, "ζ", "Cosine", "perturbed", {"paraphrase": "paraphrased"}, log_x=True)
    yield Plot("similarity", "Similarity to the original prompt", panels)


def _reference(rows: Rows) -> Iterator[Part]:
    share = "Share of the leak in the reference"
    yield _table("Exact items, by the reference's contamination", rows, share, ["items", "score", "twin", "rc"])
    with_margins = [row | {"score_margin": row["rc_margin"]} for row in rows]
    panels = _panels(with_margins, share, "Score on exact items", "score", {"clean twin": "twin"})
    yield Plot("reference", "A contaminated reference", panels)


def _filtering(rows: Rows) -> Iterator[Part]:
    figures = ["items", "missed", "false_alarms", "twin", "unfiltered", "filtered", "predicted"]
    yield _table("Scores by the benchmark's leaked share", rows, "Leaked share", figures)
    measured, simulated = [], []
    for place, group in _places(rows):
        series = [Series.of(label, group, "value", y) for label, y in _UNFILTERED.items()]
        for (method,), of_method in grouped(group, "method").items():
            series.append(Series.of(method, of_method, "value", "filtered"))
            series.append(Series.of(f"{method}, by Equation 9", of_method, "value", "predicted", dashed=True))
        measured.append(Panel(place, "Leaked share", "Score", series))
        scores = [fmean(row[name] for row in group) for name in ("leaked", "unleaked")]
        for rate in (0.01, 0.1, 0.3):
            curves = [
                Series(f"leaked share {share}", [(m, predicted_score(share, m, rate, *scores), 0) for m in _MISSED])
                for share in analyses.LEAKED_SHARES[1:]
            ]
            simulated.append(Panel(f"{place}\nFPR {rate}", "FNR", "Score", curves, {"no leak": scores[1]}, ticks=False))
    yield Plot("filtering", "Detect, then filter: measured and predicted", measured)
    yield Plot("filtering-errors", "Equation 9, by the detector's errors", simulated)


def _code(rows: Rows) -> Iterator[Part]:
    yield _table("RC and BUD on code", rows, None, ["items", "score", "twin", "rc", "bud"])
    panels = [
        Panel(f"{model}, {benchmark}", "Occurrences", _HEADINGS[y], _lines(group, "occurrences", y))
        for (model, benchmark), group in grouped(rows, "model", "benchmark").items()
        for y in ("rc", "bud")
    ]
    yield Plot("code", "Code generation", panels)


def _noise(rows: Rows) -> Iterator[Part]:
    yield _table("Learned and random δ, by ζ", rows, "ζ", ["items", "rc_signed", "bud"])
    panels = [
        Panel(place, "ζ", _HEADINGS[y], _lines(group, "value", y), {"no difference": 0.0}, True, error_bar_floor=floor)
        for place, group in _places(rows)
        for y, floor in (("rc_signed", -1), ("bud", 0))
    ]
    yield Plot("noise", "Learned against random δ", panels)


def _auxiliary(rows: Rows) -> Iterator[Part]:
    yield _table("RC by the number of auxiliary items", rows, "Auxiliary items", ["items", "score", "rc"])
    panels = _panels(rows, "Auxiliary items", "RC", "rc", {})
    yield Plot("auxiliary", "RC on exact items, by the auxiliary set's size", panels)


def _bound(rows: Rows) -> Iterator[Part]:
    note = (
        "On exact items with choices. The gap is the difference from the twin in the probability of the right choice, "
        "which the theorem bounds. RC is the difference in accuracy, which it does not."
    )
    yield _table("The bound beside the measured gap", rows, None, ["items", "kl", "bound", "gap", "rc"], note)
    panels = []
    for place, group in _places(rows):
        series = [Series("gap = bound", [(0, 0, 0), (1, 1, 0)], dashed=True)]
        for (method,), of_method in grouped(group, "method").items():
            series.append(Series(method, [(row["bound"], row["gap"], row["gap_margin"]) for row in of_method]))
        panels.append(Panel(place, "Bound", "Measured gap", series, ticks=False))
    yield Plot("bound", "Theorem 1", panels)
