import re
import zipfile
from datetime import date, datetime, time, timedelta

import openpyxl
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from openpyxl.styles.numbers import BUILTIN_FORMATS

from deconiep_lm_eval import DeconIEPError
from deconiep_lm_eval.harness.files.tables import read_table


def book_of(*rows):
    book = openpyxl.Workbook()
    for row in [("question", "answer"), *rows]:
        book.active.append(row)
    return book


@pytest.fixture
def read(tmp_path):
    def call(book, column="answer", stored=b""):
        book.save(tmp_path / "saved.xlsx")
        with zipfile.ZipFile(tmp_path / "saved.xlsx") as saved, zipfile.ZipFile(tmp_path / "q.xlsx", "w") as edited:
            for name in saved.namelist():
                edited.writestr(name, re.sub(rb"<v ?/>|<v></v>", b"<v>%s</v>" % stored, saved.read(name)))
        return [row.text(column) for row in read_table(tmp_path / "q.xlsx", ["question", "answer"])]

    return call


@pytest.mark.parametrize(
    ("value", "code", "shown"),
    [
        (4.5, "0", "5"),
        (0.625, "0.00", "0.63"),
        (1.005, "0.00", "1.01"),
        (-7, "000", "-007"),
        (-0.001, "0.00", "0.00"),
        (0.5, "#.0#", ".5"),
        (0.145, "0%", "15%"),
        (1234567.5, "#,##0", "1,234,568"),
        (1250000, '0.0,,"M"', "1.3M"),
        (-9.5, '"$"#,##0.00', "-$9.50"),
        (9.5, r"#,##0.00\ [$€-407]", "9.50 €"),
        (-1500, "#,##0_);[Red](#,##0)", "(1,500)"),
        (0, '0;-0;"none"', "none"),
        (-12, BUILTIN_FORMATS[44], "$(12.00)"),
        (5550123, "000-0000", "555-0123"),
        (3, r'General" kg"', "3 kg"),
        (3, "@", "3"),
        (99960, "0.00E+00", "1.00E+05"),
        (0.00012, "0.0E+0", "1.2E-4"),
        (12345, "##0.0E+0", "12.3E+3"),
        (0.75, "# ?/?", "3/4"),
        (2 + 1 / 3, r"#\ ??/??", "2 1/3"),
        (0.5, "?/8", "4/8"),
        (0.7 + 0.1, "General", "0.8"),
        (0.00001, "General", "0.00001"),
        (6.02e23, "General", "6.02E+23"),
        (True, "General", "TRUE"),
        (date(2026, 1, 31), "mm-dd-yy", "2026-01-31"),
        (datetime(2026, 1, 31), "yyyy-mm-dd h:mm:ss", "2026-01-31"),
        (date(2026, 3, 4), "d-mmm", "4-Mar"),
        (date(2026, 3, 4), r"[$-409]mmmm\ d\,\ yyyy;@", "March 4, 2026"),
        (datetime(2026, 3, 4, 15, 7), "DD/MM/YY h:mm AM/PM", "04/03/26 3:07 PM"),
        (time(8, 5), "h:mm", "8:05"),
        (time(0, 2, 9), "mm:ss", "02:09"),
        (timedelta(hours=26, minutes=5), "[h]:mm", "26:05"),
        ("one_x000D_\ntwo", "General", "one\ntwo"),
        (CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "-3")), "General", "10⁻³"),
    ],
    ids=str,
)
def test_cell_is_read_as_it_is_shown(read, value, code, shown):
    book = book_of(("What?", value))
    book.active["B2"].number_format = code
    assert read(book) == [shown]


@pytest.mark.parametrize(
    ("value", "code", "message"),
    [
        ("=1+1", "General", "formula with no stored result"),
        ("#DIV/0!", "General", "error #DIV/0!"),
        (5, '[>3]"many";0', "number format"),
        (5, ";;;", "number format"),
        (date(2026, 3, 4), "[$-407]mmmm", "number format"),
    ],
)
def test_cell_that_cannot_be_read_is_named_if_it_is_used(read, value, code, message):
    book = book_of(("What?", value))
    book.active["B2"].number_format = code
    with pytest.raises(DeconIEPError, match=f"cell B2 .*{message}"):
        read(book)
    assert read(book, "question") == ["What?"]


def test_formula_gives_its_stored_result_but_not_a_placeholder(read):
    book = book_of(("What?", "=1+1"))
    assert read(book, stored=b"2") == ["2"]
    with pytest.raises(DeconIEPError, match="no stored result"):
        read(book, stored=b"0")


def test_cell_merged_down_counts_in_each_row(read):
    book = book_of(("First?", "yes"), ("Second?",), ("Tall?", "no"), (), ("Last?",))
    for cells in ("B2:B3", "A4:A5", "B4:B5"):
        book.active.merge_cells(cells)
    assert read(book) == ["yes", "yes", "no", ""]


def test_what_is_hidden_is_told(read, caplog):
    book = book_of(("First?", "yes"), ("Second?", "no"))
    book.copy_worksheet(book.active).sheet_state = "hidden"
    book.active.row_dimensions[3].hidden = True
    assert read(book) == ["yes", "no"]
    assert "and not Sheet Copy" in caplog.text
    assert "1 hidden rows are read" in caplog.text
