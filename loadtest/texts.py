"""Made-up texts, each with a schema to extract it into and the facts that it was made from."""

from random import Random
from typing import Any, NamedTuple

_FIRST = ("Amara", "Bjorn", "Chiyo", "Dmitri", "Esme", "Farid", "Greta", "Hugo", "Ines", "Jonah")
_LAST = ("Okafor", "Lindqvist", "Tanabe", "Volkov", "Marsh", "Haddad", "Keller", "Duarte", "Quinn")
CITIES = ("Lisbon", "Nairobi", "Osaka", "Denver", "Tallinn", "Perth", "Quito", "Leeds", "Pune")
JOBS = ("nurse", "welder", "pilot", "baker", "teacher", "architect", "librarian", "surveyor")
_GOODS = ("lamp", "kettle", "backpack", "monitor", "ladder", "blanket", "printer", "bicycle")
_COMPLAINTS = {"damage": "arrived broken", "delivery": "never came", "billing": "was charged twice"}


class Case(NamedTuple):
    text: str
    schema: dict[str, Any]
    facts: dict[str, Any]
    """The properties that have one right value."""


def name(random: Random) -> str:
    return f"{random.choice(_FIRST)} {random.choice(_LAST)}"


def _object(**properties: Any) -> dict[str, Any]:
    """A property is a schema, or just the name of its type."""
    return {
        "type": "object",
        "properties": {k: {"type": v} if isinstance(v, str) else v for k, v in properties.items()},
        "required": list(properties),
        "additionalProperties": False,
    }


def person(random: Random) -> Case:
    facts = {
        "name": name(random),
        "age": random.randint(19, 80),
        "city": random.choice(CITIES),
        "job": random.choice(JOBS),
        "married": random.random() < 0.5,
    }
    text = (
        "{name} turned {age} last week. After {0} years abroad they now live in {city}, and work "
        "there as a {job}. They are {1}married."
    ).format(random.randint(2, 15), "" if facts["married"] else "not ", **facts)
    schema = _object(name="string", age="integer", city="string", job="string", married="boolean")
    return Case(text, schema, facts)


def _order(random: Random) -> Case:
    facts = {
        "order_id": random.randint(1000, 99999),
        "customer": name(random),
        "total": random.randint(2000, 90000) / 100,
    }
    goods = " and ".join(f"{random.randint(2, 9)} {item}s" for item in random.sample(_GOODS, 2))
    text = (
        "Order {order_id}: {customer} bought {0}, to be sent to {1}. The total was {total} dollars."
    ).format(goods, random.choice(CITIES), **facts)
    items = {"type": "array", "items": _object(product="string", quantity="integer"), "maxItems": 3}
    schema = _object(order_id="integer", customer="string", items=items, total="number")
    return Case(text, schema, facts)


def _ticket(random: Random) -> Case:
    category, refund = random.choice(list(_COMPLAINTS)), random.random() < 0.5
    facts = {
        "sender": name(random),
        "product": random.choice(_GOODS),
        "category": category,
        "days_waited": random.randint(2, 40),
        "wants_refund": refund,
    }
    wish = "I want my money back today." if refund else "Please send another when you can."
    text = "From {sender}: the {product} that I ordered {days_waited} days ago {0}. {1}"
    schema = _object(
        sender="string",
        product="string",
        category={"enum": list(_COMPLAINTS)},
        days_waited="integer",
        wants_refund="boolean",
    )
    return Case(text.format(_COMPLAINTS[category], wish, **facts), schema, facts)


def _meeting(random: Random) -> Case:
    facts = {
        "host": name(random),
        "city": random.choice(CITIES),
        "minutes": random.choice((15, 30, 45, 60, 90)),
    }
    text = "{host} invites {0} and {1} to talk for {minutes} minutes in {city}. No room is booked."
    schema = _object(
        host="string",
        guests={"type": "array", "items": {"type": "string"}, "maxItems": 3},
        city="string",
        minutes="integer",
        room={"anyOf": [{"type": "string"}, {"type": "null"}]},
    )
    return Case(text.format(name(random), name(random), **facts), schema, facts)


def _review(random: Random) -> Case:
    stars = random.randint(1, 5)
    facts = {"product": random.choice(_GOODS), "stars": stars}
    opinion = "It works well, and I would buy it again." if stars > 2 else "It broke in a week."
    text = "{0} of {1} gave the {product} {stars} stars out of 5, and wrote: {2}"
    schema = _object(
        reviewer=_object(name="string", city="string"),
        product="string",
        stars={"type": "integer", "minimum": 1, "maximum": 5},
        comment={"type": "string", "maxLength": 60},
    )
    return Case(text.format(name(random), random.choice(CITIES), opinion, **facts), schema, facts)


CASES = (person, _order, _ticket, _meeting, _review)
