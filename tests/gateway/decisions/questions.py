"""Questions as the OpenAI SDK sends them, and a way to ask a `Rig`."""

from openai.types import Decision

DECISIONS = "/v1/decisions"


def predicate(instructions="Is it urgent?", **fields):
    return {"type": "predicate", "instructions": instructions, **fields}


def _options(key, given):
    return [
        {key: each[0], "description": each[1]} if isinstance(each, tuple) else {key: each}
        for each in given
    ]


def choice(*values, instructions="Which?", **fields):
    """A value may be a pair with its description."""
    options = _options("value", values)
    return {"type": "choice", "instructions": instructions, "choices": options, **fields}


def score(*labels, instructions="How much?", **fields):
    options = _options("label", labels)
    return {"type": "score", "instructions": instructions, "levels": options, **fields}


def post(rig, *questions, **fields):
    return rig.post(DECISIONS, **{"input": "Hello", "questions": questions} | fields)


def decided(rig, *questions, **fields):
    """The reply, which must fit the SDK's own type."""
    response = post(rig, *questions, **fields)
    assert response.status_code == 200, response.text
    return Decision.model_validate(response.json(), strict=True)
