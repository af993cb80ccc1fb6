"""The scorer's verdicts follow BFCL's checker, and a run can be resumed."""

import asyncio
import json

import httpx
import jsonschema
import pytest

from loadtest.tools import __main__ as tools
from loadtest.tools.scoring import Call, calls_in_text, is_right
from tests.conftest import SHARED, SMOL
from tests.gateway.puppet import Puppet, served
from tests.servers import smol_server
from tests.vocabularies import real_template

ROWS = SHARED / "labelled/bfcl.jsonl"
PROPERTIES = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "depth": {"type": "float"},
    "hours": {"type": "tuple", "items": {"type": "float"}},
    "boat": {"type": "dict", "properties": {"name": {"type": "any"}}},
}
TIDE = {
    "name": "sea.tide",
    "description": "The tide.",
    "parameters": {"type": "dict", "properties": PROPERTIES, "required": ["port"]},
}
ACCEPTED = {
    "port": ["St. Malo", "Saint-Malo"],
    "days": [2],
    "depth": ["", 3.0],
    "hours": ["", [1.0, 2.5]],
    "boat": ["", {"name": ["Ada"]}],
}
RIGHT = {"port": "St. Malo", "days": 2}


def row(kind, *accepted):
    return {
        "id": f"{kind}_0",
        "question": [[{"role": "user", "content": kind}]],
        "function": [TIDE],
        "ground_truth": [{"sea.tide": each} for each in accepted],
    }


def written(arguments):
    return f"<tool_call>\n{json.dumps({'name': 'sea.tide', 'arguments': arguments})}\n</tool_call>"


@pytest.mark.parametrize(
    ("arguments", "right"),
    [
        (RIGHT, True),
        (RIGHT | {"port": "saint malo", "depth": 3, "boat": {"name": "ADA"}}, True),
        (RIGHT | {"hours": [1.0, 2.5]}, True),
        (RIGHT | {"hours": [2.5, 1.0]}, False),
        (RIGHT | {"port": "Brest"}, False),
        (RIGHT | {"days": 2.0}, False),
        (RIGHT | {"days": "2"}, False),
        (RIGHT | {"depth": None}, False),
        (RIGHT | {"boat": {}}, False),
        (RIGHT | {"crew": 1}, False),
        ({"port": "St. Malo"}, False),
    ],
)
def test_a_call_is_right_if_every_argument_is_an_accepted_one(arguments, right):
    assert is_right(row("simple_python", ACCEPTED), calls_in_text(written(arguments))) == right


def test_parallel_calls_may_come_in_any_order_but_only_once():
    both = row("parallel", ACCEPTED, ACCEPTED | {"days": [3]})
    two, three = (Call("sea.tide", RIGHT | {"days": days}) for days in (2, 3))
    verdicts = [
        is_right(both, calls) for calls in ([three, two], [two, two], [two], [two, three] * 2)
    ]
    assert verdicts == [True, False, False, False]


def test_an_irrelevant_question_wants_no_call_that_can_be_read():
    texts = ("I can't.", "<tool_call>\n{oops\n</tool_call>", written(RIGHT))
    verdicts = [is_right(row("irrelevance"), calls_in_text(text)) for text in texts]
    assert verdicts == [True, True, False]


@pytest.mark.skipif(not ROWS.exists(), reason="needs ../shared")
def test_bfcls_types_become_json_schemas():
    for line in ROWS.read_text().splitlines()[::10]:
        for tool in tools.chat_for(json.loads(line), bfcl_prompt=False)["tools"]:
            jsonschema.Draft202012Validator.check_schema(tool["function"]["parameters"])


def test_a_run_asks_both_ways_with_one_prompt_and_a_rerun_asks_nothing(tmp_path, capsys):
    rows = [row("simple_python", ACCEPTED), row("irrelevance")]
    (file := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    puppet = Puppet(real_template("qwen2_5"), written(RIGHT))
    with served(puppet) as url:
        for _ in range(2):
            tools.main([str(file), url, "--replies", str(tmp_path / "replies"), "--clients", "1"])
            assert capsys.readouterr().out.splitlines()[2:] == [
                "| simple | 1 | 100.0% | 100.0% | 0 | 0 | 0 | 0 |",
                "| irrelevance | 1 | 0.0% | 0.0% | 0 | 0 | 0 | 0 |",
            ]
    chat, free, _, _ = puppet.requests
    assert (free.prompt, free.plan, bool(chat.plan)) == (chat.prompt, None, True)


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
def test_the_reply_with_no_grammar_is_asked_for_only_where_it_could_differ(tool_choice):
    chat = tools.chat_for(row("Hello"), bfcl_prompt=False)
    chat |= {"model": SMOL, "tool_choice": tool_choice}

    async def ask():
        async with httpx.AsyncClient(base_url=smol_server().url, timeout=None) as client:
            prompt = (await client.post("tokenize", json=chat)).json()["tokens"]
            body = {"prompt": prompt, "temperature": 0, "max_tokens": 6}
            reference = (await client.post("v1/completions", json=body)).json()["choices"][0]
            return reference, (await tools.ask_both_ways(client, chat, 6))["free"]

    reference, free = asyncio.run(ask())
    assert free["text"] == reference["text"]
    assert ("finish_reason" in free) == (tool_choice == "required")
