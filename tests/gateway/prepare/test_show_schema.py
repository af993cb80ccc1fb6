"""What a chat is told of its schema, and where."""

import json
from datetime import date
from decimal import Decimal
from enum import StrEnum
from os.path import commonprefix
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import BaseModel, Field

from endstop.gateway.prepare.notes.dates import date_note
from endstop.gateway.prepare.notes.fields import fields_of
from tests.api.caller import record, user
from tests.gateway.rig import Rig, vocabulary

DAY = record(day={"type": "string", "format": "date"})
LONG = "The barge left the lock at dawn. " * 60


class Size(StrEnum):
    SMALL = "small"
    LARGE = "large, or more"


class Crate(BaseModel):
    code: str = Field(pattern="^C[0-9]+$", description="Stencilled on\n  the lid")
    size: Size | None
    inner: list["Crate"]


class Shipment(BaseModel):
    """Goods that left a depot"""

    kind: Literal["shipment"]
    sent: date
    price: Decimal
    weight: float
    crates: list[Crate]
    largest: Size


def shared(prompts):
    return commonprefix(prompts)  # noqa: RUF071


def last_prompt(rig):
    return b"".join(vocabulary().tokens[token] for token in rig.source.requests[-1].prompt).decode()


def prompt(messages, schema, shown="auto", rig=None, **fields):
    rig = rig or Rig("{", {"reason": "length"}, max_model_len=20_000)
    options = {"json": schema} | ({} if shown == "auto" else {"show_schema": shown})
    response = rig.chat(messages=messages, structured_outputs=options, max_tokens=1, **fields)
    assert response.is_success, response.text
    return last_prompt(rig)


def test_a_class_is_told_in_a_line_for_each_field_that_needs_one():
    fields = fields_of(json.dumps(Shipment.model_json_schema()))
    notes = [field.note("") + field.date_form for field in fields]
    assert list(filter(None, notes)) == [
        "Goods that left a depot.",
        "sent: Write it as YYYY-MM-DD.",
        "crates.code: Stencilled on the lid. It matches ^C[0-9]+$",
        'crates.size: One of: small, "large, or more".',
        'largest: One of: small, "large, or more".',
    ]


@pytest.mark.parametrize(
    ("field", "asks"),
    [
        ({}, True),
        ({"x-quote": True}, False),
        ({"title": "At"}, False),
        ({"format": "iso-time"}, False),
    ],
)
def test_a_zone_is_asked_for_only_where_the_grammar_needs_one(field, asks):
    [_, at] = fields_of(json.dumps(record(at={"format": "time"} | field)))
    assert "HH:MM:SS" in at.note("") and ("offset" in at.note("")) == asks


def test_a_schema_with_nothing_to_tell_leaves_the_prompt_as_it_is():
    schema = record(n={"type": "integer", "title": "N"}, tag={"const": "x"})
    assert prompt(user("On 2/3/2020"), schema) == prompt(user("On 2/3/2020"), schema, False)


def test_false_tells_nothing_and_true_shows_the_whole_schema():
    assert "YYYY" not in prompt(user("Hi"), DAY, False)
    assert json.dumps(DAY) in prompt(user("Hi"), DAY, True)


def test_what_the_system_message_says_is_not_said_again():
    schema = record(mood={"enum": ["calm", "cross"], "description": "How they feel"})
    messages = [{"role": "system", "content": "How they feel: calm or cross."}, *user("Hi")]
    assert prompt(messages, schema) == prompt(messages, schema, False)


def test_short_texts_share_the_instructions_and_the_notes():
    system = [{"role": "system", "content": LONG}]
    schema = record(day={"format": "date", "description": "When it sailed"})
    prompts = [prompt(system + user(text), schema) for text in ("1/2/2003", "4 May 2001")]
    assert LONG in shared(prompts) and "When it sailed" in shared(prompts)


def test_a_long_text_is_shared_between_schemas():
    schemas = (DAY, record(side={"enum": ["port", "starboard"]}), record(n={"type": "integer"}))
    prompts = [prompt(user(LONG + "31/12/2020"), schema) for schema in schemas]
    assert LONG in shared(prompts)
    assert "YYYY-MM-DD" in prompts[0] and "port, starboard" in prompts[1]


def test_a_conversation_s_next_turn_extends_the_last_prompt():
    first = user("Sent on 30/01/2021.")
    second = [*first, {"role": "assistant", "content": "{}"}, *user("No, on 31/01/2021.")]
    assert prompt(second, DAY).startswith(prompt(first, DAY))


def test_notes_never_overflow_the_context():
    schema = record(a={"description": "Of some length. " * 20})
    rig = Rig("{", {"reason": "length"}, max_model_len=200)
    assert prompt(user("Hi"), schema, rig=rig) == prompt(user("Hi"), schema, False)


def test_references_that_multiply_are_followed_only_so_far():
    levels = {
        f"d{n}": {
            "description": "Deep",
            "properties": {key: {"$ref": f"#/$defs/d{n + 1}"} for key in "ab"},
        }
        for n in range(60)
    }
    assert len(fields_of(json.dumps({"$defs": levels, "$ref": "#/$defs/d0"}))) < 20_000


KEYWORDS = "$ref enum const type format pattern description properties items anyOf propertyNames"
JSON = st.recursive(
    st.none() | st.integers() | st.sampled_from(["", "#/anyOf/0", "date", " "]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(st.sampled_from(KEYWORDS.split()), inner, max_size=4)
    ),
    max_leaves=8,
)


@given(JSON)
def test_a_schema_that_is_wrong_is_left_for_the_compiler_to_refuse(schema):
    assert all(isinstance(field.note(""), str) for field in fields_of(json.dumps(schema)))


@pytest.mark.parametrize(
    ("text", "dates"),
    [
        ("Paid 27/08/2021 at 14:05", "2021-08-27"),
        ("Born 7 May 1962, wed on Sept. 3rd, 1990", "1962-05-07, 1990-09-03"),
        ("On 2021-04-01 and on 3. März 2022", "2021-04-01, 2022-03-03"),
        ("Due 03/05/2024", "2024-05-03 or 2024-03-05"),
        ("Due 03/05/2024 in Boise, ID 83702", "2024-03-05 or 2024-05-03"),
        ("Due 03/05/2024 (MM/DD/YYYY)", "2024-03-05 or 2024-05-03"),
        ("Due 03/05/2024, sent 02/28/2024", "2024-03-05 or 2024-05-03, 2024-02-28"),
        ("Boise, ID 83702: 03/05/2024 and 28/02/2024", "2024-05-03 or 2024-03-05, 2024-02-28"),
        ("Already 2021-04-01", ""),
        ("Host 10.1.12.4, part AB-11-12-13, code 20210401, on March 3", ""),
    ],
)
def test_a_text_s_dates_are_listed_with_the_likelier_reading_first(text, dates):
    assert date_note(text) == (dates and f"The dates in the text are: {dates}.")


def test_a_tool_s_date_gets_the_list_too():
    rig = Rig("", {"reason": "length"}, max_model_len=20_000)
    tools = [{"type": "function", "function": {"name": "book", "parameters": DAY}}]
    assert rig.chat(messages=user("Book 27/08/2021"), tools=tools).is_success
    assert "2021-08-27" in last_prompt(rig)
