import os
import tracemalloc

import pyarrow
import pyarrow.parquet
import pytest

from deconiep_lm_eval import DeconIEPError
from deconiep_lm_eval.harness.files.rows import LIMITS, MAX_BYTES
from deconiep_lm_eval.harness.files.tables import read_table


def test_size(tmp_path):
    (tmp_path / "q.csv").touch()
    os.truncate(tmp_path / "q.csv", MAX_BYTES + 1)
    with pytest.raises(DeconIEPError, match="over the limit of 268,435,456 bytes"):
        read_table(tmp_path / "q.csv", ["question"])


@pytest.mark.parametrize(
    ("name", "text", "unit"),
    [
        ("q.csv", "question\n" + "Why?\n" * 21, "rows"),
        ("q.jsonl", '{"question": "Why?"}\n' + "{never parsed\n" * 20, "rows"),
        ("q.json", "[" + '{"question": "Why?"},\n' * 21 + "never parsed", "rows"),
        ("q.json", '{"data": [' + "{}," * 20 + "{}]}", "rows"),
        ("q.jsonl", '{"question": [' + "0," * 100 + "never parsed", "values"),
        ("q.json", '{"passage": "' + "x" * 200 + '", "data": [' + '{"question": 1},' * 9 + "{}]}", "bytes unpacked"),
        ("q.csv", "question," + ",".join("abcdefghij") + "\n" + "Why?\n" * 10, "values"),
    ],
    ids=range(7),
)
def test_text_is_counted_before_it_is_parsed(tmp_path, monkeypatch, name, text, unit):
    monkeypatch.setitem(LIMITS, "rows", 20)
    monkeypatch.setitem(LIMITS, "values", 100)
    monkeypatch.setitem(LIMITS, "bytes unpacked", 1_000)
    (tmp_path / name).write_text(text)
    with pytest.raises(DeconIEPError, match=rf"over the limit of [\d,]+ {unit}"):
        read_table(tmp_path / name, ["question"])


@pytest.mark.parametrize("shape", ["text", "list", "object"])
def test_parquet_is_measured_before_it_is_unpacked(tmp_path, shape):
    column = pyarrow.DictionaryArray.from_arrays([0] * 300, ["x" * 2**20])
    if shape == "list":
        column = pyarrow.ListArray.from_arrays([0, 300], column)
    if shape == "object":
        column = pyarrow.StructArray.from_arrays([pyarrow.array(range(300)), column], ["id", "stem"])
    options = {"store_schema": False, "dictionary_pagesize_limit": 2**22}
    pyarrow.parquet.write_table(pyarrow.table({"question": column}), tmp_path / "q.parquet", **options)
    assert (tmp_path / "q.parquet").stat().st_size < 2**20
    tracemalloc.start()
    try:
        with pytest.raises(DeconIEPError, match="bytes unpacked"):
            read_table(tmp_path / "q.parquet", ["question"])
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()


def test_parquet_with_shared_prefixes_or_long_lists(tmp_path, monkeypatch):
    monkeypatch.setitem(LIMITS, "bytes unpacked", 50_000)
    monkeypatch.setitem(LIMITS, "values", 1_000)
    delta = {"use_dictionary": False, "column_encoding": "DELTA_BYTE_ARRAY"}
    for column, options, unit in [(["x" * 1_000] * 100, delta, "bytes unpacked"), ([[0] * 1_001], {}, "values")]:
        pyarrow.parquet.write_table(pyarrow.table({"question": column}), tmp_path / "q.parquet", **options)
        with pytest.raises(DeconIEPError, match=unit):
            read_table(tmp_path / "q.parquet", ["question"])


def test_parquet_of_many_types_is_within_the_limits(tmp_path):
    columns = {
        "question": pyarrow.array(["Why?", None], pyarrow.large_string()),
        "size": pyarrow.array([0.1, 2], pyarrow.float32()),
        "missing": [float("nan")] * 2,
        "notes": pyarrow.array([[("by", "me")], []], pyarrow.map_(pyarrow.string(), pyarrow.string())),
        "choices": [[{"text": "x", "label": "A"}], None],
    }
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "q.parquet", row_group_size=1)
    row = read_table(tmp_path / "q.parquet", ["question"])[0]
    assert [*map(row.text, ("question", "size", "missing")), row.cells["choices.text"]] == ["Why?", "0.1", "", ["x"]]
