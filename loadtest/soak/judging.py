"""The outcome of a 200 response that has been read to its end: "ok", or what is wrong with it."""

import json
import math
from collections.abc import Hashable

import httpx
import jsonschema
from httpx_sse import EventSource

from endstop.grammar_cache.source.folding import folded
from loadtest.scoring import schema_of
from loadtest.workloads import Body

_ROUNDING = 0.01
"""How far a probability may move with the batch that it was computed in."""


def judge(body: Body, response: httpx.Response, schema: Body | None = None) -> str:
    """`schema` is for a chat that has none of its own, as a task's chat doesn't."""
    if body["stream"]:
        events = [event.data for event in EventSource(response).iter_sse() if event.data]
    else:
        events = [response.text, "[DONE]"]
    if events[-1:] != ["[DONE]"]:
        return "stream cut short"
    texts = [""] * body.get("n", 1)
    whole = {}
    for message in map(json.loads, events[:-1]):
        if "error" in message:
            return "error in a stream"
        for choice in message["choices"]:
            part = choice["delta" if body["stream"] else "message"]
            calls = [call["function"]["arguments"] for call in part.get("tool_calls") or ()]
            texts[choice["index"]] += "".join(calls) or part.get("content") or ""
            if reason := choice.get("finish_reason"):
                whole[choice["index"]] = reason != "length" or choice.get("closed_early")
    if len(whole) < len(texts):
        return "choice missing"
    if schema := schema or schema_of(body):
        try:
            for index in filter(whole.get, whole):
                jsonschema.validate(document := json.loads(texts[index]), schema)
                fields = schema.get("properties", {}).items()
                quotes = [document.get(name, "") for name, its in fields if "x-quote" in its]
                source = body["messages"][-1]["content"]
                if any(folded(quote) not in folded(source) for quote in quotes):
                    return "invented quote"
        except (ValueError, jsonschema.ValidationError):
            return "invalid document"
    return "ok"


class DecisionJudge:
    """Remembers answers, since one that changes shows that a cache gave another input's state."""

    def __init__(self) -> None:
        self._first: dict[Hashable, list[float]] = {}

    def judge(self, body: Body, response: httpx.Response, subject: Hashable | None) -> str:
        """Requests with one `subject` are the same, and so must their answers be."""
        answers, found = response.json()["answers"], list[float]()
        if [each["type"] for each in answers] != [each["type"] for each in body["questions"]]:
            return "answer missing"
        for answer in answers:
            if answer["type"] == "predicate":
                own = [answer["probability"], 1 - answer["probability"]]
            else:
                own = [each["probability"] for each in answer["probabilities"]]
            if min(own) < 0 or not math.isclose(sum(own), 1, abs_tol=1e-3):
                return "invalid probabilities"
            found += own
        first = found if subject is None else self._first.setdefault(subject, found)
        moved = max(abs(a - b) for a, b in zip(first, found, strict=True))
        return "answer changed" if moved > _ROUNDING else "ok"
