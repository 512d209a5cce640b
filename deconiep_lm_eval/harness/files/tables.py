"""Rows from a user's CSV, TSV, JSON, JSON Lines, Parquet or xlsx file, as people really save them."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from deconiep_lm_eval.harness.files.headers import Header
from deconiep_lm_eval.harness.files.rows import Row, check_limit, column_names, is_filled, nested_cells
from deconiep_lm_eval.harness.files.text_files import delimited_rows, json_records
from deconiep_lm_eval.runtime.errors import DeconIEPError, excerpt

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")


def is_table(name: str) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


def read_table(path: Path, required: list[str], bare: str | None = None, column_order: Sequence[str] = ()) -> list[Row]:
    """The rows that are not empty, under `column_name`s. Cells stay text.

    A `required` entry such as "a|b" is met by either column. `bare` names the column of a JSON list of strings.
    `column_order` names the columns of a file that has no header.
    """
    header = Header(required, column_order)
    table: list[Row] = []
    values = characters = 0
    for row in _rows(path, header, bare):
        if any(map(is_filled, row.cells.values())):
            table.append(row)
            values += len(row.cells)
            # A workbook stores a repeated text once.
            characters += sum(len(value) for value in row.cells.values() if isinstance(value, str))
            check_limit(path, characters, "bytes unpacked")
            check_limit(path, len(table), "rows")
            check_limit(path, values, "values")
    columns = dict.fromkeys(name for row in table for name in row.cells)
    if table and not header.is_met_by(columns):
        raise header.missing(path, columns)
    return table


def _rows(path: Path, header: Header, bare: str | None) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise DeconIEPError(f"{path} is of a type that cannot be read. Save it as one of {', '.join(SUFFIXES)}.")
    if suffix in (".csv", ".tsv"):
        return delimited_rows(path, header)
    if suffix == ".xlsx":
        from deconiep_lm_eval.harness.files.workbook import workbook_rows

        return workbook_rows(path, header)
    if header.column_order:
        raise DeconIEPError(f"{path} names its own fields. Drop `column_order`, and map them with `columns`.")
    if suffix == ".parquet":
        from deconiep_lm_eval.harness.files.parquet_file import parquet_records

        return _record_rows(path, parquet_records(path), bare)
    return _record_rows(path, json_records(path), bare)


def _record_rows(path: Path, records: Iterable[tuple[str, Any]], bare: str | None) -> Iterator[Row]:
    for where, record in records:
        place = f"{path}, {where}"
        if bare and isinstance(record, str):
            record = {bare: record}
        if not isinstance(record, dict):
            raise DeconIEPError(f"{place}: expected an object with named fields, not {excerpt(str(record))}.")
        check_limit(place, len(record), "columns")
        named = zip(column_names(record, place), record.values(), strict=True)
        yield Row(place, dict(cell for name, value in named for cell in nested_cells(name, value)))
