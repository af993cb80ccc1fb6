"""Requests to measure with. Each has a fresh text, since repeats would flatter a cache."""

from collections.abc import Callable
from random import Random
from typing import Any

Body = dict[str, Any]

_FIRST = ("Amara", "Bjorn", "Chiyo", "Dmitri", "Esme", "Farid", "Greta", "Hugo", "Ines", "Jonah")
_LAST = ("Okafor", "Lindqvist", "Tanabe", "Volkov", "Marsh", "Haddad", "Keller", "Duarte", "Quinn")
_CITIES = ("Lisbon", "Nairobi", "Osaka", "Denver", "Tallinn", "Perth", "Quito", "Leeds", "Pune")
_JOBS = ("nurse", "welder", "pilot", "baker", "teacher", "architect", "librarian", "surveyor")
_GOODS = ("lamp", "kettle", "backpack", "monitor", "ladder", "blanket", "printer", "bicycle")
_TOPICS = ("a storm", "a lost key", "an old map", "a long winter", "a broken clock", "a stray dog")


def _name(random: Random) -> str:
    return f"{random.choice(_FIRST)} {random.choice(_LAST)}"


def _object(**properties: Any) -> Body:
    """A property is a schema, or just the name of its type."""
    return {
        "type": "object",
        "properties": {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()},
        "required": list(properties),
        "additionalProperties": False,
    }


def _person(random: Random) -> tuple[str, Body]:
    text = (
        f"{_name(random)} turned {random.randint(19, 80)} last week. After {random.randint(2, 15)} "
        f"years abroad they now live in {random.choice(_CITIES)}, and work there as a "
        f"{random.choice(_JOBS)}. They are {random.choice(('married', 'not married'))}."
    )
    return text, _object(
        name="string", age="integer", city="string", job="string", married="boolean"
    )


def _order(random: Random) -> tuple[str, Body]:
    goods = " and ".join(f"{random.randint(2, 9)} {item}s" for item in random.sample(_GOODS, 2))
    text = (
        f"Order {random.randint(1000, 99999)}: {_name(random)} bought {goods}, to be sent to "
        f"{random.choice(_CITIES)}. The total was {random.randint(2000, 90000) / 100} dollars."
    )
    items = {"type": "array", "items": _object(product="string", quantity="integer"), "maxItems": 3}
    return text, _object(order_id="integer", customer="string", items=items, total="number")


def _ticket(random: Random) -> tuple[str, Body]:
    text = (
        f"From {_name(random)}: the {random.choice(_GOODS)} that I ordered {random.randint(2, 40)} "
        f"days ago {random.choice(('arrived broken', 'never came', 'was charged twice'))}. "
        f"{random.choice(('I want my money back today.', 'Please send another when you can.'))}"
    )
    return text, _object(
        sender="string",
        product="string",
        category={"enum": ["damage", "delivery", "billing"]},
        days_waited="integer",
        wants_refund="boolean",
    )


def extraction(random: Random) -> Body:
    """A short text into one of three schemas, greedily."""
    text, schema = random.choice((_person, _order, _ticket))(random)
    task = f"Extract {', '.join(schema['properties'])} from the user's text. Reply in JSON."
    return {
        "messages": [{"role": "system", "content": task}, {"role": "user", "content": text}],
        "response_format": {
            "type": "json_schema",
            "json_schema": {"name": "facts", "schema": schema},
        },
        "temperature": 0,
        "max_tokens": 160,
    }


def free_text(random: Random) -> Body:
    """A story of exactly 96 tokens, sampled at temperature 1."""
    prompt = (
        f"{_name(random)} is a {random.choice(_JOBS)} of {random.randint(19, 80)} in "
        f"{random.choice(_CITIES)}. Write a story about them and {random.choice(_TOPICS)}."
    )
    return {
        "messages": [{"role": "user", "content": prompt}],
        "temperature": 1,
        "max_tokens": 96,
        "ignore_eos": True,
    }


WORKLOADS: dict[str, Callable[[Random], Body]] = {"free-text": free_text, "extraction": extraction}
