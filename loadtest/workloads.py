"""Requests to measure with. Each has a fresh text, since repeats would hit the prefix cache."""

from collections.abc import Callable
from random import Random
from typing import Any

from loadtest.texts import CASES, CITIES, JOBS, Case, name, person

Body = dict[str, Any]

_TOPICS = ("a storm", "a lost key", "an old map", "a long winter", "a broken clock", "a stray dog")


def _long_text(random: Random) -> str:
    return " ".join(random.choice(CASES[1:])(random).text for _ in range(42))


_EXAMPLES = f"The user's texts are like these. {_long_text(Random(0))}"


def asking_for(case: Case) -> Body:
    task = f"Extract {', '.join(case.schema['properties'])} from the user's text. Reply in JSON."
    return {
        "messages": [{"role": "system", "content": task}, {"role": "user", "content": case.text}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "facts", "schema": case.schema},
        },
        "temperature": 0,
        "max_tokens": 160,
    }


def extraction(random: Random) -> Body:
    """Greedy extraction of a short text into one of five schemas."""
    return asking_for(random.choice(CASES)(random))


def new_schema(random: Random) -> Body:
    """Extraction with the properties shuffled and one renamed, so that no grammar is reused."""
    case = random.choice(CASES)(random)
    (key, value), *others = random.sample(list(case.schema["properties"].items()), 4)
    properties = dict([(f"{key}_{random.randrange(10**4)}", value), *others])
    schema = case.schema | {"properties": properties, "required": list(properties)}
    return asking_for(case._replace(schema=schema))


def with_quotes(schema: dict[str, Any]) -> dict[str, Any]:
    """Return the schema with `x-quote` on the strings of each object."""
    if "properties" in schema:
        return schema | {"properties": {k: with_quotes(v) for k, v in schema["properties"].items()}}
    return schema | ({"x-quote": True} if schema.get("type") == "string" else {})


def tool_calls(random: Random) -> Body:
    """Extraction as a call of a named tool."""
    body = extraction(random)
    function = {
        "name": "record",
        "parameters": body.pop("response_format")["json_schema"]["schema"],
    }
    return body | {
        "tools": [{"type": "function", "function": function}],
        "tool_choice": {"type": "function", "function": {"name": "record"}},
    }


def free_text(random: Random) -> Body:
    """A story of exactly 96 tokens, sampled at temperature 1."""
    prompt = (
        f"{name(random)} is a {random.choice(JOBS)} of {random.randint(19, 80)} in "
        f"{random.choice(CITIES)}. Write a story about them and {random.choice(_TOPICS)}."
    )
    return {
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 1,
        "max_tokens": 96,
        "ignore_eos": True,
    }


def long_prompt(random: Random) -> Body:
    """Extraction from the end of about 1,400 tokens."""
    case = person(random)
    return asking_for(case._replace(text=f"{_long_text(random)}\n\n{case.text}"))


def shared_instruction(random: Random) -> Body:
    """Extraction after an instruction of about 1,400 tokens, which every request has."""
    system, user = (body := extraction(random))["messages"]
    instruction = {"role": "system", "content": f"{_EXAMPLES}\n\n{system['content']}"}
    return body | {"messages": [instruction, user]}


def long_stop(random: Random) -> Body:
    """Free text under a stop string of 1,000 characters, which never comes."""
    return free_text(random) | {"stop": ["<end of the story> " * 50 + "#" * 50]}


WORKLOADS: dict[str, Callable[[Random], Body]] = {
    "extraction": extraction,
    "free-text": free_text,
    "new-schema": new_schema,
    "tool-calls": tool_calls,
    "long-prompt": long_prompt,
    "shared-instruction": shared_instruction,
    "long-stop": long_stop,
}
USUAL = ["extraction", "free-text"]
