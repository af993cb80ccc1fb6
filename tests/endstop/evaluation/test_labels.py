import datetime as dt
import json
from decimal import Decimal

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pydantic import BaseModel

from endstop.contract.errors import StartupError
from endstop.evaluation.labelled_rows import load_labelled
from endstop.evaluation.labels import UNLABELLED, BadLabel, Labels
from tests.api.caller import record

TEXT, DATE = {"type": "string"}, {"type": "string", "format": "date"}
INTENT = record(intent={"enum": ["card_arrival", "null", "3"]})


class Shop(BaseModel):
    name: str
    city: str | None


class Receipt(BaseModel):
    shop: Shop | None
    day: dt.date | None
    total: float | None
    paid: bool = False
    tags: list[str]


RECEIPT = Receipt.model_json_schema()
EMPTY = {"shop": None, "day": None, "total": None, "tags": []}


def read(schema, cell):
    return Labels("label", schema).read({"label": cell})


@pytest.mark.parametrize(
    ("schema", "cell", "label"),
    [
        (None, "card_arrival", "card_arrival"),
        (None, '"card_arrival"', "card_arrival"),
        (None, "null", "null"),
        (None, 3.0, "3"),
        (TEXT, "007", "007"),
        (TEXT, "[urgent]", "[urgent]"),
        (TEXT, "true", "true"),
        ({"type": ["string", "null"]}, "null", None),
        ({"type": "integer"}, "1,250", 1250),
        ({"type": "number"}, "12,50 €", 12.5),
        ({"type": "number"}, "($8.70)", -8.7),
        ({"type": "number"}, "0.12345678901234567890", Decimal("0.12345678901234567890")),
        ({"type": "boolean"}, "FALSE", False),
        ({"enum": [1, 2]}, "2", 2),
        ({}, "[1, true]", [1, True]),
        (INTENT, " Card_Arrival ", {"intent": "card_arrival"}),
        (INTENT, '{"intent": "card_arrival"}', {"intent": "card_arrival"}),
        (INTENT, "null", {"intent": "null"}),
        (INTENT, 3, {"intent": "3"}),
        (record(id=TEXT), "007", {"id": "007"}),
        (record(tags={"type": "array", "items": TEXT}), "a, b; c", {"tags": ["a, b", "c"]}),
        (DATE, "Mon, 13 March 2017", "2017-03-13"),
        (DATE, 42807, "2017-03-13"),
        ({"type": "number"}, "７．５", 7.5),
        (DATE, "13/03/17", "2017-03-13"),
        (DATE, "2017-03-13 00:00:00", "2017-03-13"),
        (DATE, "04/03/2017", "04/03/2017"),
        (DATE, "before 13/03/2017", "before 13/03/2017"),
        (DATE, dt.datetime(2017, 3, 4), "2017-03-04"),
        ({"type": "string", "format": "time"}, "2:30 PM", "14:30:00"),
        ({"type": "string", "format": "date-time"}, "13/03/2017 14:30", "2017-03-13T14:30:00"),
        (RECEIPT, "{}", EMPTY),
        (RECEIPT, "{'paid': None, 'total': '12.50'}", EMPTY | {"total": 12.5}),
        (RECEIPT, {"shop": {"name": "A"}}, EMPTY | {"shop": {"name": "A", "city": None}}),
    ],
)
def test_a_cell_becomes_what_a_right_reply_would_be(schema, cell, label):
    assert repr(read(schema, cell)) == repr(label)


@pytest.mark.parametrize("cells", [{}, {"label": None}, {"label": " "}])
def test_a_blank_cell_is_no_label(cells):
    assert Labels("label", RECEIPT).read(cells) is UNLABELLED


@pytest.mark.parametrize(
    ("schema", "cell", "cause"),
    [
        (RECEIPT, '{"total": 1', "is not JSON"),
        (RECEIPT, "bakery", "is not JSON"),
        (RECEIPT, "[1]", "The label must be of type object"),
        (RECEIPT, {"total": "about 12"}, '/total must be of type number, but is "about 12"'),
        (RECEIPT, {"total": True}, "/total must be of type number"),
        (RECEIPT, {"paid": "maybe"}, "/paid must be of type boolean"),
        ({"type": "integer"}, "1.000", "must be of type integer"),
        ({"type": "integer"}, "2.5", "must be of type integer"),
        ({"type": "array", "items": {"type": "number"}}, "1,250", "one item or several"),
        ({}, "[" * 200 + "]" * 200, "nested more than"),
    ],
)
def test_an_unreadable_label_names_its_cause(schema, cell, cause):
    with pytest.raises(BadLabel, match=cause):
        read(schema, cell)


def load(path, column=None, schema=RECEIPT, **options):
    return load_labelled(str(path), ["text"], Labels(column, schema), **options)


def test_columns_that_are_named_like_fields_are_labels_in_every_format(tmp_path):
    names = ["text", "shop.name", "shop.city", "day", "total", "paid", "tags"]
    typed = [
        ["a", "Bakery", None, dt.date(2017, 3, 4), 12.5, True, "x, y"],
        ["b", None, None, dt.date(2017, 3, 13), None, None, None],
    ]
    (tmp_path / "in.csv").write_text(
        ";".join(names).upper() + "\na;Bakery;;04/03/2017;12,50;TRUE;x, y\nb;;;13/03/2017;;;\n"
    )
    book = openpyxl.Workbook()
    for row in (["Receipts"], [], names, *typed):
        book.active.append(row)
    book.save(tmp_path / "in.xlsx")
    objects = [dict(zip(names, row, strict=True)) for row in typed]
    pq.write_table(pa.Table.from_pylist(objects), tmp_path / "in.parquet")
    (tmp_path / "in.json").write_text(json.dumps(objects, default=str))
    first = {"day": "2017-03-04", "total": 12.5, "paid": True, "tags": ["x", "y"]}
    wanted = [{"shop": {"name": "Bakery", "city": None}} | first, EMPTY | {"day": "2017-03-13"}]
    for path in tmp_path.iterdir():
        assert [row.label for row in load(path).rows] == wanted, path.name


@pytest.mark.parametrize(
    ("other", "total", "day"),
    [
        ("2,50;13/03/2017", 1250, "2017-03-04"),
        ("2.50;03/13/2017", 1.25, "2017-04-03"),
        ("2;2017-03-13", 1.25, "04/03/2017"),
    ],
)
def test_other_labels_decide_what_an_ambiguous_number_or_date_means(tmp_path, other, total, day):
    (path := tmp_path / "in.csv").write_text(f"text;total;day\na;1.250;04/03/2017\nb;{other}\n")
    assert load(path).rows[0].label == {"day": day, "total": total}


def test_rows_are_labelled_unlabelled_or_unreadable(tmp_path):
    (path := tmp_path / "in.csv").write_text("text,total\na,1\nb,\nc,null\nd,many\ne,1,2\nf\n")
    loaded = load(path)
    assert [(row.number, row.label) for row in loaded.labelled] == [
        (0, {"total": 1}),
        (2, {"total": None}),
    ]
    assert [row.number for row in loaded.unlabelled] == [1, 5]
    assert [row.number for row in loaded.unreadable] == [3, 4]
    assert loaded.labels.fields_without_column == ["shop", "day", "paid", "tags"]
    assert loaded.labels.labelled_part(EMPTY) == {"total": None}


def test_a_column_that_the_model_sees_is_no_label(tmp_path):
    (path := tmp_path / "in.csv").write_text("text,code\na,1\nb,\n")
    loaded = load(path, schema=record(text=TEXT, code=TEXT), id_column="code")
    assert [row.label for row in loaded.rows] == [{"code": "1"}, UNLABELLED]


def test_json_tells_a_null_label_from_a_missing_one(tmp_path):
    (path := tmp_path / "in.jsonl").write_text('{"text": "a", "total": null}\n{"text": "b"}\n')
    assert [row.label for row in load(path).rows] == [{"total": None}, UNLABELLED]


def test_a_file_without_labels_is_refused_unless_none_are_needed(tmp_path):
    (path := tmp_path / "in.csv").write_text("text,answer\na,1\n")
    with pytest.raises(StartupError, match=r"no column 'label'\. It has 'text', 'answer'"):
        load(path, "label")
    with pytest.raises(StartupError, match="give it as --labels"):
        load(path)
    with pytest.raises(StartupError, match="The schema names no fields"):
        load(path, schema=None)
    for column in ("label", None):
        assert len(load(path, column, needs_labels=False).unlabelled) == 1
