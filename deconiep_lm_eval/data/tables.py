"""Rows from a user's CSV, TSV, JSON, JSON Lines, Parquet or xlsx file, as people really save them."""

import csv
import io
import json
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

from deconiep_lm_eval.errors import DeconIEPError, excerpt

MAX_BYTES = 256 * 2**20
MAX_ROWS = 500_000
MAX_COLUMNS = 1_000
SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".ndjson", ".parquet", ".xlsx")
_HEADER_WITHIN = 30

Numbered = tuple[int, Sequence[Any]]


class MissingColumnsError(DeconIEPError):
    """No header names the columns that are needed."""


@dataclass(frozen=True)
class Row:
    place: str
    cells: dict[str, Any]

    def text(self, column: str) -> str:
        value = self.cells.get(column)
        if isinstance(value, list | dict):
            raise DeconIEPError(f"{self.place}: `{column}` holds a list or an object. Write it as text.")
        return cell_text(value).strip()


def cell_text(value: Any) -> str:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return "" if value is None else str(value)


def column_name(header: Any) -> str:
    return re.sub(r"[\s_-]+", "_", cell_text(header).strip().casefold())


def is_table(name: str) -> bool:
    return Path(name).suffix.lower() in SUFFIXES


def read_table(path: Path, required: Sequence[str], bare: str | None = None) -> list[Row]:
    """The rows that are not empty, under `column_name`s. Cells stay text.

    A `required` entry such as "a|b" is met by either column. `bare` names the column of a JSON list of strings.
    """
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise DeconIEPError(f"{path} is of a type that cannot be read. Save it as one of {', '.join(SUFFIXES)}.")
    if suffix in (".csv", ".tsv"):
        rows = _delimited_rows(path, required)
    elif suffix == ".xlsx":
        rows = _workbook_rows(path, required)
    else:
        rows = _record_rows(path, _parquet_records(path) if suffix == ".parquet" else _json_records(path), bare)
    filled = (row for row in rows if any(cell_text(value).strip() for value in row.cells.values()))
    table = list(islice(filled, MAX_ROWS + 1))
    _check_limit(path, len(table), MAX_ROWS, "rows")
    columns = {name for row in table for name in row.cells}
    if table and not _has_columns(columns, required):
        raise _no_header(path, required, sorted(columns))
    return table


def _has_columns(columns: Iterable[str], required: Sequence[str]) -> bool:
    present = set(columns)
    return all(present.intersection(options.split("|")) for options in required)


def _no_header(path: Path, required: Sequence[str], found: Sequence[Any]) -> MissingColumnsError:
    return MissingColumnsError(
        f"{path} needs the columns {', '.join(name.replace('|', ' or ') for name in required)}, but has "
        f"{excerpt(', '.join(map(cell_text, found)), 120)}. Name the columns so in its header."
    )


def _check_limit(path: Path, size: int, limit: int, unit: str) -> None:
    if size > limit:
        raise DeconIEPError(f"{path} is over the limit of {limit:,} {unit}. Split it, or make it a harness task.")


def _check_file(path: Path) -> None:
    if not path.is_file():
        raise DeconIEPError(f"The file {path} was not found. Check the path, which is relative to {Path.cwd()}.")
    _check_limit(path, path.stat().st_size, MAX_BYTES, "bytes")


def _read_text(path: Path) -> str:
    _check_file(path)
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise DeconIEPError(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None


def read_lines(path: Path) -> Iterator[tuple[int, str]]:
    """The lines that are not blank, with their numbers."""
    return ((number, line) for number, line in enumerate(io.StringIO(_read_text(path)), 1) if line.strip())


def _parse_json(text: str, path: Path, line: int = 1, **options: Any) -> Any:
    try:
        return json.loads(text, **options)
    except json.JSONDecodeError as error:
        place = f"{path}, line {line + error.lineno - 1}"
        raise DeconIEPError(f"{place}: not valid JSON ({error.msg}). Mend it, or save the file again.") from None
    except RecursionError:
        raise DeconIEPError(f"{path}, line {line}: the JSON is nested too deeply. Use flat rows.") from None


def read_json(path: Path) -> Any:
    return _parse_json(_read_text(path), path)


def _json_records(path: Path) -> Iterator[tuple[str, Any]]:
    as_written: dict[str, Any] = {"parse_int": str, "parse_float": str, "parse_constant": lambda _: None}
    text = _read_text(path)
    # One object on each line is often saved as .json, and one array as .jsonl.
    one_per_line = re.match(r"\s*\{.*\}[ \t]*(\n\s*\{|\s*$)", text) or re.match(r'\s*"', text)
    if one_per_line or (path.suffix.lower() != ".json" and not re.match(r"\s*\[", text)):
        lines = [(n, _parse_json(line.rstrip(), path, n, **as_written)) for n, line in read_lines(path)]
        if len(lines) != 1 or _wrapped_rows(lines[0][1]) is None:
            return ((f"line {number}", record) for number, record in lines)
    parsed = _parse_json(text, path, **as_written)
    records = parsed if isinstance(parsed, list) else _wrapped_rows(parsed) or [parsed]
    return ((f"item {number}", record) for number, record in enumerate(records, 1))


def _wrapped_rows(parsed: Any) -> list[Any] | None:
    """The rows of {"data": [{…}, …]}."""
    if not isinstance(parsed, dict) or "messages" in parsed:
        return None
    lists = [value for value in parsed.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    return lists[0] if len(lists) == 1 and "question" not in parsed else None


def _parquet_records(path: Path) -> Iterator[tuple[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    _check_file(path)
    try:
        file = pyarrow.parquet.ParquetFile(path)
        _check_limit(path, file.metadata.num_rows, MAX_ROWS, "rows")
        unpacked = sum(file.metadata.row_group(i).total_byte_size for i in range(file.num_row_groups))
        _check_limit(path, unpacked, MAX_BYTES, "bytes unpacked")
        records = file.read().to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise DeconIEPError(f"{path} is not a whole Parquet file ({error}). Save it again.") from None
    return ((f"row {number}", record) for number, record in enumerate(records, 1))


def _record_rows(path: Path, records: Iterable[tuple[str, Any]], bare: str | None) -> Iterator[Row]:
    for where, record in records:
        place = f"{path}, {where}"
        if bare and isinstance(record, str):
            record = {bare: record}
        if not isinstance(record, dict):
            raise DeconIEPError(f"{place}: expected an object with named fields, not {excerpt(str(record))}.")
        yield Row(place, dict(zip(_column_names(record, place), record.values(), strict=True)))


def _column_names(header: Iterable[Any], place: str) -> list[str]:
    names = [column_name(cell) for cell in header]
    named = [name for name in names if name]
    if len(set(named)) < len(named):
        twice = next(name for name in named if named.count(name) > 1)
        raise DeconIEPError(f"{place}: the column `{twice}` stands twice. Rename or remove one.")
    return names


def _is_header(cells: Sequence[Any], required: Sequence[str]) -> bool:
    names = [name for name in map(column_name, cells) if name]
    return _has_columns(names, required) if required else len(names) > 1


def _under_header(label: str, lines: Iterator[Numbered], required: Sequence[str], unit: str) -> Iterator[Row] | None:
    """The rows below the first line that names the columns, or None if no line near the top does."""
    filled = (line for line in lines if any(cell_text(cell).strip() for cell in line[1]))
    header = next((line for line in islice(filled, _HEADER_WITHIN) if _is_header(line[1], required)), None)
    if header is None:
        return None
    _check_limit(Path(label), len(header[1]), MAX_COLUMNS, "columns")
    names = _column_names(header[1], f"{label}, {unit} {header[0]}")
    width = max(index for index, name in enumerate(names) if name) + 1

    def rows() -> Iterator[Row]:
        for number, cells in filled:
            place = f"{label}, {unit} {number}"
            if unit == "line" and any(cell.strip() for cell in cells[width:]):
                raise DeconIEPError(
                    f"{place}: it has more cells than the header has columns. "
                    "Put quotes around any cell that holds the separator."
                )
            if [column_name(cell) for cell in cells] != names:  # Joined files repeat their header.
                padded = chain(cells, [None] * width)
                yield Row(place, {name: cell for name, cell in zip(names, padded, strict=False) if name})

    return rows()


def _delimited_lines(path: Path, text: str, separator: str, strict: bool) -> Iterator[Numbered]:
    reader = csv.reader(io.StringIO(text), delimiter=separator, strict=strict, skipinitialspace=separator != "\t")
    start = 1
    try:
        for cells in reader:
            yield start, cells
            start = reader.line_num + 1
    except csv.Error as error:
        raise DeconIEPError(
            f"{path}, line {start}: {error}. A quoted cell must end with a quote, double any quote inside it, "
            f"and hold at most {csv.field_size_limit():,} characters."
        ) from None


def _delimited_rows(path: Path, required: Sequence[str]) -> Iterator[Row]:
    text = _read_text(path)

    def header_width(separator: str) -> int:
        top = (cells for _, cells in _delimited_lines(path, text, separator, False) if "".join(cells).strip())
        return next((len(cells) for cells in islice(top, _HEADER_WITHIN) if _is_header(cells, required)), 0)

    # The header decides the separator. Counting characters would be misled by commas in the questions.
    separator = max("\t,;|" if path.suffix.lower() == ".tsv" else ",;\t|", key=header_width)
    rows = _under_header(str(path), _delimited_lines(path, text, separator, True), required, "line")
    if rows is None:
        raise _no_header(path, required, [text.strip().partition("\n")[0]])
    return rows


def _workbook_rows(path: Path, required: Sequence[str]) -> Iterator[Row]:
    import openpyxl

    _check_file(path)
    try:
        with zipfile.ZipFile(path) as archive:
            _check_limit(path, sum(entry.file_size for entry in archive.infolist()), MAX_BYTES, "bytes unpacked")
        workbook = openpyxl.load_workbook(io.BytesIO(path.read_bytes()), read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, SyntaxError) as error:
        raise DeconIEPError(f"{path} is not a whole xlsx file ({error}). Save it again.") from None
    tables = {}
    for sheet in workbook.worksheets:
        sheet.reset_dimensions()  # Some writers record a wrong size.
        lines = enumerate(([_shown(cell) for cell in row] for row in sheet.iter_rows()), 1)
        if (rows := _under_header(f"{path}, sheet {sheet.title}", lines, required, "row")) is not None:
            tables[sheet.title] = rows
    if len(tables) > 1:
        raise DeconIEPError(f"{path} has items on several sheets ({', '.join(tables)}). Keep one, or join them.")
    if not tables:
        first = next(workbook.worksheets[0].iter_rows(values_only=True), ())
        raise _no_header(path, required, first)
    return next(iter(tables.values()))


def _shown(cell: Any) -> Any:
    """A cell as the spreadsheet shows it: 7 under the format 000 is 007, and 0.5 under 0% is 50%."""
    value = cell.value
    if isinstance(value, bool):
        return str(value).upper()
    if hasattr(value, "isoformat"):
        return value.isoformat().removesuffix("T00:00:00")
    if isinstance(value, int | float) and (shape := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format)):
        digits, decimals, percent = (len(part or "") for part in shape.groups())
        width = digits + decimals + bool(decimals)
        return f"{value * 100**percent:0{width}.{decimals}f}" + "%" * percent
    return value
