"""The requests of a soak, drawn at random from those that a server can take."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache
from random import Random
from typing import Any

from loadtest.extremes import CHAT
from loadtest.images.files import cut_short, picture
from loadtest.images.receipts import FIRST, SECOND, data_url
from loadtest.scoring import schema_of
from loadtest.studies.grammar_latency import made_up_schemas
from loadtest.texts import CITIES, JOBS, person
from loadtest.workloads import Body, extraction, free_text, tool_calls, with_quotes

DECISIONS = "v1/decisions"
REFUSED = ("bad schema", "broken image")
_TEXT = {"extraction": 4, "free text": 2, "new schema": 2, "choices": 1, "bad schema": 1}
_TEXT |= {"quotes": 2, "tool": 2, "decision": 2}
_IMAGES = {"new images": 2, "repeated image": 2, "broken image": 1, "image decision": 2}
_REPEATED = 12
_CLOSE = {"structured_outputs": {"on_length": "close"}}


@dataclass(frozen=True)
class Ask:
    kind: str
    body: Body
    route: str = CHAT
    subject: Hashable | None = None
    """This is equal for decisions that must get the same answers."""


@dataclass(frozen=True)
class Mix:
    models: Sequence[str]
    """The base model and its adapters."""
    tasks: Sequence[str]
    reads_images: bool

    @property
    def weights(self) -> dict[str, int]:
        return _TEXT | ({"task": 2} if self.tasks else {}) | (_IMAGES if self.reads_images else {})

    def draw(self, random: Random) -> Ask:
        (kind,) = random.choices(list(self.weights), list(self.weights.values()))
        model = random.choice(self.tasks if kind == "task" else self.models)
        if kind == "decision":
            body = {"model": model, "input": person(random).text, "questions": _questions(random)}
            return Ask(kind, body, DECISIONS)
        if kind == "image decision":
            number = random.randrange(_REPEATED)
            part = {"type": "input_image", "image_url": data_url(_repeated(number))}
            body = {"model": model, "input": [{"role": "user", "content": [part]}]}
            body["questions"] = _questions(Random(0))
            return Ask(kind, body, DECISIONS, (model, number))
        body = _image_chat(kind, random) if kind in _IMAGES else _text_chat(kind, random)
        return Ask(kind, body | {"model": model, "stream": random.random() < 0.5})


def _questions(random: Random) -> list[dict[str, Any]]:
    jobs = [{"value": job} for job in random.sample(JOBS, 4)]
    levels = [{"label": label} for label in ("bad", "fair", "good")]
    return [
        {"type": "predicate", "instructions": f"Is this about {random.choice(CITIES)}?"},
        {"type": "choice", "instructions": "Which job is it about?", "choices": jobs},
        {"type": "score", "instructions": "How clear is it?", "levels": levels},
    ]


@cache
def _repeated(number: int) -> bytes:
    """All have one size, so that their prompts have the same tokens."""
    return picture(Random(number), (640, 480))


def _image_chat(kind: str, random: Random) -> Body:
    def new() -> bytes:
        size = random.randint(32, 800), random.randint(32, 800)
        return picture(random, size, random.choice(("JPEG", "PNG")))

    if kind == "new images":
        images = [new() for _ in range(random.choice((1, 1, 2)))]
    elif kind == "repeated image":
        images = [_repeated(random.randrange(_REPEATED))]
    else:
        broken = cut_short(picture(random, (640, 480))), random.randbytes(2000)
        images = [*(new() for _ in range(random.randrange(2))), random.choice(broken)]
    return random.choice((FIRST, SECOND)).about(*images) | _CLOSE | {"max_tokens": 80}


def _text_chat(kind: str, random: Random) -> Body:
    body = extraction(random)
    if kind == "free text":
        body = free_text(random) | {"max_tokens": random.randint(1, 48), "stop": ["the end"]}
    elif kind == "choices":
        body |= {"n": 3, "temperature": 1, "logprobs": True}
    elif kind == "new schema":
        body["response_format"]["json_schema"]["schema"] = next(made_up_schemas())
        body["max_tokens"] = random.randint(40, 120)
        body["structured_outputs"] = {"on_length": "close"}
    elif kind == "quotes":
        body["response_format"]["json_schema"]["schema"] = with_quotes(schema_of(body))
        body["structured_outputs"] = {"field_report": True, "stop_repetition": True}
    elif kind == "tool":
        body = tool_calls(random) | _CLOSE
    elif kind == "bad schema":
        body["response_format"]["json_schema"]["schema"] = {"$ref": f"#/{random.random()}"}
    elif kind == "task":
        body = {"messages": body["messages"][-1:], "max_tokens": 120} | _CLOSE
    return body
