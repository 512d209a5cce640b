"""From lines of cells to rows, by the line that names the columns."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from deconiep_lm_eval.harness.files.rows import Row, cell_text, check_limit, column_name, column_names, is_filled
from deconiep_lm_eval.runtime.errors import DeconIEPError, excerpt

log = logging.getLogger(__name__)

HEADER_WITHIN = 30
_LONGEST_TITLE = 200

NumberedLine = tuple[int, Sequence[Any]]


class MissingColumnsError(DeconIEPError):
    """No header names the columns that are needed."""


@dataclass(frozen=True)
class Header:
    required: Sequence[str]
    """The columns that a file must have. An entry such as "a|b" is met by either column."""
    column_order: Sequence[str] = ()
    """The columns of a file that does not name them."""

    def is_met_by(self, cells: Iterable[Any]) -> bool:
        names = {name for name in map(column_name, cells) if name}
        return all(names.intersection(options.split("|")) for options in self.required)

    def is_header_line(self, cells: Sequence[Any]) -> bool:
        return self.is_met_by(cells) if self.required else sum(map(is_filled, cells)) > 1

    def missing(self, path: Path, columns: Iterable[Any]) -> MissingColumnsError:
        return MissingColumnsError(
            f"{path} needs the columns {', '.join(name.replace('|', ' or ') for name in self.required)}, but has "
            f"{excerpt(', '.join(map(cell_text, columns)), 200)}. Name the columns so in its header."
        )

    def rows_below(self, label: str, lines: Iterable[NumberedLine], unit: str) -> Iterator[Row] | None:
        """The rows below the first line that names the columns, or None if no line near the top does."""
        filled = (line for line in lines if any(map(is_filled, line[1])))
        if self.column_order:
            return _rows(label, filled, self.column_order, "`column_order`", unit)
        title = ""
        for number, cells in islice(filled, HEADER_WITHIN):
            if self.is_header_line(cells):
                if len(title) > _LONGEST_TITLE:
                    log.warning(f"{label}: the text above {unit} {number} is not read. Put any item text in a column.")
                return _rows(label, filled, cells, f"{unit} {number}", unit)
            title += "".join(map(cell_text, cells))
        return None


def _rows(label: str, lines: Iterable[NumberedLine], header: Sequence[Any], named_in: str, unit: str) -> Iterator[Row]:
    header = _trimmed(header)
    check_limit(label, len(header), "columns")
    names, repeated = column_names(header, f"{label}, {named_in}"), [*map(column_name, header)]
    for number, line in lines:
        place, cells = f"{label}, {unit} {number}", _trimmed(line)
        if unit == "line" and len(cells) > len(header):
            raise DeconIEPError(
                f"{place}: it has more cells than the header has columns. "
                "Put quotes around any cell that holds the separator."
            )
        check_limit(place, len(cells), "columns")
        # Joined files repeat their header.
        if column_name(cells[0]) != repeated[0] or [*map(column_name, cells)] != repeated:
            unnamed = (f"column_{position + 1}" for position in range(len(names), len(cells)))
            yield Row(place, dict.fromkeys(names) | dict(zip(chain(names, unnamed), cells, strict=False)))


def _trimmed(cells: Sequence[Any]) -> Sequence[Any]:
    return cells[: next(end for end in range(len(cells), 0, -1) if is_filled(cells[end - 1]))]
