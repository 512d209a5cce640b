"""Plots, described as data and drawn by one function."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import chain, cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter

from deconiep_lm_eval.research.experiments.outcome import ResultRow, grouped, pooled
from deconiep_lm_eval.runtime.storage import replacing

_COLUMNS = 3
_MARKERS = "os^DvP<X>*h"


@dataclass(frozen=True)
class Series:
    """A line through `points`, each of which is x, y and the margin of y, and may have a note."""

    label: str
    points: Sequence[tuple[float, float, float]]
    dashed: bool = False
    notes: Sequence[str] = ()

    @classmethod
    def of(cls, label: str, rows: Sequence[ResultRow], x: str, y: str, dashed: bool = False) -> "Series":
        figures = ((value, pooled(group, y)) for (value,), group in grouped(rows, x).items())
        return cls(label, sorted((value, *figure) for value, figure in figures if figure), dashed)


@dataclass(frozen=True)
class Panel:
    """One pair of axes. `levels` are labelled horizontal lines. `ticks` marks the x axis at the points alone."""

    title: str
    x_label: str
    y_label: str
    series: Sequence[Series]
    levels: dict[str, float] = field(default_factory=dict)
    log_x: bool = False
    ticks: bool = True
    error_bar_floor: float = 0


@dataclass(frozen=True)
class Plot:
    name: str
    title: str
    panels: Sequence[Panel]

    def draw(self, folder: Path) -> None:
        columns = 2 if len(self.panels) == 4 else min(_COLUMNS, len(self.panels))
        lines = math.ceil(len(self.panels) / columns)
        labels = dict.fromkeys(series.label for panel in self.panels for series in panel.series)
        colours = [*colormaps["tab10"].colors, *colormaps["Dark2"].colors[::-1]]  # type: ignore[attr-defined]
        styles = dict(zip(labels, zip(cycle(colours), cycle(_MARKERS)), strict=False))
        # A user's $ stays text.
        with rc_context({"text.parse_math": False, "font.size": 9}):
            figure = Figure(figsize=(4.4 * columns + 2.2, 3.6 * lines + 0.3), layout="constrained")
            handles: dict[str, Any] = {}
            for number, panel in enumerate(self.panels, 1):
                handles |= _draw(figure.add_subplot(lines, columns, number), panel, styles)
            figure.legend(handles.values(), handles, loc="outside right center", frameon=False)
            figure.suptitle(self.title)
            with replacing(folder / f"{self.name}.png") as scratch:
                figure.savefig(scratch, format="png", dpi=100)


def _draw(axes: Any, panel: Panel, styles: dict[str, tuple[Any, str]]) -> dict[str, Any]:
    handles = {}
    for series in filter(lambda series: series.points, panel.series):
        (x, y, margins), (colour, marker) = zip(*series.points, strict=True), styles[series.label]
        line = "none" if len(x) == 1 else "--" if series.dashed else "-"
        shape = {"marker": marker if len(x) < 20 else None, "markerfacecolor": "none", "markeredgewidth": 1.5}
        (handles[series.label],) = axes.plot(x, y, color=colour, linestyle=line, markersize=7, **shape)
        low, high = np.subtract(y, margins).clip(panel.error_bar_floor), np.add(y, margins).clip(max=1)
        axes.vlines(x, low, high, colour, alpha=0.3)
        for note, *place in zip(series.notes, x, y, strict=False):
            axes.annotate(note, place, xytext=(6, 4), textcoords="offset points", color=colour, fontsize=7)
    for (label, level), line in zip(panel.levels.items(), cycle([":", "-."])):
        handles[label] = axes.axhline(level, color="black", linestyle=line, linewidth=1)
    values = sorted({point[0] for series in panel.series for point in series.points})
    if panel.log_x and values and values[0] > 0:
        axes.set_xscale("log")
        axes.xaxis.set_minor_formatter(NullFormatter())
    if panel.ticks:
        axes.set_xticks(values, [f"{value:.3g}" for value in values])
    axes.ticklabel_format(axis="y", useOffset=False)
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
    axes.grid(alpha=0.2)
    return handles


def trade_off(title: str, points: Sequence[ResultRow], curves: Sequence[ResultRow] = ()) -> Panel:
    """RC on exact items against BUD: a point for each method, and a line through each ζ of the `curves`."""

    def place(rows: Sequence[ResultRow]) -> list[tuple[float, float, float]]:
        exact = [row for row in rows if row["split"] == "exact"]
        rc, bud = pooled(exact, "rc"), pooled(exact, "bud")
        return [(bud[0], *rc)] if rc and bud else []

    series = [Series(method, place(of_method)) for (method,), of_method in grouped(points, "method").items()]
    for (method,), of_method in grouped(curves, "method").items():
        places = {zeta: place(at_zeta) for (zeta,), at_zeta in sorted(grouped(of_method, "value").items())}
        notes = [f"{zeta:g}" for zeta in places if places[zeta]]
        series.append(Series(f"{method}, by ζ", list(chain(*places.values())), notes=notes))
    return Panel(title, "BUD", "RC on exact items", series, ticks=False)
