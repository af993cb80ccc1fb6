"""Cells of JSON, Parquet and workbooks keep their types, and a missing value is None."""

import datetime as dt
import math
from decimal import Decimal

import openpyxl
import pandas as pd
import pyarrow
import pytest
import xlsxwriter
from pyarrow import parquet

from endstop.contract.errors import StartupError
from tests.endstop.batch.inputs.reading import cells, opened, saved

LONG = "12345678901234567890.123456789"
DAY, MOMENT = dt.date(2031, 7, 9), dt.datetime(2031, 7, 9, 10, 30)


@pytest.mark.parametrize("form", ["\n{}\n", "[{}]"])
def test_json_s_nan_is_missing_and_its_long_numbers_are_exact(tmp_path, form):
    row = f'{{"id": {LONG}, "text": "cut \\ud83d", "x": [NaN, {{"y": -Infinity}}, 1e999, 0.5]}}'
    expected = {"id": Decimal(LONG), "text": "cut \ufffd", "x": [None, {"y": None}, None, 0.5]}
    assert list(opened(saved(tmp_path / "in.json", form.format(row)))) == [(0, expected, None, {})]


def test_parquet_s_cells(tmp_path):
    columns = {
        "text": ["Zoë".encode(), b"\xff", None],
        "nested": [[{"b": b"x", "f": math.inf}], [], None],
        "price": [math.nan, 2.5, None],
        "id": [Decimal(LONG), None, None],
        "day": [DAY, None, None],
    }
    parquet.write_table(pyarrow.table(columns), path := tmp_path / "in.parquet")
    assert cells(path) == {
        0: "Zoë",
        1: "The row's 'text' holds bytes that aren't UTF-8 text.",
        2: None,
    }
    assert cells(path, "nested") == {0: [{"b": "x", "f": None}], 1: [], 2: None}
    assert cells(path, "price") == {0: None, 1: 2.5, 2: None}
    assert [cells(path, name)[0] for name in ("id", "day")] == [Decimal(LONG), DAY]
    assert [row.number for row in opened(path).with_columns([])] == [0, 1, 2]


def workbook(path, **sheets):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    book.save(path)
    return path


def test_a_workbook_s_cells_have_pandas_numbers_and_their_own_types(tmp_path):
    values = [7, 2.5, True, MOMENT, " a ", "#N/A"]
    rows = [["Report"], [], ["id", "Text"], [0, DAY], [], *([1, value] for value in values)]
    path = workbook(tmp_path / "in.xlsx", Data=[*rows, [2, "a_x000D_\nb"], [3]])
    found = cells(path)
    assert list(found) == list(pd.read_excel(path, "Data", header=2).dropna(how="all").index)
    assert repr(list(found.values())) == repr([DAY, *values[:-1], None, "a\r\nb", None])


def test_the_sheet_is_the_one_that_has_the_columns(tmp_path):
    sheets = {"Notes": [["Read me"]], "May": [["id", "text"], [1, "a"]], "June": [["text"], ["b"]]}
    path = workbook(tmp_path / "in.xlsx", **sheets)
    assert [row.cells for row in opened(path)] == [{"id": 1, "text": "a"}]
    assert cells(path, sheet="June") == {0: "b"}
    with pytest.raises(StartupError, match=r"'May', 'June' all have the columns\. Give --sheet"):
        cells(path)
    with pytest.raises(StartupError, match="no sheet 'July'"):
        cells(path, sheet="July")
    with pytest.raises(StartupError, match=r"no column 'body'\. It has 'id', 'text'"):
        cells(path, "body")
    with pytest.raises(StartupError, match="--sheet is only for a workbook"):
        cells(saved(tmp_path / "in.csv", "text\na\n"), sheet="May")


def test_shared_strings_and_formulas_read_as_excel_shows_them(tmp_path):
    texts = ["text", "Zoë\r\n東京", "_x000D_", "text ", "Zoë\r\n東京"]
    with xlsxwriter.Workbook(path := tmp_path / "in.xlsx") as book:
        sheet = book.add_worksheet()
        sheet.write_column("A1", texts)
        sheet.write_rich_string("A6", "A", book.add_format({"bold": True}), "da")
        sheet.write_formula("A7", "=6*7", value=42)
    assert list(cells(path).values()) == [*texts[1:], "Ada", 42]
