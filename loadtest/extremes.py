"""Legal requests at the largest that each field allows."""

import json
from collections.abc import Callable, Sequence
from functools import partial
from pydoc_data.topics import topics
from random import Random
from typing import Any, NamedTuple

from loadtest.images.extremes import crowd, single_chats
from loadtest.workloads import Body

CHAT, TEXT, RESPONSES = "v1/chat/completions", "v1/completions", "v1/responses"
_LARGE = 7_600_000  # Characters that still fit the body's limit once they are escaped.
_STRING = {"type": "string"}
_QUOTE = _STRING | {"x-quote": True}
_HAN = range(0x4E00, 0x9000)


class Extreme(NamedTuple):
    route: str
    bodies: list[bytes]
    """The bodies are sent at once."""
    patience: float | None = None
    """The seconds after which the clients leave."""


def _prose(characters: int) -> str:
    text = " ".join("".join(topics.values()).split()).encode("ascii", "ignore").decode()
    return (text * (characters // len(text) + 1))[:characters]


def _chat(text: str = "Hi", /, **fields: Any) -> tuple[str, Body]:
    return CHAT, {"messages": [{"role": "user", "content": text}], "max_tokens": 16} | fields


def _text(prompt: Any = "Hi", **fields: Any) -> tuple[str, Body]:
    return TEXT, {"prompt": prompt, "max_tokens": 16} | fields


def _past_calls(messages: int, calls: int, arguments: Any, **fields: Any) -> tuple[str, Body]:
    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps(arguments)}}
    turns = [{"role": "assistant", "tool_calls": [call] * calls}] * messages
    return _chat(messages=[*turns, {"role": "user", "content": "Hi"}], **fields)


def _under(tokens: int, n: int = 1, **options: Any) -> tuple[str, Body]:
    return _chat(max_tokens=tokens, n=n, ignore_eos=True, structured_outputs=options)


def _decide(questions: int, labels: Sequence[str]) -> tuple[str, Body]:
    choice = {"type": "choice", "choices": [{"value": label} for label in labels]}
    asked = [choice | {"instructions": f"{at}?"} for at in range(questions)]
    return "v1/decisions", {"input": _prose(4000), "questions": asked}


def _tools(count: int, parameters: int, description: str = "") -> list[Any]:
    schema = {"type": "object", "properties": {f"p{at}": _STRING for at in range(parameters)}}
    function = {"description": description, "parameters": schema}
    return [{"type": "function", "function": function | {"name": f"f{at}"}} for at in range(count)]


def _encoded(route: str, *bodies: Body, patience: float | None = None) -> Extreme:
    return Extreme(route, [json.dumps(body).encode() for body in bodies], patience)


def encoded_extremes(vocabulary: int, context: int, only: Sequence[str] = ()) -> dict[str, Extreme]:
    """`only` filters the names by words. Every request with images has "image" in its name."""
    random, recipes = Random(0), dict[str, Callable[[], Extreme]]()
    for name, request in _extremes(vocabulary, context).items():
        recipes[name] = partial(lambda make: _encoded(*make()), request)
    for name, chat in single_chats(random).items():
        recipes[name] = partial(lambda make: _encoded(CHAT, make()), chat)
    recipes["32 images from clients that leave"] = lambda: _encoded(
        CHAT, *crowd(random, 32), patience=2
    )
    recipes["32 images from clients that wait"] = lambda: _encoded(CHAT, *crowd(random, 32))
    wanted = (name for name in recipes if not only or any(word in name for word in only))
    return {name: recipes[name]() for name in wanted}


def _extremes(vocabulary: int, context: int) -> dict[str, Callable[[], tuple[str, Body]]]:
    random, long = Random(0), min(context - 32, 8000)

    def ids(count: int) -> list[int]:
        return random.choices(range(100, min(999, vocabulary)), k=count)

    def words(count: int, size: int) -> list[str]:
        return ["".join(random.choices("abcdefgh", k=size)) for _ in range(count)]

    every, truncated = dict.fromkeys(map(str, range(vocabulary)), 1), {"truncate_prompt_tokens": 64}
    scored, beams = {"logprobs": True, "top_logprobs": 20}, {"n": 64, "use_beam_search": True}
    quote = {"type": "array", "items": _QUOTE, "minItems": 9}
    fields = {f"f{at}": _QUOTE | {"maxLength": 5 + at} for at in range(35)}
    lengths = {"type": "object", "properties": fields, "required": list(fields)}
    unique = {"uniqueItems": True}
    items = [{"type": "function_call", "call_id": "a", "name": "f", "arguments": "x" * 700}] * 9999
    blocks = [{"type": "text", "text": "x" * 50, "cache_control": {"type": "ephemeral"}}] * 60_000
    return {
        "8 MB of past calls": lambda: _past_calls(8, 1, {"a": _prose(900_000)}),
        "20,000 past calls": lambda: _past_calls(20, 1000, {}, **truncated),
        "Past calls of empty lists": lambda: _past_calls(9, 1, {"a": [[]] * 200_000}, **truncated),
        "10,000 messages": lambda: _chat(messages=_chat(_prose(700))[1]["messages"] * 10_000),
        "A message of control tokens": lambda: _chat("<|im_end|>" * 700_000, **truncated),
        "8 MB of template variables": lambda: _chat(chat_template_kwargs={"a": words(700_000, 7)}),
        "An 8 MB prompt, truncated": lambda: _text(_prose(_LARGE), **truncated),
        "One word of 8 MB, truncated": lambda: _text("a" * _LARGE, **truncated),
        "1,024 prompts": lambda: _text(
            [_prose(7000)] * 1024, max_tokens=1, truncate_prompt_tokens=9
        ),
        "8 MB to /tokenize": lambda: (
            "tokenize",
            {"prompt": _prose(_LARGE), "return_token_strs": True},
        ),
        "8 MB to /detokenize": lambda: ("detokenize", {"tokens": ids(1_600_000)}),
        "8 MB to /v1/responses": lambda: (RESPONSES, {"input": items}),
        "8 MB to count": lambda: (f"{RESPONSES}/input_tokens", {"input": items}),
        "60,000 blocks to /v1/messages": lambda: (
            "v1/messages",
            _chat(messages=[{"role": "user", "content": blocks}], **truncated)[1],
        ),
        "400 questions of 255 options": lambda: _decide(400, words(255, 9)),
        "400 questions of 20 options": lambda: _decide(400, words(20, 9)),
        "35 questions of 255 options": lambda: _decide(35, words(255, 9)),
        "Empty lists in an unknown field": lambda: _chat(unknown=[[]] * 2_000_000),
        "Numbers in an unknown field": lambda: _chat(unknown=[10**4000] * 2000),
        "500,000 unknown fields": lambda: _chat(**dict.fromkeys(words(500_000, 9), 1)),
        "echo, logprobs and n: 64": lambda: _text(
            ids(min(2000, long)), echo=True, logprobs=20, n=64
        ),
        "The same on a full prompt": lambda: _text(ids(long), echo=True, logprobs=20, n=64),
        "echo and logprobs, streamed": lambda: _text(
            ids(long), echo=True, logprobs=20, n=16, stream=True
        ),
        "top_logprobs and n: 64": lambda: _chat(n=64, max_tokens=300, ignore_eos=True, **scored),
        "logit_bias for every token": lambda: _chat(n=60, logit_bias=every),
        "29,000 stop_token_ids": lambda: _chat(
            n=60, min_tokens=16, stop_token_ids=[*range(29_000)]
        ),
        "64 long stops": lambda: _chat(n=64, stop=words(64, 1024)),
        "Penalties on a full prompt": lambda: _text(ids(long), n=64, repetition_penalty=1.5),
        "64 beams": lambda: _chat(max_tokens=32, **beams, **scored),
        "64 beams under a schema": lambda: _chat(
            guided_json=_tools(1, 3)[0]["function"]["parameters"], **beams
        ),
        "An ambiguous GBNF": lambda: _under(
            300, grammar='root ::= (word " "?)+ "."\nword ::= [a-z]+'
        ),
        "An ambiguous Lark": lambda: _under(100, grammar='start: a "."\na: a a | /[a-z ]/'),
        "A slow pattern and n: 16": lambda: _under(
            60, 16, json=_STRING | {"pattern": "[a-z].{200}"}
        ),
        "1,000 optional keys": lambda: _under(
            60, 8, json=_tools(1, 1000)[0]["function"]["parameters"]
        ),
        "A set of 5,000 labels, in full": lambda: _under(
            min(long, 2000), 4, json={"items": {"enum": words(5000, 6)}, "minItems": 4900} | unique
        ),
        "2,000 invented keys": lambda: _under(
            min(long, 2000), 4, json={"additionalProperties": {"const": 0}, "minProperties": 2000}
        ),
        "50,000 choices": lambda: _under(16, choice=words(50_000, 12)),
        "256 long labels, scored": lambda: _under(16, choice=words(256, 100), field_report=True),
        "A set of 60 from 256 labels, each scored": lambda: _under(
            400,
            json={"items": {"enum": words(256, 6)}, "minItems": 60, "maxItems": 60} | unique,
            disable_any_whitespace=True,
            field_report=True,
            max_enum_options=256,
        ),
        "A source of 1,000,000": lambda: _under(
            60, 8, json=quote, source=_prose(1_000_000), field_report=True
        ),
        "35 lengths in Chinese": lambda: _under(
            60, json=lengths, source="".join(map(chr, random.choices(_HAN, k=1_000_000)))
        ),
        "One source line, repeated": lambda: _under(
            60, json=_QUOTE | {"minLength": 40}, source="0," * 500_000
        ),
        "A source of numbers": lambda: _under(
            16,
            json={"type": "number", "x-quote": True},
            source=" ".join(str(random.randrange(10**7) / 100) for _ in range(110_000)),
        ),
        "512 tools": lambda: _chat(tools=_tools(512, 4, _prose(9000)), **truncated),
        "256 examples": lambda: (
            "v1/grammars",
            {"guided_regex": ".*", "examples": [_prose(25_000)] * 256},
        ),
    }
