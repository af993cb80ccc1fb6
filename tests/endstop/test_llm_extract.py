import re
import sqlite3
import threading
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import AfterValidator, BaseModel, Field, field_validator
from typing_extensions import TypedDict

import endstop
from endstop import EndstopError, Quote
from endstop.batch.class_replies import ReplyClass
from endstop.llm import runtime
from tests.conftest import ROOT
from tests.models import tiny_model

WORDS = ["apple", "pear", "fig"]


class Word(BaseModel):
    """A text of one word leaves even a random model one answer."""

    word: Quote


@pytest.fixture(scope="module")
def llm():
    settings = {"max_num_seqs": 2, "max_queue": 1, "cpu_threads": 1, "max_model_len": 1024}
    with endstop.LLM(tiny_model(), kv_cache_memory_bytes=2**24, **settings) as llm:
        yield llm


@pytest.fixture
def sent(monkeypatch):
    bodies, whole_reply = [], runtime.whole_reply

    async def recording(pipeline, route, body):
        bodies.append(body)
        return await whole_reply(pipeline, route, body)

    monkeypatch.setattr(runtime, "whole_reply", recording)
    return bodies


@pytest.mark.parametrize(
    "kind",
    [
        list,
        tuple,
        iter,
        np.array,
        pa.array,
        lambda words: pa.chunked_array([words[:1], words[1:]]),
        lambda words: pd.Series(words, index=[2, "columns", 2]),
        lambda words: pd.Series(words, dtype="category"),
    ],
)
def test_any_iterable_gives_a_list_in_its_order(llm, kind):
    assert llm.extract(kind(WORDS), Word) == [Word(word=word) for word in WORDS]


@pytest.mark.parametrize("text", ["fig", np.array(["fig"])[0], pa.scalar("fig")])
def test_one_text_gives_one_instance(llm, text):
    assert llm.extract(text, Word) == Word(word="fig")


def test_the_results_can_be_a_column_of_their_frame(llm):
    frame = pd.DataFrame({"body": [f"w{n}" for n in range(12)]}, index=range(12, 0, -1))
    frame["x"] = llm.extract(frame["body"], Word)
    assert [each.word for each in frame["x"]] == list(frame["body"])


def test_a_quote_comes_from_its_own_text_and_has_its_span_there(llm, sent):
    texts = [" \r\n{apple} {text}", "🦙 pear"]
    fields = {"prompt": "For example John Smith: {text}", "system": "Be Ada.", "report": True}
    for text, (value, [field]) in zip(texts, llm.extract(texts, Word, **fields), strict=True):
        assert text[slice(*field["span"])] == value.word
        assert field.keys() - {"overruled"} == {"pointer", "confidence", "span"}
    assert sent[0]["messages"] == [
        {"role": "system", "content": "Be Ada."},
        {"role": "user", "content": f"For example John Smith: {texts[0]}"},
    ]
    assert [body["structured_outputs"]["source"] for body in sent] == texts
    assert sent[0]["temperature"] == 0


def test_a_prompt_is_sent_as_written_but_for_its_text(llm, sent):
    pieces = st.sampled_from(["{", "}", "{{", "}}", "{text}", '{"a": {"b": 1}}', "{a}", " ", "\\1"])

    @settings(max_examples=10)
    @given(st.lists(pieces).map("".join), st.lists(pieces).map("".join))
    def check(before, after):
        prompt = before + "{text}" + after
        llm.extract("{text} {{x}}", Literal[1], prompt=prompt)
        assert sent[-1]["messages"][0]["content"] == prompt.replace("{text}", "{text} {{x}}")

    check()
    instruction = 'Answer like {"a": {"b": 1}}, or {}.'
    llm.extract("fig", Literal[1], prompt=instruction)
    assert sent[-1]["messages"][0]["content"] == f"fig\n\n{instruction}"


@pytest.mark.parametrize(
    "table", [pd.DataFrame({"body": WORDS}), pa.table({"body": WORDS}), {"body": "fig"}]
)
def test_a_whole_table_is_refused(llm, table):
    with pytest.raises(EndstopError, match="texts can't be a whole"):
        llm.extract(table, Word, return_exceptions=True)


@pytest.mark.parametrize(
    "bad", [None, np.nan, pd.NA, pd.NaT, pa.scalar(None), b"fig", np.bytes_(b"a"), "", " \n", 7]
)
def test_what_is_not_a_text_never_reaches_the_model(llm, sent, bad):
    with pytest.raises(EndstopError, match="The text at position 20 is "):
        llm.extract(["fig"] * 20 + [bad], Word)
    assert isinstance(llm.extract(bad, Word, return_exceptions=True), EndstopError)
    assert sent == []
    for kind in (list, iter):
        failed, word = llm.extract(kind([bad, "fig"]), Word, return_exceptions=True)
        assert ("position 0" in failed.message, failed.status, word.word) == (True, 400, "fig")
    assert len(sent) == 2


def test_a_generator_is_read_lazily_in_its_own_thread(llm):
    database, done, ahead = sqlite3.connect(":memory:"), [], []

    def rows():
        for number in range(12):
            ahead.append(number - len(done))
            yield database.execute("select 'w' || ?", [number]).fetchone()[0]

    counted = Annotated[Word, AfterValidator(lambda word: done.append(word) or word.word)]
    assert llm.extract(rows(), counted) == [f"w{number}" for number in range(12)]
    assert max(ahead) <= 3
    database.close()


@pytest.mark.parametrize("error", [KeyError("mine"), EndstopError("mine")])
def test_a_generators_own_exception_comes_through(llm, error):
    def rows():
        yield "fig"
        raise error

    with pytest.raises(type(error)) as raised:
        llm.extract(rows(), Word, return_exceptions=True)
    assert raised.value is error


def test_validators_run_once_in_the_callers_thread_and_may_call_the_model(llm):
    threads = []

    class Loud(Word):
        @field_validator("word")
        @classmethod
        def _shout(cls, word):
            threads.append(threading.current_thread())
            return llm.extract(word, Word).word.upper()

    assert [each.word for each in llm.extract(WORDS * 2, Loud)] == ["APPLE", "PEAR", "FIG"] * 2
    assert threads == [threading.current_thread()] * 6


@pytest.mark.parametrize("kind", [ValueError, KeyError, StopIteration])
def test_a_validators_failure_is_its_items_error(llm, kind):
    def no_pears(value):
        if value.word == "pear":
            raise kind("no pears")
        return value.word

    picky = Annotated[Word, AfterValidator(no_pears)]
    apple, failed, fig = llm.extract(WORDS, picky, return_exceptions=True)
    assert (apple, fig, failed.code) == ("apple", "fig", "schema_unsatisfied")
    assert "no pears" in str(failed.__cause__)
    with pytest.raises(EndstopError, match=r"At position 1: .*no pears"):
        llm.extract(WORDS, picky)


def test_any_type_that_pydantic_validates_is_a_schema(llm):
    @dataclass
    class Plain:
        word: Quote

    class Typed(TypedDict):
        word: Quote

    assert llm.extract("fig", Plain) == Plain("fig")
    assert llm.extract("fig", Typed) == {"word": "fig"}
    assert llm.extract("fig", Annotated[list[Word], Field(min_length=1)]) == [Word(word="fig")]


def test_a_decimal_keeps_all_its_digits():
    digits = "12345678901234567890.12"

    class Line(BaseModel):
        exact: tuple[float, Decimal] | None
        by_name: dict[str, Decimal]
        other: float | str

    reply = '[{"exact": [N, N], "by_name": {"a": N}, "other": N}]'.replace("N", digits)
    [line] = ReplyClass(list[Line]).validate(reply)
    assert line.exact == (float(digits), Decimal(digits))
    assert (line.by_name, line.other) == ({"a": Decimal(digits)}, float(digits))


def test_a_reply_that_is_cut_off_is_an_error_that_names_the_argument(llm):
    with pytest.raises(EndstopError, match="Raise max_tokens") as raised:
        llm.extract("fig", Word, max_tokens=2)
    assert (raised.value.code, raised.value.status) == ("cut_off", 422)


def test_a_value_that_closing_cut_is_marked_in_the_report(llm):
    class Story(BaseModel):
        story: str

    options = {"on_length": "close"}
    endless = {"max_tokens": 24, "logit_bias": {300: 100}}
    _, [field] = llm.extract("fig", Story, report=True, structured_outputs=options, **endless)
    assert (field["pointer"], field["closed"]) == ("/story", True)


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"temprature": 0}, "Did you mean temperature"),
        ({"promt": "a"}, "Did you mean prompt"),
        ({"prompt": "Read {body}."}, "prompt has {body}"),
        ({"system": ["a"]}, "system is of the type list"),
        ({"n": 2}, "can't take n,"),
        ({"stream": True}, "can't take stream"),
        ({"logprobs": True}, "can't take logprobs"),
        ({"messages": []}, "can't take messages"),
        ({"tools": [{}]}, "can't take tools"),
        ({"response_format": Word}, "can't take response_format"),
        ({"guided_json": {}}, "can't take guided_json"),
        ({"structured_outputs": {"regex": "a"}}, "can't take structured_outputs.regex"),
        ({"structured_outputs": {"source": "a"}}, "quotes from itself"),
        ({"structured_outputs": {"field_report": False}, "report": True}, "needs field_report"),
        ({"schema": {"type": "object"}}, "schema must be a class"),
        ({"schema": threading.Thread}, "The class has no JSON Schema"),
    ],
)
def test_what_extract_cannot_honour_is_refused_at_once(llm, fields, message):
    with pytest.raises(EndstopError, match=re.escape(message)):
        llm.extract([], return_exceptions=True, **{"schema": Word} | fields)


@pytest.mark.slow
def test_the_manuals_example_prints_what_the_manual_says(capsys):
    section = (ROOT / "docs/clients.md").read_text().partition("## Without a server")[2]
    code, printed = re.findall(r"```(?:python|text)\n(.*?)```", section, re.DOTALL)[:2]
    exec(code.replace("LLM()", "LLM(cpu_threads=1)"), names := {})
    names["llm"].close()
    assert capsys.readouterr().out == printed


def test_an_enum_is_scored_only_for_a_report(llm, sent):
    value, [field] = llm.extract("a", Literal["Ada", "Paris"], report=True)
    assert list(field["options"]) == ["Ada", "Paris"]
    assert llm.extract("a", Literal["Ada", "Paris"]) == value
    assert [body["structured_outputs"].get("max_enum_options") for body in sent] == [None, 0]
