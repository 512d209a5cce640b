"""Training data as it is stored: each format as a stream of blocks of rows, and written again without some rows."""

import csv
import io
import json
import re
from collections.abc import Container, Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from types import SimpleNamespace
from typing import IO, Any, AnyStr, NamedTuple

import ijson
import pyarrow as pa
import pyarrow.parquet as pq

from deconiep_lm_eval.runtime.errors import DeconIEPError
from deconiep_lm_eval.scanning.row_text import check_cells

BLOCK_BYTES = 2**21
LONGEST_ROW = 2**28
_CODECS = {".gz": "gzip", ".zst": "zstd", ".zstd": "zstd", ".bz2": "bz2", ".lz4": "lz4"}
# An item in a text file may begin in one block and end in the next.
_OVERLAP = 2**15
_BOM = b"\xef\xbb\xbf"
_JSON = json.JSONDecoder(strict=False)
DAMAGE = (OSError, ValueError, csv.Error, ijson.JSONError, pa.ArrowException)


class RowBlock(NamedTuple):
    """Rows that are not yet parsed, and the share of the file that was read to reach their end."""

    first_row: int
    content: Any
    progress: float


def _codec(path: Path) -> str | None:
    return _CODECS.get(path.suffix.lower())


@contextmanager
def _reading(path: Path) -> Iterator[tuple[io.BufferedReader, Any]]:
    """The file's bytes past any byte order mark, and a function for the share that is read."""
    with pa.OSFile(str(path)) as raw:
        stream = io.BufferedReader(pa.input_stream(raw, compression=_codec(path)), BLOCK_BYTES)
        if stream.peek(len(_BOM)).startswith(_BOM):
            stream.read(len(_BOM))
        if stream.peek(1).startswith(b"version https://git-lfs"):
            raise ValueError("it only points to a file in Git LFS, so run `git lfs pull`")
        size = max(1, raw.size())
        yield stream, lambda: raw.tell() / size


def _line(stream: IO[AnyStr]) -> AnyStr:
    if len(line := stream.readline(LONGEST_ROW)) == LONGEST_ROW:
        raise ValueError(f"a line is longer than {LONGEST_ROW >> 20} MB")
    return line


def _batches(rows: Iterable[Any], stream: io.BufferedReader, first_row: int = 0) -> Iterator[tuple[int, list[Any]]]:
    batch, start = [], stream.raw.tell()
    for row in rows:
        batch.append(row)
        if stream.raw.tell() - start >= BLOCK_BYTES:
            yield first_row, batch
            first_row, batch, start = first_row + len(batch), [], stream.raw.tell()
    yield first_row, batch


class Format:
    """A format's `blocks` are cheap to make and to send. Another process turns each into `rows`."""

    is_continuous = False
    """Whether an item may run over several rows."""

    def blocks(self, path: Path) -> Iterator[RowBlock]:
        raise NotImplementedError

    def rows(self, content: Any) -> Iterable[Any]:
        return list(content)

    def parsed(self, row: Any) -> Any:
        """Raises ValueError or RecursionError for a damaged row."""
        return row

    def rewrite(self, path: Path, out: Path, dropped: Container[int]) -> None:
        raise NotImplementedError


class JsonLines(Format):
    def blocks(self, path: Path) -> Iterator[RowBlock]:
        with _reading(path) as (stream, progress):
            first_row = 0
            while lines := stream.read(BLOCK_BYTES) + _line(stream):
                yield RowBlock(first_row, lines, progress())
                first_row += lines.count(b"\n")

    def rows(self, content: bytes) -> Iterable[bytes]:
        return content.removesuffix(b"\n").split(b"\n")

    def parsed(self, row: bytes) -> Any:
        return _JSON.decode(row.decode()) if row.strip() else None

    def rewrite(self, path: Path, out: Path, dropped: Container[int]) -> None:
        with pa.output_stream(str(out), compression=_codec(path)) as stream:
            for first_row, lines, _ in JsonLines.blocks(self, path):
                kept = (line for row, line in enumerate(io.BytesIO(lines), first_row) if row not in dropped)
                stream.write(b"".join(kept))


class Text(JsonLines):
    """A row is a line."""

    is_continuous = True

    def blocks(self, path: Path) -> Iterator[RowBlock]:
        before = b""
        for first_row, lines, progress in super().blocks(path):
            yield RowBlock(first_row - before.count(b"\n"), before + lines, progress)
            before = lines[-_OVERLAP:].partition(b"\n")[2]

    def parsed(self, row: bytes) -> str:
        if row.count(0) > len(row) / 3:  # As in UTF-16.
            raise ValueError("it is not UTF-8 text")
        return row.decode()


class Json(Format):
    """A row is an element of the file's list or, if it has none at its top, one of its values."""

    def _values(self, stream: io.BufferedReader) -> tuple[bool, Iterator[Any]]:
        is_list = stream.peek(1).lstrip().startswith(b"[")
        since_a_row = 0

        def read(size: int) -> bytes:
            nonlocal since_a_row
            if (since_a_row := since_a_row + size) > LONGEST_ROW:
                raise ValueError(f"a value is longer than {LONGEST_ROW >> 20} MB, so save its rows as JSON Lines")
            return stream.read(size)

        def values() -> Iterator[Any]:
            nonlocal since_a_row
            for value in ijson.items(
                SimpleNamespace(read=read), "item" * is_list, multiple_values=True, use_float=True
            ):
                since_a_row = 0
                yield value

        return is_list, values()

    def blocks(self, path: Path) -> Iterator[RowBlock]:
        with _reading(path) as (stream, progress):
            if stream.peek(1):
                yield from (RowBlock(*batch, progress()) for batch in _batches(self._values(stream)[1], stream))

    def rewrite(self, path: Path, out: Path, dropped: Container[int]) -> None:
        with _reading(path) as (source, _), pa.output_stream(str(out), compression=_codec(path)) as stream:
            is_list, values = self._values(source)
            if not is_list and len(first := [*islice(values, 2)]) < 2:
                raise DeconIEPError(f"{path} is one JSON object, and would be dropped whole. Save its rows as a list.")
            values = values if is_list else chain(first, values)
            stream.write(b"[" * is_list)
            kept = (json.dumps(value, ensure_ascii=False) for row, value in enumerate(values) if row not in dropped)
            for number, line in enumerate(kept):
                stream.write(f"{',' * (is_list and number > 0)}{line}\n".encode())
            stream.write(b"]\n" * is_list)


class Delimited(Format):
    """Its first line is row −1, so that the rows under a header count from 0. It is searched too."""

    def _records(self, stream: io.BufferedReader) -> Iterator[bytes]:
        """Each row as it is stored. The separator matters only where it begins a quoted cell, so that decides it."""
        sample, lines = stream.peek(1).decode("latin-1"), list[str]()
        header = sample.partition("\n")[0]
        separator = max(",;\t|", key=lambda each: (len(re.findall(f'[{each}]"[^"]', sample)), header.count(each)))

        # Any bytes will do here, and any line ending. `parsed` names the rows that are not UTF-8.
        text = io.TextIOWrapper(stream, "latin-1", newline="")

        def noted() -> Iterator[str]:
            while line := _line(text):
                lines.append(line)
                yield line
            if lines:
                raise ValueError("a quoted cell is never closed")

        csv.field_size_limit(LONGEST_ROW)
        for _ in csv.reader(noted(), delimiter=separator):
            yield "".join(lines).encode("latin-1")
            lines.clear()
        text.detach()  # Or it would close the stream.

    def blocks(self, path: Path) -> Iterator[RowBlock]:
        with _reading(path) as (stream, progress):
            yield from (RowBlock(*batch, progress()) for batch in _batches(self._records(stream), stream, -1))

    def parsed(self, row: bytes) -> str:
        check_cells(line := Text().parsed(row))
        return line.replace('""', '"')

    def rewrite(self, path: Path, out: Path, dropped: Container[int]) -> None:
        with _reading(path) as (source, _), pa.output_stream(str(out), compression=_codec(path)) as stream:
            for row, record in enumerate(self._records(source), -1):
                stream.write(record * (row not in dropped))


class Columnar(Format):
    def _table(self, path: Path) -> tuple[pa.Schema, Iterator[tuple[pa.RecordBatch, float]]]:
        """Its schema, and each batch with the share of the file that ends with it."""
        raise NotImplementedError

    def _writer(self, path: Path, out: Path, schema: pa.Schema) -> Any:
        raise NotImplementedError

    def blocks(self, path: Path) -> Iterator[RowBlock]:
        first_row = 0
        for batch, progress in self._table(path)[1]:
            size = max(1, len(batch) * BLOCK_BYTES // max(1, batch.nbytes))
            for start in range(0, len(batch), size):
                # As bytes, or a slice would travel with all of its batch.
                piece = batch.slice(start, size)
                with pa.ipc.new_stream(sink := pa.BufferOutputStream(), piece.schema) as writer:
                    writer.write_batch(piece)
                yield RowBlock(first_row + start, sink.getvalue().to_pybytes(), progress)
            first_row += len(batch)

    def rows(self, content: bytes) -> Iterable[Any]:
        return list(pa.ipc.open_stream(content).read_all().to_pylist())

    def rewrite(self, path: Path, out: Path, dropped: Container[int]) -> None:
        first_row, (schema, batches) = 0, self._table(path)
        with self._writer(path, out, schema) as writer:
            for batch, _ in batches:
                writer.write_batch(batch.filter(pa.array([first_row + at not in dropped for at in range(len(batch))])))
                first_row += len(batch)


class Parquet(Columnar):
    def _table(self, path: Path) -> tuple[pa.Schema, Iterator[tuple[pa.RecordBatch, float]]]:
        file = pq.ParquetFile(path, buffer_size=BLOCK_BYTES, pre_buffer=False, page_checksum_verification=True)
        groups = file.metadata.num_row_groups

        def batches() -> Iterator[tuple[pa.RecordBatch, float]]:
            for number in range(groups):
                group, done = file.metadata.row_group(number), 0
                size = max(1, min(2**15, group.num_rows * BLOCK_BYTES // max(1, group.total_byte_size)))
                for batch in file.iter_batches(size, [number], use_threads=False):
                    done += len(batch)
                    yield batch, (number + done / group.num_rows) / groups

        return file.schema_arrow, batches()

    def _writer(self, path: Path, out: Path, schema: pa.Schema) -> Any:
        return pq.ParquetWriter(out, schema, compression="zstd")


class Arrow(Columnar):
    """Arrow's file format, or the stream that `datasets` saves."""

    def _is_a_file(self, path: Path) -> bool:
        with path.open("rb") as file:
            return file.read(6) == b"ARROW1"

    def _table(self, path: Path) -> tuple[pa.Schema, Iterator[tuple[pa.RecordBatch, float]]]:
        raw = pa.OSFile(str(path))
        if not self._is_a_file(path):
            stream = pa.ipc.open_stream(raw)
            return stream.schema, ((batch, raw.tell() / raw.size()) for batch in stream)
        file = pa.ipc.open_file(raw)
        count = file.num_record_batches
        return file.schema, ((file.get_batch(number), (number + 1) / count) for number in range(count))

    def _writer(self, path: Path, out: Path, schema: pa.Schema) -> Any:
        return (pa.ipc.new_file if self._is_a_file(path) else pa.ipc.new_stream)(str(out), schema)


_COMPRESSIBLE: dict[str, Format] = {
    **dict.fromkeys((".jsonl", ".ndjson"), JsonLines()),
    ".json": Json(),
    **dict.fromkeys((".csv", ".tsv"), Delimited()),
    **dict.fromkeys((".txt", ".text", ".md", ".rst", ".tex", ".html", ".htm", ".xml", ".py"), Text()),
}
_COLUMNAR: dict[str, Format] = {".parquet": Parquet(), **dict.fromkeys((".arrow", ".feather"), Arrow())}
SUFFIXES = ", ".join([*_COMPRESSIBLE, *_COLUMNAR])


def format_of(path: Path) -> Format | None:
    if _codec(path):
        return _COMPRESSIBLE.get(path.with_suffix("").suffix.lower())
    return (_COMPRESSIBLE | _COLUMNAR).get(path.suffix.lower())
